"""How both sides name a function of the stack: its file, a colon, and its name after those of its classes."""

import ast
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

Function = ast.FunctionDef | ast.AsyncFunctionDef
# Beside the names of those that ran, an answer has these marks. One stands before a function whose effect may outlive
# the request, and the other before a pattern that the adapter looked for in the stack's source.
LASTING, READING = "!", "?"
UNKNOWN = READING  # Alone, it stands for whatever a lost worker ran.


def functions_among(ran: Iterable[str]) -> frozenset[str]:
    return frozenset(name for name in ran if not name.startswith((LASTING, READING)))


def is_readable(file: Path) -> bool:
    return os.access(file, os.R_OK) and file.is_file()


def python_files(path: Path) -> list[Path]:
    """Of a package, with those near its top first. A module is its own."""
    files = [path] if path.suffix == ".py" else path.rglob("*.py")
    return sorted(filter(is_readable, files), key=lambda file: (len(file.parts), file))


def functions_in(node: ast.AST, prefix: str = "") -> Iterator[tuple[str, Function]]:
    """A function inside another one counts as a part of it."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, Function):
            yield prefix + child.name, child
        elif isinstance(child, ast.ClassDef):
            yield from functions_in(child, f"{prefix}{child.name}.")
        elif not isinstance(child, ast.expr):
            yield from functions_in(child, prefix)
