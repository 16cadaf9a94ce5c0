"""What a run did not look at: the stack's functions that no case ran."""

import ast
import warnings
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from rlconform.protocol.functions import functions_in, python_files


def functions_of(folders: Iterable[str]) -> dict[str, str]:
    """By name, each with its code in a form that comments, docstrings and layout do not change."""
    found: dict[str, str] = {}
    for package, file in ((folder, file) for folder in map(Path, folders) for file in sorted(python_files(folder))):
        with suppress(SyntaxError, ValueError, OSError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for name, function in functions_in(ast.parse(file.read_bytes())):
                if ast.get_docstring(function) is not None:
                    del function.body[0]
                label = f"{file.relative_to(package.parent).as_posix()}:{name}"
                found[label] = found.get(label, "") + ast.dump(function)  # A property's setter shares its name.
    return found


def changed_functions(fork: Iterable[str], base: Iterable[str]) -> list[str]:
    """Those that the fork edited or added. One that only moved to another file or class is not among them."""
    before = set(functions_of(base).values())
    return [name for name, code in functions_of(fork).items() if code not in before]
