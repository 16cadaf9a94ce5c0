"""Which of the stack's functions run.

The stack's modules are compiled with a probe at the start of each function, which costs nothing in a library's code.
"""

import ast
import builtins
import functools
import hashlib
import marshal
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType

from rlconform import __version__
from rlconform.files import replace_file
from rlconform.protocol.functions import functions_in
from rlconform.resources import CACHE
from rlconform.standins import StandIn

PROBES = StandIn("probes", "each function of the stack notes that it ran")
PROBE = "_rlconform_ran"
RAN: set[str] = set()  # Since the worker's last answer.


def record_calls(folders: Sequence[Path]) -> None:
    """Before their code is imported."""
    get_code = SourceFileLoader.get_code

    def get_probed_code(loader: SourceFileLoader, fullname: str) -> CodeType | None:
        file = Path(loader.path)
        if not (folder := next(filter(file.is_relative_to, folders), None)):
            return get_code(loader, fullname)
        return _cached(file, file.relative_to(folder.parent).as_posix())

    vars(builtins)[PROBE] = RAN.add
    PROBES.install(SourceFileLoader, get_code=get_probed_code)


def write_calls_to(file: Path) -> None:
    """From here on, in this process and in its forks, a line for each function."""
    descriptor = os.open(file, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    vars(builtins)[PROBE] = functools.cache(lambda name: os.write(descriptor, f"{name}\n".encode()))


def _cached(file: Path, label: str) -> CodeType:
    """Compiling verl takes a third as long as importing it."""
    source = file.read_bytes()
    key = hashlib.sha256(repr([__version__, sys.version, sys.flags.optimize, label]).encode() + source).hexdigest()
    kept = CACHE / "probed" / key[:32]
    with suppress(OSError, EOFError, ValueError):
        code = _moved(marshal.loads(kept.read_bytes()), str(file))
        with suppress(OSError):
            os.utime(kept)  # Those that are not used are pruned.
        return code
    code = _with_probes(source, file, label)
    with suppress(OSError):
        replace_file(kept, marshal.dumps(code), durable=False)
    return code


def _moved(code: CodeType, file: str) -> CodeType:
    """Checkouts that have the same file share its code."""
    constants = tuple(_moved(each, file) if isinstance(each, CodeType) else each for each in code.co_consts)
    return code.replace(co_filename=file, co_consts=constants)


def _with_probes(source: bytes, file: Path, label: str) -> CodeType:
    tree = ast.parse(source, file)
    for name, function in functions_in(tree):
        probe = ast.Expr(ast.Call(ast.Name(PROBE, ast.Load()), [ast.Constant(f"{label}:{name}")], []))
        ast.fix_missing_locations(ast.copy_location(probe, function))
        function.body.insert(0 if ast.get_docstring(function) is None else 1, probe)
    return compile(tree, file, "exec", dont_inherit=True)
