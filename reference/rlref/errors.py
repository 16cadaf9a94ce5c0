"""Errors that the user can fix. The commands print them without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class UsageError(ValueError):
    """Bad input. The message names the file, row or key, and the fix."""


class ConfigError(UsageError):
    """A bad value under `key`. Each enclosing section adds its own name on the way out."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(key, problem)
        self.key, self.problem = key, problem

    def __str__(self) -> str:
        return f"{self.key}: {self.problem}"

    def within(self, section: str) -> "ConfigError":
        return ConfigError(f"{section}.{self.key}" if section else self.key, self.problem)


def suggest(wrong: object, valid: Iterable[str]) -> str:
    """A sentence that offers the valid name nearest to `wrong`, or all of them if none is near."""
    names = sorted(valid)
    # Among equally good matches, as `k1` to `k3` are for `k4`, the cutoff must still let one through.
    nearest = get_close_matches(str(wrong), names, n=1, cutoff=0.5)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(names)}."


def first_line(error: BaseException) -> str:
    """The start of a library's message, for quoting in one of ours."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0]
