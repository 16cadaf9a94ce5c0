"""The names that a stack's source has for the values of its keys, and the comments in its config files."""

import ast
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from rlconform.protocol.functions import functions_in, python_files

COMMENTED = re.compile(r"((?:^ *#.*\n)*) *(\w+): *([^#\n]*)(#.*)?", re.MULTILINE)


class Names:
    def __init__(self, folders: Sequence[Path]) -> None:
        self.strings, self.keys = set[str](), set[str]()  # All in its code, and all in its config files.
        self.attributes = set[str]()
        self._compared = defaultdict[str, list[set[str]]](list)  # With a variable of that name, in one function.
        self._registered = defaultdict[str, set[str]](set)  # By one decorator. A plain `register` is one folder's.
        self._enums = defaultdict[str, set[str]](set)
        self._comments = defaultdict[str, list[tuple[str, str]]](list)
        for file in (file for folder in folders for file in python_files(folder)):
            with suppress(SyntaxError, ValueError):
                self._read(ast.parse(file.read_bytes()), file)
        for file in (file for folder in folders for file in sorted(folder.rglob("*.yaml"))):
            for above, name, value, beside in COMMENTED.findall(file.read_text("utf-8", errors="replace")):
                self._comments[name].append((value, above + beside))
                self.keys.add(name)

    def _read(self, tree: ast.Module, file: Path) -> None:
        for node in ast.walk(tree):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                self.strings.add(node.value)
            elif isinstance(node, ast.Attribute):
                self.attributes.add(node.attr)
            elif isinstance(node, ast.ImportFrom) and (node.module or "").startswith("transformers.models."):
                self.strings.add(str(node.module).split(".")[2])
            elif isinstance(node, ast.ClassDef) and any("Enum" in ast.unparse(base) for base in node.bases):
                members = (each.value for each in node.body if isinstance(each, ast.Assign))
                self._enums[node.name].update(*map(_texts, members))
            for call in (each for each in getattr(node, "decorator_list", ()) if isinstance(each, ast.Call)):
                if "register" in (decorator := ast.unparse(call.func)) and call.args:
                    label = file.parent.name if decorator == "register" else decorator
                    self._registered[label] |= _texts(call.args[0])
        for _, function in functions_in(tree):
            compared = defaultdict[str, set[str]](set)
            for test in (node for node in ast.walk(function) if isinstance(node, ast.Compare)):
                compared[_subject(test.left)] |= _texts(test.comparators[0])
            for subject, words in compared.items():
                self._compared[subject].append(words)

    def beside(self, key: str, default: Any) -> set[str]:
        """Those that a key may take in place of its default. A name of one word, such as `mode`, is many keys'."""
        name, words = key.rpartition(".")[2], re.split("[._]", ".".join(key.split(".")[-2:]))
        compared = [names for names in self._compared[name] if default in names]
        registries = {label: names for label, names in self._registered.items() if default in names}
        families = (registries | self._enums).items()
        kin = [names for label, names in families if default in names and not _words_in(label).isdisjoint(words)]
        others = self._compared[name] if "_" in name and not compared else []
        return set[str]().union(*compared, *others, *(kin or (registries.values() if len(registries) == 1 else ())))

    def comments(self, name: str, default: Any) -> str:
        """On keys of that name, and of a name of one word only on those with that default."""
        alike = (text for value, text in self._comments[name] if "_" in name or _spells(value, default))
        return " ".join(alike)


def _words_in(name: str) -> set[str]:
    return {word.lower() for word in re.findall("[A-Z]?[a-z]+", name)}


def _spells(text: str, value: Any) -> bool:
    return re.sub(r"""["' ]""", "", text).lower() == re.sub("[' ]", "", "null" if value is None else str(value)).lower()


def _texts(node: ast.expr) -> set[str]:
    parts = getattr(node, "elts", [node])
    return {part.value for part in parts if isinstance(part, ast.Constant) and isinstance(part.value, str)}


def _subject(node: ast.expr) -> str:
    """The last name in `a.b`, `a["b"]`, `a.get("b", …)` or `a.b.lower()`."""
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        return _subject(node.args[0] if node.func.attr == "get" and node.args else node.func.value)
    if isinstance(node, ast.Subscript):
        return _subject(node.slice)
    return str(node.value if isinstance(node, ast.Constant) else getattr(node, "attr", getattr(node, "id", "")))
