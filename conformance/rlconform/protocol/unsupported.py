"""The three causes for which a case gets no verdict."""

from typing import ClassVar, Literal

Cause = Literal["not-applicable", "not-adapted", "environment"]


class Unsupported(Exception):
    """The stack has no such feature. The message says what is missing."""

    cause: ClassVar[Cause] = "not-applicable"


class NotAdapted(Unsupported):
    """The stack may have the feature, and the adapter cannot reach it."""

    cause = "not-adapted"


class WrongEnvironment(Unsupported):
    """A package, a device or a permission is missing on this machine."""

    cause = "environment"


BY_CAUSE = {kind.cause: kind for kind in (Unsupported, NotAdapted, WrongEnvironment)}
