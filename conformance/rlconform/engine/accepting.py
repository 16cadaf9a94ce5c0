"""Writing a list of known deviations from a report. What people wrote in an existing list stays as it is."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import tomlkit

from rlconform.engine.known import FORMAT, KnownList, load
from rlconform.reports.observations import observation
from rlconform.reports.report import Entry, Report
from rlconform.reports.text import printable
from rlconform.testing.own import read_file

NEW_LIST = f"""\
# Cases that are expected to fail. Use this file with `rlconform run --known FILE`.
# Each entry has a reason, and for each of its cases what was observed. A case that is fixed, that fails in another
# way, or that the suite does not define fails the run. In place of an observation, "*" accepts any failure.
# [judged] has the cases that passed. One of those that no longer gets a verdict fails the run too.
format = {FORMAT}
"""
LINE_WIDTH = 110


def accepted(report: Report, existing: str | None = None) -> str:
    """The list under which this report's run would pass, apart from its errors."""
    earlier = load(str(Path(existing).absolute())) if existing else KnownList()
    document: Any = tomlkit.parse(read_file(Path(existing)) if existing else NEW_LIST)
    document["format"] = FORMAT
    failing = {case["id"]: case for case in report["cases"] if case["outcome"] in ("failed", "known")}
    settled = {case["id"] for case in report["cases"] if case["outcome"] != "error"} | set(report.get("unmatched", []))

    for table in document.get("deviation", []):
        for case_id in settled & table["cases"].keys():
            if case_id not in failing:
                del table["cases"][case_id]
            elif not earlier.deviations[case_id].matches(failing[case_id]):
                table["cases"][case_id] = _text(observation(failing[case_id]))
    for place, table in reversed(list(enumerate(document.get("deviation", [])))):
        if not table["cases"]:
            del document["deviation"][place]
    for reason, cases in _by_reason(
        [case for case in failing.values() if case["id"] not in earlier.deviations]
    ).items():
        table = tomlkit.table().add("reason", _text(reason)).add("cases", tomlkit.table())
        table["cases"].update({case["id"]: _text(observation(case)) for case in cases})
        document.setdefault("deviation", tomlkit.aot()).append(table)

    device = report.get("device", "cpu")
    passed = {case["id"] for case in report["cases"] if case["outcome"] == "passed"}
    _write_passed(document, device, passed | (earlier.passed - settled) if device == earlier.device else passed)
    return tomlkit.dumps(document)


def _by_reason(cases: list[Entry]) -> dict[str, list[Entry]]:
    """The cases of a rule that have no reason yet share that of the first."""
    first_reasons: dict[str, str] = {}
    groups = defaultdict(list)
    for case in cases:
        reason = case.get("known")
        if not reason:
            reason = first_reasons.setdefault(case["rule"], f"{case['rule']}: {' '.join(case['reason'].split())[:200]}")
        groups[reason].append(case)
    return groups


def _write_passed(document: Any, device: str, ids: set[str]) -> None:
    by_rule = defaultdict(list)
    for case_id in sorted(ids):
        rule, _, case = case_id.partition("/")
        by_rule[rule].append(case)
    judged = document.setdefault("judged", tomlkit.table())
    judged["device"] = device
    table = judged.setdefault("passed", tomlkit.table())
    for rule in table.keys() - by_rule.keys():
        del table[rule]
    for rule, cases in by_rule.items():
        if table.get(rule) != cases:
            table[rule] = _wrapped(cases)


def _wrapped(texts: list[str]) -> Any:
    array = tomlkit.array()
    per_line = max(1, LINE_WIDTH // (max(map(len, texts)) + 4))
    if len(texts) <= per_line:
        return texts
    for start in range(0, len(texts), per_line):
        array.add_line(*texts[start : start + per_line], indent="  ")
    array.add_line(indent="")
    return array


def _text(text: str) -> Any:
    """In single quotes where that spares escapes."""
    text = printable(text)
    return tomlkit.string(text, literal='"' in text and not re.search(r"['\n\t]", text))
