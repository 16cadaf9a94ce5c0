"""What a checkout has, read off its files. Forks do not bump versions, and move things between modules."""

import ast
import functools
import importlib
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from rlconform.protocol.functions import python_files
from rlconform.standins.probes import note_reading

DEFINITION = re.compile(r"^(?:(?:async def|def|class) (\w+)|(\w+)(?::[^=\n]+)? =)", re.MULTILINE)
# A name that one of these modules has is taken from there. Recipes keep edited copies of them.
USUAL_MODULES = (
    "verl.trainer.ppo.core_algos",
    "verl.utils.torch_functional",
    "verl.utils.dataset.rl_dataset",
    "verl.single_controller.ray.base",
    "verl.trainer.ppo.ray_trainer",
)


class Source:
    def __init__(self, *folders: Path) -> None:
        self.texts: dict[str, str] = {}
        self.files: dict[str, Path] = {}
        self._definitions: dict[str, list[str]] = {}
        for root, file in ((folder.parent, file) for folder in folders for file in python_files(folder)):
            module = ".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
            self.files[module] = file
            self.texts[module] = file.read_text("utf-8", errors="replace")
            for names in DEFINITION.findall(self.texts[module]):
                self._definitions.setdefault("".join(names), []).append(module)
        self._has = functools.cache(lambda pattern: any(map(re.compile(pattern).search, self.texts.values())))

    def mentions(self, pattern: str) -> bool:
        note_reading(pattern)
        return self._has(pattern)

    def nodes(self, word: str, module: str = "") -> Iterator[ast.AST]:
        """The syntax of each module that has the word, or of one."""
        note_reading(f".*{re.escape(word)}.*")
        for name in [module] if module else self.texts:
            if word in self.texts.get(name, ""):
                with suppress(SyntaxError):  # It may be for a later Python.
                    yield from ast.walk(ast.parse(self.texts[name]))

    def uses(self, word: str, module: str = "") -> bool:
        """As a name or a whole string. A comment or a message does not count."""
        fields = ("id", "attr", "arg", "name", "value")
        return any(getattr(node, field, None) == word for node in self.nodes(word, module) for field in fields)

    def body_has(self, function: str, kind: type[ast.AST]) -> bool:
        found = (node for node in self.nodes(f"def {function}(") if getattr(node, "name", None) == function)
        return any(isinstance(node, kind) for definition in found for node in ast.walk(definition))

    def defines(self, name: str) -> bool:
        return name in self._definitions

    def module_of(self, name: str) -> str:
        return next(iter(self._definitions.get(name, [])), "")

    def find(self, name: str) -> Any:
        """The class, function or constant of that name, or None."""
        defining = self._definitions.get(name, [])
        aliasing = [module for module in USUAL_MODULES if f" as {name}" in self.texts.get(module, "")]
        for module in [*aliasing, *(module for module in USUAL_MODULES if module in defining), *defining]:
            if hasattr(loaded := importlib.import_module(module), name):
                return getattr(loaded, name)
        return None
