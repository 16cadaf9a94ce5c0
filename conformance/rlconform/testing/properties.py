"""Hypothesis properties whose verdict is the same on every run."""

import sys
import zlib
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar
from unittest import mock

import hypothesis
from hypothesis.errors import Flaky
from hypothesis.strategies import SearchStrategy

from rlconform.errors import Deviation, DeviceFault
from rlconform.protocol import Unsupported
from rlconform.testing.evidence import current_evidence

T = TypeVar("T")

SHRINK_BUDGET = 300  # Each attempt is a call to the backend.


class _EnoughShrinking(BaseException):
    pass


class _NoVerdict(BaseException):
    """Carries an `Unsupported` past Hypothesis, which would shrink it."""


def _without_local_constants() -> AbstractContextManager[object]:
    """Some releases mix in the literals of whichever modules are loaded, which would tie inputs to the selection.

    There is no public switch for that. Without the private names, inputs are still seeded.
    """
    providers = sys.modules.get("hypothesis.internal.conjecture.providers")
    if not (hasattr(providers, "_get_local_constants") and hasattr(providers, "_local_constants")):
        return nullcontext()
    return mock.patch.object(providers, "_get_local_constants", return_value=vars(providers)["_local_constants"])


def for_all(strategy: SearchStrategy[T], check: Callable[[T], None], *, first: Iterable[T] = (), count: int) -> None:
    """Check the inputs in `first`, then `count` generated ones, of which a failing one is shrunk.

    Inputs that are spelled out come first, so that what a known deviation records outlasts a release of Hypothesis.
    """
    evidence = current_evidence()
    for value in first:
        evidence.requests.clear()
        check(value)

    if not count:
        return

    smallest: tuple[Deviation, list] | None = None
    shrinks = 0

    @hypothesis.seed(zlib.crc32(evidence.case_id.encode()))
    @hypothesis.settings(
        max_examples=count,
        database=None,
        deadline=None,
        derandomize=False,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
        phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
        verbosity=hypothesis.Verbosity.quiet,
    )
    @hypothesis.given(strategy)
    def holds(value: T) -> None:
        nonlocal smallest, shrinks
        if smallest is not None:
            shrinks += 1
        if shrinks > SHRINK_BUDGET:
            raise _EnoughShrinking
        evidence.requests.clear()
        try:
            check(value)
        except Deviation as deviation:
            smallest = deviation, list(evidence.requests)
            shrinks += SHRINK_BUDGET if isinstance(deviation, DeviceFault) else 0
            raise
        except Unsupported as error:
            raise _NoVerdict(error) from None

    try:
        with _without_local_constants():
            holds()
    except _NoVerdict as carrier:
        raise carrier.args[0] from None
    except (_EnoughShrinking, Flaky):
        if smallest is None:
            raise
        evidence.requests[:] = smallest[1]
        raise smallest[0] from None
