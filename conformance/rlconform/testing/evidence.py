"""What the running case has asked and measured, for its entry in the report."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from rlconform.protocol.record import Record


@dataclass
class Evidence:
    case_id: str = ""
    requests: list[dict[str, Any]] = field(default_factory=list)
    tolerance_used: float | None = None  # The largest error, as a share of what its tolerance allows.
    devices: set[str] = field(default_factory=set)  # Of the stack's results.
    precision: dict[str, str] | None = None  # Of an accelerator's products and convolutions, after the last request.
    ran: set[str] = field(default_factory=set)  # The stack's functions.
    stand_ins: set[str] = field(default_factory=set)
    records: list[Callable[[], Record]] = field(default_factory=list)  # Of its jobs, for every law.
    laws: set[str] = field(default_factory=set)  # Those that were judged on them.
    numbers: dict[str, float] = field(default_factory=dict)  # Of a generated job.
    kernels: bool = False  # Whether it asked the worker that sees them.


EVIDENCE: ContextVar[Evidence] = ContextVar("evidence")


@contextmanager
def as_a_control() -> Iterator[Evidence]:
    """For a control. The case depends on what that runs, and does not show its requests."""
    token = EVIDENCE.set(own := Evidence())
    try:
        yield own
    finally:
        EVIDENCE.reset(token)
        current_evidence().ran |= own.ran


def current_evidence() -> Evidence:
    return EVIDENCE.get(Evidence())
