"""Why a case, or a whole run, gets no verdict."""

from typing import Any, ClassVar, Literal

Cause = Literal["not-applicable", "not-adapted", "environment"]


class Unsupported(Exception):
    """The stack has no such feature. The message says what is missing."""

    cause: ClassVar[Cause] = "not-applicable"


class NotAdapted(Unsupported):
    """The stack may have the feature, and the adapter cannot reach it."""

    cause = "not-adapted"


class Obstructed(NotAdapted):
    """The stack raises even on the plainest request of a route. `update.step` reports that, once."""

    def __init__(self, message: str, raised: dict[str, Any], advice: str) -> None:
        super().__init__(message)
        self.raised, self.advice = raised, advice


class WrongEnvironment(Unsupported):
    """A package, a device or a permission is missing on this machine."""

    cause = "environment"


class WrongUsage(Exception):
    """A user's adapter names something that the stack does not have. It ends the run."""


BY_CAUSE = {kind.cause: kind for kind in (Unsupported, NotAdapted, WrongEnvironment)}
