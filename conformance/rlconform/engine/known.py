"""Lists of known deviations: versioned TOML files of the cases that are expected to fail, and of those that passed."""

from collections.abc import Collection
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import tomli

from rlconform.engine.baseline import Baseline, Expected
from rlconform.engine.selection import is_generated, nearest
from rlconform.errors import UsageError
from rlconform.findings.faults import faults_of, release
from rlconform.rules import all_rules
from rlconform.stacks import RELEASES
from rlconform.testing import Scope
from rlconform.testing.own import read_file

FORMAT = 3


@dataclass
class KnownList:
    """As it holds for one device."""

    deviations: Baseline = field(default_factory=dict)
    passed: Baseline = field(default_factory=dict)

    def unmatched(self, defined: Collection[str], rules: Collection[str], whole_run: bool) -> list[str]:
        """The ids that match no case. One for a user's own file, or for a rule that was not selected, is left alone."""
        deviating = [case_id for case_id in self.deviations if whole_run or _rule_of(case_id) in rules]
        # A script that was deleted is no loss of coverage.
        passed = [i for i in sorted(self.passed) if _rule_of(i) in rules and not i.startswith("recipe.")]
        return [
            case_id
            for case_id in deviating + passed
            if not (case_id in defined or "/own-" in case_id or is_generated(case_id))
        ]


def _rule_of(case_id: str) -> str:
    return case_id.partition("/")[0]


def outcomes_of(name: str) -> dict[str, str]:
    """By case id, what a release's full tier gave on a CPU."""
    seen = release(name)
    failed, scope = {case for cases in seen["observed"].values() for case in cases}, Scope(offers=seen["offers"])
    outcomes = {}
    for rule in (rule for rule in all_rules() if rule.check.__module__.startswith("rlconform.")):
        for case in rule.cases(scope):
            unjudged = any(fnmatchcase(case.id, rule.id + glob) for glob in seen["unjudged"].get(rule.id, ()))
            outcomes[case.id] = "failed" if case.id in failed else "unsupported" if unjudged else "passed"
    return outcomes


def _shipped(name: str, device: str) -> KnownList:
    faults, known = faults_of(name.partition("-")[0]), KnownList()
    for fault, cases in release(name)["observed"].items():
        known.deviations |= {case: Expected("failed", cases[case], faults[fault].title, listed=True) for case in cases}
    passed = [case for case, outcome in outcomes_of(name).items() if outcome == "passed"] if device == "cpu" else []
    return KnownList(known.deviations, dict.fromkeys(passed, Expected("passed", listed=True)))


def load(name: str, device: str = "cpu") -> KnownList:
    """From a file, or the list that ships under `name`."""
    if not (file := Path(name)).is_file():
        if name in RELEASES:
            return _shipped(name, device)
        hint = nearest(name, RELEASES) or f" The shipped lists are {', '.join(RELEASES)}."
        raise UsageError(f"--known {name}: no such file or shipped list.{hint}")
    try:
        document = tomli.loads(read_file(file))
    except tomli.TOMLDecodeError as error:
        raise UsageError(f"{name} is not valid TOML: {error}. `rlconform accept` writes a valid file.") from error
    if type(version := document.pop("format", None)) is not int or not 1 <= version <= FORMAT:
        raise UsageError(
            f"{name} must start with `format = {FORMAT}`, not {version!r}. A higher one needs a newer rlconform."
        )
    deviations, judged = document.pop("deviation", []), document.pop("judged", [])
    if document or not isinstance(deviations, list):
        raise UsageError(
            f"{name}: {next(iter(document), 'deviation')!r} is not understood. Each entry starts with [[deviation]]."
        )
    judged = judged if isinstance(judged, list) else [judged]  # Format 2 has one device.
    return KnownList(_deviations(name, deviations, device), _passed(name, judged, device))


def _types(table: Any) -> dict[str, type]:
    return {key: type(value) for key, value in table.items()} if isinstance(table, dict) else {}


def _deviations(name: str, tables: list[Any], device: str) -> Baseline:
    deviations = {}
    for number, table in enumerate(tables, start=1):
        fields = {"devices": list} | _types(table)
        if fields != {"reason": str, "devices": list, "cases": dict} or not table["reason"].strip():
            raise UsageError(
                f"{name}, deviation {number}: it needs a `reason` and a [deviation.cases] table, and may have no other "
                "key but a list of `devices`."
            )
        for case_id, observed in table["cases"].items() if device in table.get("devices", [device]) else ():
            if not isinstance(observed, str) or case_id in deviations:
                raise UsageError(
                    f"{name}, deviation {number}: write {case_id} once, as \"CASE ID\" = 'OBSERVED', both in quotes."
                )
            deviations[case_id] = Expected("failed", observed, table["reason"], listed=True)
    return deviations


def _passed(name: str, tables: list[Any], device: str) -> Baseline:
    passed = []
    for table in tables:
        if _types(table) != {"device": str, "passed": dict}:
            raise UsageError(f"{name}: [[judged]] needs a `device` and a [judged.passed] table, and no other key.")
        for rule, cases in table["passed"].items():
            if not isinstance(cases, list) or not all(isinstance(case, str) for case in cases):
                raise UsageError(f'{name}, [judged.passed]: write {rule} as "RULE ID" = ["CASE", ...], all in quotes.')
            passed += [f"{rule}/{case}" if case else rule for case in cases if table["device"] == device]
    return dict.fromkeys(passed, Expected("passed", listed=True))
