"""The usual causes of a wrong number. One is named only if it reproduces what the stack gave."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from rlconform.errors import BackendError, Deviation
from rlconform.protocol import Unsupported
from rlconform.protocol.record import RecordedStep
from rlconform.testing import Tolerance, agrees
from rlconform.testing.catalog import Harm

UNEXPLAINED = "unexplained"


@dataclass(frozen=True)
class Explanation:
    sentence: str  # With a place for its subject.
    harm: Harm
    is_a_mistake: bool = True  # Otherwise it may be a project's own method.


EARLIER_WEIGHTS = Explanation("{} has the weights of an earlier step", "ruins")
NO_ADAPTER = Explanation("{} lacks the LoRA adapter", "ruins")
NO_TEMPERATURE = Explanation("{} ignores the sampling temperature", "biases")
OFF_BY_ONE = Explanation("{}'s log-probabilities are off by one position", "ruins")
MASKED_TOKENS = Explanation("{} trains on tool output, or on other tokens that should be masked", "ruins")
GROUPS_BY_POSITION = Explanation("{} forms its groups by position, and not by prompt", "ruins")
OTHER_ROWS = Explanation("{} gives its values to the wrong rows", "ruins")
ALL_ZERO = Explanation("{} is 0 for every sample", "ruins")
MICRO_BATCH_MEANS = Explanation("{} averages each micro-batch alone", "biases")
CONSTANT_FACTOR = Explanation("{} is off by a constant factor", "biases", is_a_mistake=False)
WRONG_SIGN = Explanation("{} has the wrong sign", "ruins")


@contextmanager
def explained(subject: str, side: str, causes: Iterable[Explanation]) -> Iterator[None]:
    """A failure inside gets the first of `causes`: a generator, so that they are tried only then."""
    try:
        yield
    except Deviation as deviation:
        deviation.details |= {"explanation": UNEXPLAINED, "side": side}
        with suppress(BackendError, Unsupported):  # An oracle that cannot try a cause does not undo the verdict.
            if cause := next(iter(causes), None):
                deviation.details |= {"explanation": cause.sentence.format(subject), "harm": cause.harm}
                if cause.is_a_mistake:
                    deviation.details["methods"] = []
        raise


def place_of(step: RecordedStep, row: int | None = None, token: int | None = None) -> dict[str, Any]:
    """For the details of a deviation in a real run. Rows and tokens count from 0."""
    given = {"step": step.get("number", 0), "row": row, "token": token}
    parts = {name: number for name, number in given.items() if number is not None}
    return parts | {"place": ", ".join(f"{name} {number}" for name, number in parts.items())}


def by_a_factor(seen: list[float], right: list[float], tolerance: Tolerance) -> Iterator[Explanation]:
    """Any single number is a multiple of another, and nothing is none."""
    size = sum(value**2 for value in right)
    factor = sum(a * b for a, b in zip(seen, right, strict=True)) / size if size and len(right) > 1 else 0.0
    if factor and agrees([value / factor for value in seen], right, tolerance):
        yield CONSTANT_FACTOR if factor > 0 else WRONG_SIGN
