"""Grouping failures that no list knows, by the stack's functions that they ran and the passing cases mostly did not.

This is spectrum-based fault localisation. A function's score is the share of the cases through it that fail. It links
failures of different areas only if the fork changed it, if most of those cases fail, or if few passing cases ran it.
Two exceptions have one cause only if they come from one line.
"""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from rlconform.reports.report import Entry

Runs = Mapping[str, frozenset[str]]  # By case id, the stack's functions that the case ran.

DOUBT = 2  # Passing cases that are added to each function's count, so that one that ran once does not win.
MOST_SUSPECTS = 3  # With more in a tie, none is named.


@dataclass(frozen=True)
class Cause:
    nearest: list[Entry]  # The cases of one rule and symptom that ran the least code, with the smallest first.
    cases: list[Entry]
    suspects: list[str]


def symptom(case: Entry) -> str:
    """Its reason, without the place of the first difference."""
    return re.sub(r", first at .*", "", " ".join(case["reason"].split()))


def smallest_first(cases: Iterable[Entry], runs: Runs) -> list[Entry]:
    def size(case: Entry) -> tuple[bool, int, int]:
        return case["level"] != "must", len(runs.get(case["id"], ())), len(json.dumps(case.get("input")))

    return sorted(cases, key=size)


def by_cause(failing: list[Entry], passing: list[Entry], runs: Runs, changed: Collection[str]) -> list[Cause]:
    """The smallest failure that is left names its suspects, and takes along the failures that ran one of those."""
    left, passes, causes = smallest_first(failing, runs), _counts(passing, runs), []
    while left:
        nearest = [case for case in left if _symptom_key(case) == _symptom_key(left[0])]
        scores = {name: fails / (fails + passes[name] + DOUBT) for name, fails in _counts(left, runs).items()}
        candidates = frozenset.intersection(*(runs.get(case["id"], frozenset()) for case in nearest))
        edited = candidates.intersection(changed)
        best = max((scores[name] for name in edited or candidates), default=0)
        suspects = sorted(name for name in edited or candidates if scores[name] == best)
        telling = best >= 0.5 or (best >= 0.1 and all(passes[name] <= 0.1 * len(passing) for name in suspects))

        cases, place = list(nearest), nearest[0].get("raised_at")
        for case in (case for case in left if case not in nearest):
            ran = runs.get(case["id"], frozenset())
            if place and case.get("raised_at"):
                linked = case["raised_at"] == place
            elif ran.isdisjoint(suspects):
                linked = False
            elif edited:
                linked = max(scores[name] for name in ran.intersection(changed)) == best
            else:
                has_a_likelier_cause = max(scores[name] for name in ran) > 2 * best
                linked = _area(case) == _area(nearest[0]) or (telling and not has_a_likelier_cause)
            if linked:
                cases.append(case)
        confirmed = telling and best >= 0.25 and len({case["rule"] for case in cases}) > 1
        located = len(suspects) <= MOST_SUSPECTS and (edited or confirmed)
        causes.append(Cause(nearest, cases, suspects if located else []))
        taken = {case["id"] for case in cases}
        left = [case for case in left if case["id"] not in taken]
    return causes


def _symptom_key(case: Entry) -> tuple[str, str | None]:
    return case["rule"], case.get("raised_at")


def _counts(cases: list[Entry], runs: Runs) -> Counter[str]:
    return Counter(name for case in cases for name in runs.get(case["id"], ()))


def _area(case: Entry) -> str:
    return case["rule"].partition(".")[0]
