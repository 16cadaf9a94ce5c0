"""Grouping failures that no release has: by explanation, raising line or rule, and then by the suspect function."""

import json
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from rlconform.laws.explanations import UNEXPLAINED
from rlconform.reports.schema import Entry

Runs = Mapping[str, frozenset[str]]  # By case id, the stack's functions that the case ran.
SUBJECTS = ("The sampler", "The reward", "The advantage", "The")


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
    def size(case: Entry) -> tuple[bool, int, int, int]:
        choices = str(case["params"].get("choices")).count(",")  # Of a generated job.
        return case["level"] != "must", choices, len(runs.get(case["id"], ())), len(json.dumps(case.get("input")))

    return sorted(cases, key=size)


def by_cause(
    failing: list[Entry], passing: list[Entry], runs: Runs, changed: Collection[str], own: Collection[str] = ()
) -> list[Cause]:
    """An exception's line is its place, so that it needs no suspect.

    A project's `own` functions are suspects where no changed one is. Two of its faults may well lie in its one loop, so
    that those join no groups.
    """
    groups: dict[object, list[Entry]] = defaultdict(list)
    for case in smallest_first(failing, runs):
        alike = broken_rule(case), "raised_at" in case, case["params"].get("choices")  # Those of a generated job.
        groups[_mistake(case) or case.get("raised_at") or alike].append(case)
    passes = Counter(name for case in passing for name in runs.get(case["id"], ()))
    causes: dict[object, Cause] = {}
    for key, cases in sorted(groups.items(), key=lambda group: _stage(group[1][0])):
        raised = "raised_at" in cases[0]
        suspects = [] if raised else _suspects(cases, passing, passes, runs, changed)
        leads = suspects or ([] if raised else _suspects(cases, [], passes, runs, own))
        causes.setdefault(tuple(suspects) or key, Cause([], leads)).cases.extend(cases)
    return list(causes.values())


def _mistake(case: Entry) -> str | None:
    """The actor and the critic share their batch."""
    return explanation_of(case) and case["explanation"].replace("The critic trains", "The actor trains")


def _stage(case: Entry) -> int:
    """Of joined groups, the explained one of the earliest stage gives the title. The others may follow from it."""
    sentence = explanation_of(case) or ""
    return next((stage for stage, subject in enumerate(SUBJECTS) if sentence.startswith(subject)), len(SUBJECTS))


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
