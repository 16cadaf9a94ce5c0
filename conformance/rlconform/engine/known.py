"""Lists of known deviations: versioned TOML files of the cases that are expected to fail, and of those that passed."""

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tomli

from rlconform.engine.selection import nearest
from rlconform.errors import UsageError
from rlconform.reports.observations import observation, same_observation
from rlconform.reports.report import Entry
from rlconform.resources import SHIPPED_LISTS
from rlconform.testing.own import read_file

FORMAT = 2


@dataclass(frozen=True)
class Deviation:
    reason: str
    observed: str

    def matches(self, case: Entry) -> bool:
        return self.observed == "*" or same_observation(self.observed, observation(case))


@dataclass
class KnownList:
    deviations: dict[str, Deviation] = field(default_factory=dict)  # By case id.
    passed: set[str] = field(default_factory=set)
    device: str | None = None  # On which those passed. Another device may not run them all.

    def judge(self, case: Entry, device: str) -> Entry:
        """A case's entry in the report, with the list applied. An error is never absorbed."""
        deviation = self.deviations.get(case["id"])
        if case["outcome"] == "unsupported" and (deviation or (case["id"] in self.passed and device == self.device)):
            stale = "the list has a verdict on it, and it is no longer tested"
            return case | {"stale": stale, "change": "no longer judged"}
        if deviation is None or case["outcome"] == "error":
            return case
        if case["outcome"] == "passed":
            return case | {"stale": "it is listed as a known deviation, but passes. Remove its line."}
        if deviation.matches(case):
            return case | {"outcome": "known", "known": deviation.reason}
        return case | {"stale": f"it fails in another way than the known deviation, which is: {deviation.observed}"}

    def unmatched(self, defined: Collection[str], rules: Collection[str], device: str, whole_run: bool) -> list[str]:
        """The ids that match no case. One for a user's own file, or for a rule that was not selected, is left alone."""
        deviating = [case_id for case_id in self.deviations if whole_run or _rule_of(case_id) in rules]
        # A script that was deleted is no loss of coverage.
        passed = [i for i in sorted(self.passed) if _rule_of(i) in rules and not i.startswith("recipe.")]
        listed = deviating + passed if device == self.device else deviating
        return [case_id for case_id in listed if case_id not in defined and "/own-" not in case_id]


def _rule_of(case_id: str) -> str:
    return case_id.partition("/")[0]


def shipped_names() -> list[str]:
    return sorted(file.stem for file in SHIPPED_LISTS.glob("*.toml"))


def load(name: str) -> KnownList:
    """From a file, or the list that ships under `name`."""
    file = SHIPPED_LISTS / f"{name}.toml" if name in shipped_names() and not Path(name).is_file() else Path(name)
    if not file.is_file():
        hint = nearest(name, shipped_names()) or f" The shipped lists are {', '.join(shipped_names())}."
        raise UsageError(f"--known {name}: no such file or shipped list.{hint}")
    try:
        document = tomli.loads(read_file(file))
    except tomli.TOMLDecodeError as error:
        raise UsageError(f"{name} is not valid TOML: {error}. `rlconform accept` writes a valid file.") from error
    if type(version := document.pop("format", None)) is not int or not 1 <= version <= FORMAT:
        raise UsageError(
            f"{name} must start with `format = {FORMAT}`, not {version!r}. A higher one needs a newer rlconform."
        )
    deviations, judged = document.pop("deviation", []), document.pop("judged", {"device": "", "passed": {}})
    if document or not isinstance(deviations, list):
        raise UsageError(
            f"{name}: {next(iter(document), 'deviation')!r} is not understood. Each entry starts with [[deviation]]."
        )
    return KnownList(_deviations(name, deviations), _passed(name, judged), judged["device"])


def _deviations(name: str, tables: list[Any]) -> dict[str, Deviation]:
    deviations = {}
    for number, table in enumerate(tables, start=1):
        fields = {key: type(value) for key, value in table.items()} if isinstance(table, dict) else {}
        if fields != {"reason": str, "cases": dict} or not table["reason"].strip():
            raise UsageError(
                f"{name}, deviation {number}: it needs a `reason` and a [deviation.cases] table, and no other key."
            )
        for case_id, observed in table["cases"].items():
            if not isinstance(observed, str) or case_id in deviations:
                raise UsageError(
                    f"{name}, deviation {number}: write {case_id} once, as \"CASE ID\" = 'OBSERVED', both in quotes."
                )
            deviations[case_id] = Deviation(table["reason"], observed)
    return deviations


def _passed(name: str, judged: Any) -> set[str]:
    fields = {key: type(value) for key, value in judged.items()} if isinstance(judged, dict) else {}
    if fields != {"device": str, "passed": dict}:
        raise UsageError(f"{name}: [judged] needs a `device` and a [judged.passed] table, and no other key.")
    for rule, cases in judged["passed"].items():
        if not isinstance(cases, list) or not all(isinstance(case, str) for case in cases):
            raise UsageError(f'{name}, [judged.passed]: write {rule} as "RULE ID" = ["CASE", ...], all in quotes.')
    return {f"{rule}/{case}" if case else rule for rule, cases in judged["passed"].items() for case in cases}
