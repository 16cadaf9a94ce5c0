"""The trainers that a checkout of TRL has, a fork's own too, and what each one takes."""

import functools
import importlib
import inspect
import re
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from rlconform.protocol import Unsupported
from rlconform.standins.probes import note_reading

NEEDS_A_SERVER = re.compile("async|server")


@functools.cache
def trainer_classes() -> dict[str, tuple[str, str]]:
    """By its file's name, each one's module and the start of its classes' names. None is imported."""
    import trl

    package, found = Path(trl.__file__).parent, dict[str, tuple[str, str]]()
    for file in sorted(package.rglob("*_trainer.py"), key=lambda file: (len(file.parts), file)):
        name = file.stem.removesuffix("_trainer").replace("_", "-")
        match = re.search(r"^class ([A-Z]\w*)Trainer\(", file.read_text("utf-8"), re.MULTILINE)
        if match and not NEEDS_A_SERVER.search(name):
            found.setdefault(name, (".".join(file.relative_to(package.parent).with_suffix("").parts), match[1]))
    return found


@dataclass(frozen=True)
class Kind:
    trainer: Any
    config: Any

    @classmethod
    def named(cls, name: str) -> "Kind":
        if name.lower() not in trainer_classes():
            raise Unsupported(f"the stack has no {name} trainer")
        module, start = trainer_classes()[name.lower()]
        return cls(*(getattr(importlib.import_module(module), start + end) for end in ("Trainer", "Config")))

    @property
    def arguments(self) -> set[str]:
        """Of its config."""
        return {field.name for field in fields(self.config)}

    @property
    def parameters(self) -> dict[str, str]:
        """Of the trainer, with their annotations. One that takes any passes them on to its parent."""
        found = dict[str, str]()
        for each in self.trainer.__mro__:
            own = inspect.signature(each.__init__).parameters
            found = {name: str(parameter.annotation) for name, parameter in own.items()} | found
            if "kwargs" not in own:
                break
        return found

    def reads(self, column: str) -> bool:
        note_reading(f'"{column}"')
        return f'"{column}"' in inspect.getsource(inspect.getmodule(self.trainer) or self.trainer)
