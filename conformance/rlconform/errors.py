"""The ways in which a run, or one case of it, can end early."""

from collections.abc import Mapping
from typing import Any


class UsageError(Exception):
    """The command line or a file that it names is wrong. The message says how to fix it."""


class NothingJudged(Exception):
    """The backend did not start, or the device is absent."""


class Deviation(AssertionError):
    """The stack breaks the rule: `failed`. `details` are further keys of the case's entry, such as where it raised."""

    def __init__(self, reason: str, expected: Any, observed: Any, details: Mapping[str, Any] | None = None) -> None:
        super().__init__(reason)
        self.reason, self.expected, self.observed, self.details = reason, expected, observed, dict(details or {})


class DeviceFault(Deviation):
    """A kernel of the stack has left the accelerator unusable. Each repeat of that costs a worker."""


class UnclearRefusal(Deviation):
    """The stack refuses what it may, without saying why. That is no pass, and only a `should` fails."""


class Excused(Deviation):
    """The stack does not run the job as usual, and may be right not to. That passes, unless a baseline does run it."""


class BackendError(BaseException):
    """The worker died or hung, or the adapter or an oracle broke: `error`.

    It is no Exception, so that Hypothesis does not shrink it. Shrinking would repeat a crash many times.
    """
