"""Implementations that a config selects by name."""

from collections.abc import Callable
from typing import TypeVar

from rlref.errors import UsageError, suggest

T = TypeVar("T")


class Registry(dict[str, T]):
    def __init__(self, kind: str) -> None:
        super().__init__()
        self.kind = kind

    def register(self, *names: str) -> Callable[[T], T]:
        def add(implementation: T) -> T:
            for name in names:
                if self.setdefault(name, implementation) is not implementation:
                    raise ValueError(f"Another {self.kind} is already registered as {name!r}.")
            return implementation

        return add

    def __missing__(self, name: str) -> T:
        raise UsageError(f"{name!r} is no known {self.kind}. {suggest(name, self)}")
