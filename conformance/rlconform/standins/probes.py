"""What an answer depends on: above all, which of the stack's functions ran.

The stack's modules are compiled with a probe at the start of each function, which costs nothing in a library's code.
"""

import ast
import builtins
import functools
import hashlib
import marshal
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from rlconform.files import replace_file
from rlconform.protocol.functions import LASTING, READING, Function, functions_in
from rlconform.resources import CACHE
from rlconform.standins import StandIn
from rlconform.standins.memos import lasting_parts

PASSES_BLAME = True

PROBES = StandIn("probes", "each function of the stack notes that it ran")
PROBE, REMEMBERS, FORM = "_rlconform_ran", "_rlconform_lasting", 5  # The last is that of the compiled code.
RAN: set[str] = set()  # Since the worker's last answer.
_listeners: list[Callable[[str], object]] = [RAN.add]


def _note(name: str) -> None:
    for listen in _listeners:
        listen(name)


def note_all(names: Iterable[str]) -> None:
    """That ran earlier, or in another process."""
    for name in names:
        _note(name)


@contextmanager
def _listening(listen: Callable[[str], object]) -> Iterator[None]:
    _listeners.append(listen)
    try:
        yield
    finally:
        _listeners.remove(listen)


def lasting() -> AbstractContextManager[None]:
    """A later request may depend on what runs inside, and not run it again."""
    return _listening(_note_as_lasting)


def _note_as_lasting(name: str) -> None:
    RAN.add(name if name.startswith((LASTING, READING)) else LASTING + name)


def note_reading(pattern: str) -> None:
    _note(READING + pattern)


def kept_in(cache: dict[str, Any], key: str, make: Callable[[], Any]) -> Any:
    """What `make` returns. Each request that gets it has run what `make` ran."""
    if key not in cache:
        with _listening((ran := set[str]()).add):
            cache[key] = make()
        cache[f"what ran for {key}"] = ran
    note_all(cache.get(f"what ran for {key}", ()))
    return cache[key]


def record_calls(folders: Sequence[Path]) -> None:
    """Before their code is imported."""
    get_code, exec_module = SourceFileLoader.get_code, SourceFileLoader.exec_module

    def get_probed_code(loader: SourceFileLoader, fullname: str) -> CodeType | None:
        if not loader.path.startswith(places) or not (
            folder := next(filter(Path(loader.path).is_relative_to, folders), None)
        ):
            return get_code(loader, fullname)
        return _cached(file := Path(loader.path), file.relative_to(folder.parent).as_posix())

    def import_once(loader: SourceFileLoader, module: ModuleType) -> None:
        with lasting():
            exec_module(loader, module)

    places = tuple(map(str, folders))
    vars(builtins).update({PROBE: _note, REMEMBERS: lasting})
    PROBES.install(SourceFileLoader, get_code=get_probed_code, exec_module=import_once)


def write_calls_to(file: Path) -> None:
    """From here on, in this process and in its forks, a line for each function."""
    descriptor = os.open(file, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    _listeners[0] = functools.cache(lambda name: os.write(descriptor, f"{name}\n".encode()))


def _cached(file: Path, label: str) -> CodeType:
    """Compiling verl takes a third as long as importing it."""
    source = file.read_bytes()
    key = hashlib.sha256(repr([FORM, sys.version, sys.flags.optimize, label]).encode() + source).hexdigest()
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
    """A closure may run long after the function that made it, and so has that one's probe too."""
    tree = ast.parse(source, file)
    for name, outer in functions_in(tree):
        functions = [node for node in ast.walk(outer) if isinstance(node, Function)]
        spans = [(block, block[part]) for function in functions for block, part in lasting_parts(function)]
        docstrings = {function.body[0] for function in functions if ast.get_docstring(function) is not None}
        for function in functions:
            probe = ast.Expr(_call(PROBE, ast.Constant(f"{label}:{name}")))
            function.body.insert(int(function.body[0] in docstrings), probe)
            spans += [(block, [probe]) for block, _ in spans[:] if block is function.body]
        for block, statement in {id(each): (block, each) for block, span in spans for each in span}.values():
            if statement not in docstrings:
                block[block.index(statement)] = ast.With([ast.withitem(_call(REMEMBERS))], [statement])
    return compile(ast.fix_missing_locations(tree), file, "exec", dont_inherit=True)


def _call(name: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(name, ast.Load()), list(arguments), [])
