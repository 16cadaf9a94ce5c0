"""Comparing an observation with what it should be. Both are JSON values."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rlconform.errors import Deviation
from rlconform.testing.evidence import current_evidence

Place = tuple[str | int, ...]

SHOWN_CHARACTERS = 240


@dataclass(frozen=True)
class Tolerance:
    """A number may be off by `absolute` plus `relative` times its right value."""

    absolute: float = 0.0
    relative: float = 0.0

    def used_by(self, expected: float, observed: float) -> float:
        if expected == observed:
            return 0.0
        allowed = self.absolute + self.relative * abs(expected)
        return abs(observed - expected) / allowed if allowed and math.isfinite(observed - expected) else math.inf


EXACT = Tolerance()


def expect(what: str, observed: Any, expected: Any, tolerance: Tolerance = EXACT) -> None:
    """Raise a `Deviation` that shows the first place where the two differ."""
    errors = list(_errors(expected, observed, tolerance, ()))
    if tolerance != EXACT and errors:
        evidence = current_evidence()
        evidence.tolerance_used = max(evidence.tolerance_used or 0.0, *(used for _, used in errors))
    for place, used in errors:
        if used > 1:
            where = "".join(f"[{step}]" for step in place)
            raise Deviation(
                f"wrong {what}" + (f", first at {where}" if where else ""), *_shown(expected, observed, place)
            )


def require(holds: object, reason: str, *, expected: Any, observed: Any) -> None:
    if not holds:
        raise Deviation(reason, expected, observed)


def agrees(observed: Any, expected: Any, tolerance: Tolerance = EXACT) -> bool:
    return all(used <= 1 for _, used in _errors(expected, observed, tolerance, ()))


def first_difference(expected: Any, observed: Any) -> int:
    """The index at which two sequences part."""
    pairs = enumerate(zip(expected, observed, strict=False))
    return next((index for index, (left, right) in pairs if left != right), min(len(expected), len(observed)))


def _errors(expected: Any, observed: Any, tolerance: Tolerance, place: Place) -> Iterator[tuple[Place, float]]:
    """How much of the tolerance each leaf uses. Any other mismatch uses infinitely much."""
    if isinstance(expected, dict) and isinstance(observed, dict) and expected.keys() == observed.keys():
        for key in expected:
            yield from _errors(expected[key], observed[key], tolerance, (*place, key))
    elif isinstance(expected, list) and isinstance(observed, list):
        for index, (left, right) in enumerate(zip(expected, observed, strict=False)):
            yield from _errors(left, right, tolerance, (*place, index))
        if len(expected) != len(observed):
            yield (*place, min(len(expected), len(observed))), math.inf
    elif type(expected) in (int, float) and type(observed) in (int, float):
        # Whole numbers are ids and counts, which no tolerance covers.
        exact = isinstance(expected, int) and isinstance(observed, int)
        yield place, (EXACT if exact else tolerance).used_by(expected, observed)
    elif expected != observed:
        yield place, math.inf


def _shown(expected: Any, observed: Any, place: Place) -> tuple[Any, Any]:
    """As much around `place` as fits on a few lines."""
    expected, observed = _rounded(expected), _rounded(observed)
    for step in (*place, None):
        if max(len(json.dumps(expected)), len(json.dumps(observed))) <= SHOWN_CHARACTERS:
            break
        if isinstance(expected, str) and isinstance(observed, str):
            start = max(first_difference(expected, observed) - 40, 0)
            return expected[start : start + 120], observed[start : start + 120]
        if isinstance(step, int) and not any(isinstance(item, list | dict | str) for item in expected):
            return expected[max(step - 4, 0) : step + 8], observed[max(step - 4, 0) : step + 8]
        if step is None or (isinstance(step, int) and step >= min(len(expected), len(observed))):
            break
        expected, observed = expected[step], observed[step]
    return expected, observed


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_rounded(item) for item in value]
    return float(f"{value:.7g}") if isinstance(value, float) else value
