"""The one record of a fault: what it is, the cases that show it, and its reproduction."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Confirmed:
    stack: str
    description: dict  # The fields of `rlconform.findings.faults.Fault`, which says what they mean.
    cases: str  # A pattern for the ids of its cases.
    raises: str  # One for their reasons.
    only: str  # What the names of its releases start with.
    engine: str  # That showing it needs.
    is_present: Callable[[], bool]


FAULTS: dict[str, Confirmed] = {}


def fault(title, *, cases="", jobs="", raises="", only="", engine="", **description):
    """For a function in a module that is named after its stack. `jobs` is a pattern for generated ones."""
    cases = "|".join(filter(None, [cases, jobs and rf"sweep\.job/(?:{jobs})"]))

    def register(function):
        stack = function.__module__.rpartition(".")[2].partition("_")[0]
        FAULTS[function.__name__] = Confirmed(
            stack, {"title": title, **description}, cases, raises, only, engine, function
        )
        return function

    return register
