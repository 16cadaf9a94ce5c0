"""Grouping failures that no release has: by explanation, raising line or rule, and then by the suspect function."""

import json
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from rlconform.laws.explanations import UNEXPLAINED
from rlconform.reports.schema import Entry

Runs = Mapping[str, frozenset[str]]  # By case id, the stack's functions that the case ran.


@dataclass(frozen=True)
class Cause:
    cases: list[Entry]  # With the smallest first.
    suspects: list[str]


def explanation_of(case: Entry) -> str | None:
    return None if case.get("explanation") == UNEXPLAINED else case.get("explanation")


def broken_rule(case: Entry) -> str:
    """The case's own, or the law that its job broke."""
    return case.get("law", case["rule"])


def smallest_first(cases: Iterable[Entry], runs: Runs) -> list[Entry]:
    def size(case: Entry) -> tuple[bool, int, int]:
        return case["level"] != "must", len(runs.get(case["id"], ())), len(json.dumps(case.get("input")))

    return sorted(cases, key=size)


def by_cause(failing: list[Entry], passing: list[Entry], runs: Runs, changed: Collection[str]) -> list[Cause]:
    """An exception's line is its place, so that it needs no suspect."""
    groups: dict[object, list[Entry]] = defaultdict(list)
    for case in smallest_first(failing, runs):
        groups[explanation_of(case) or case.get("raised_at") or (broken_rule(case), "raised_at" in case)].append(case)
    passes = Counter(name for case in passing for name in runs.get(case["id"], ()))
    causes: dict[object, Cause] = {}
    for key, cases in groups.items():
        suspects = [] if "raised_at" in cases[0] else _suspects(cases, passing, passes, runs, changed)
        causes.setdefault(tuple(suspects) or key, Cause([], suspects)).cases.extend(cases)
    return list(causes.values())


def _suspects(
    cases: list[Entry], passing: list[Entry], passes: Counter[str], runs: Runs, changed: Collection[str]
) -> list[str]:
    """Of the functions that all of `cases` ran: the changed ones that the fewest passing cases ran too.

    If none was changed, the only one that no passing case of the same rules ran.
    """
    common = frozenset.intersection(*(runs.get(case["id"], frozenset()) for case in cases))
    if edited := common.intersection(changed):
        fewest = min(passes[name] for name in edited)
        return sorted(name for name in edited if passes[name] == fewest)
    rules = {case["rule"] for case in cases}
    alike = [runs.get(case["id"], frozenset()) for case in passing if case["rule"] in rules]
    apart = common.difference(*alike)
    return list(apart) if alike and len(apart) == 1 else []
