"""A stack's source as the suite reads it: its functions, and how two versions of it differ."""

import ast
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from rlconform.protocol.functions import Function, functions_in, python_files

Texts = Mapping[str, str]  # Of its Python files, by the labels that the names of their functions start with.


def texts_of(folders: Iterable[str]) -> dict[str, str]:
    """In Latin-1, which loses no byte."""
    files = ((folder, file) for folder in map(Path, folders) for file in sorted(python_files(folder)))
    return {file.relative_to(folder.parent).as_posix(): file.read_bytes().decode("latin-1") for folder, file in files}


def _parsed(text: str) -> ast.Module:
    """A file that is for a later Python is one constant."""
    with suppress(SyntaxError, ValueError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.parse(text.encode("latin-1"))
    return ast.Module([ast.Expr(ast.Constant(text))], [])


def functions_of(texts: Texts) -> Iterator[tuple[str, Function]]:
    """With their names, and without their docstrings. A property's setter shares its name."""
    for label, text in texts.items():
        for name, function in functions_in(_parsed(text)):
            del function.body[: ast.get_docstring(function) is not None]
            yield f"{label}:{name}", function


def changed_functions(fork: Texts, base: Texts) -> list[str]:
    """Those that the fork edited or added. One that only moved to another file or class is not among them."""
    own, theirs = ({key: a[key] for key in a if a[key] != b.get(key)} for a, b in ((fork, base), (base, fork)))
    before = {ast.dump(function) for _, function in functions_of(theirs)}
    return list(dict.fromkeys(name for name, function in functions_of(own) if ast.dump(function) not in before))


def words_in(*nodes: ast.AST) -> set[str]:
    """Names, attributes and short strings."""
    parts = (part for node in nodes for part in ast.walk(node))
    found = (getattr(part, field, None) for part in parts for field in ("id", "attr", "arg", "value"))
    return {word for word in found if isinstance(word, str) and len(word) < 60}


def edited_words(fork: Texts, base: Texts) -> set[str]:
    """Those of the statements that only one side has in a file of both, and of the conditions under which they run."""
    words = set[str]()
    for label in (label for label in fork if fork[label] != base.get(label, fork[label])):
        own, theirs = (set(_statements(_parsed(texts[label]), frozenset())) for texts in (fork, base))
        words.update(*(found for _, found in own ^ theirs))
    return words


def _statements(node: ast.AST, conditions: frozenset[str]) -> Iterator[tuple[str, frozenset[str]]]:
    conditions |= words_in(node.test) if isinstance(node, ast.If) else set()
    for child in ast.iter_child_nodes(node):
        if hasattr(child, "body") and not isinstance(child, ast.expr):
            yield from _statements(child, conditions)
        elif not isinstance(child, ast.arguments):
            yield ast.dump(child), conditions | words_in(child)


def edited_bodies(label: str, old: str, new: str) -> set[str] | None:
    """The functions of a file whose statements differ. None if anything differs that runs as it is imported."""
    (frame, before), (new_frame, after) = _taken_apart(old), _taken_apart(new)
    if frame != new_frame:
        return None
    return {f"{label}:{name}" for (name, body), (_, new_body) in zip(before, after, strict=True) if body != new_body}


def _taken_apart(text: str) -> tuple[str, list[tuple[str, list[str]]]]:
    """The module without its functions' statements, and those. A docstring can be read without a call."""
    tree, bodies = _parsed(text), []
    for name, function in functions_in(tree):
        bodies.append((name, list(map(ast.dump, function.body))))
        del function.body[ast.get_docstring(function) is not None :]
    return ast.dump(tree), bodies
