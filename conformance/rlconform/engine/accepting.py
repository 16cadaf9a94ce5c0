"""Writing a list of known deviations from a report. What people wrote in an existing list stays as it is.

New tables and arrays are parsed from text, since tomlkit takes quadratic time to build them item by item.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import tomlkit

from rlconform.engine.known import FORMAT, KnownList, load
from rlconform.reports.observations import RAISED, observation
from rlconform.reports.schema import Entry, Report
from rlconform.reports.text import printable
from rlconform.testing.own import read_file

NEW_LIST = f"""\
# Cases that are expected to fail. Use this file with `rlconform run --known FILE`.
# Each entry has a reason, and for each of its cases what was observed. A case that is fixed, that fails in another
# way, or that the suite does not define fails the run. In place of an observation, "*" accepts any failure.
# [[judged]] has the cases that have to pass on a device. One of those that gets no verdict fails the run too.
format = {FORMAT}
"""
LINE_WIDTH = 110


def accepted(report: Report, existing: str | None = None) -> str:
    """The list under which this report's run would pass, apart from its errors. Other devices keep their entries."""
    device = report.get("device", "cpu")
    earlier = load(str(Path(existing).absolute()), device) if existing else KnownList()
    document: Any = tomlkit.parse(read_file(Path(existing)) if existing else NEW_LIST)
    document["format"] = FORMAT
    judged = document.pop("judged", [])
    judged = list(judged) if isinstance(judged, list) else [judged]  # Format 2 has one device.
    others = [str(table["device"]) for table in judged if table["device"] != device]

    cases = [
        case | {"outcome": "passed"} if "drifts" in case else case for case in report["cases"]
    ]  # As without a base.
    failing = {case["id"]: case for case in cases if case["outcome"] in ("failed", "known")}
    settled = {case["id"] for case in cases if case["outcome"] != "error"} | set(report.get("unmatched", []))
    outdated = {
        case_id
        for case_id, entry in earlier.deviations.items()
        if case_id in settled and not (case_id in failing and entry.matches(failing[case_id]))
    }
    tables = []
    for table in document.pop("deviation", []):
        applies = device in table.get("devices", [device])
        tables += _updated(table, failing, outdated, device, others) if applies else [table]
    new = [case for case_id, case in failing.items() if case_id not in earlier.deviations]
    for reason, alike in _by_reason(new).items():
        tables.append(_deviation(reason, [device] if others else [], map(_line, alike)))

    # A case that erred is not accepted, and so has to pass.
    passed = {case["id"] for case in cases if case["outcome"] in ("passed", "error") and "excused" not in case}
    passed -= earlier.deviations.keys() - outdated
    _write_passed(judged, device, passed | (earlier.passed.keys() - settled))
    for name, kept in (("deviation", [table for table in tables if table["cases"]]), ("judged", judged)):
        if kept:
            document[name] = tomlkit.items.AoT(kept, parsed=True)
    return tomlkit.dumps(document)


def _updated(table: Any, failing: dict[str, Entry], outdated: set[str], device: str, others: list[str]) -> list[Any]:
    """The table, and those for its cases on which the devices no longer agree."""
    others = [str(other) for other in table.get("devices", others) if other != device]
    cases, theirs, ours = table["cases"], [], []
    for case_id, recorded in list(cases.items()):
        if case_id not in outdated:
            if case_id in failing and (raised := RAISED.fullmatch(recorded)) and not raised["function"]:
                cases[case_id] = _text(observation(failing[case_id]))
        elif others:
            theirs.append(
                f"{_key(case_id)} = {recorded.as_string()}{recorded.trivia.comment_ws}{recorded.trivia.comment}"
            )
            ours += [_line(failing[case_id])] if case_id in failing else []
            del cases[case_id]
        elif case_id in failing:
            cases[case_id] = _text(observation(failing[case_id]))
        else:
            del cases[case_id]
    if theirs and not cases:  # So that it keeps its comments.
        table["devices"] = others
        cases.update(_deviation("", [], theirs)["cases"])
        theirs = []
    return [table, _deviation(table["reason"], others, theirs), _deviation(table["reason"], [device], ours)]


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


def _deviation(reason: str, devices: Sequence[str], lines: Iterable[str]) -> Any:
    head = [f"reason = {_text(reason).as_string()}", *([f"devices = {_array(devices)}"] if devices else [])]
    document: Any = tomlkit.parse("\n".join(["[[deviation]]", *head, "", "[deviation.cases]", *lines, "\n"]))
    return document["deviation"][0]


def _line(case: Entry) -> str:
    return f"{_key(case['id'])} = {_text(observation(case)).as_string()}"


def _write_passed(judged: list[Any], device: str, ids: set[str]) -> None:
    by_rule = defaultdict(list)
    for case_id in sorted(ids):
        rule, _, case = case_id.partition("/")
        by_rule[rule].append(case)
    if not any(table["device"] == device for table in judged):
        document: Any = tomlkit.parse(f"[[judged]]\ndevice = {_key(device)}\n\n[judged.passed]\n")
        judged.append(document["judged"][0])
    table = next(table["passed"] for table in judged if table["device"] == device)
    for rule in table.keys() - by_rule.keys():
        del table[rule]
    for rule, cases in by_rule.items():
        if table.get(rule) != cases:
            table[rule] = tomlkit.array(_array(cases))


def _array(texts: Sequence[str]) -> str:
    per_line = max(1, LINE_WIDTH // (max(map(len, texts)) + 4))
    lines = [", ".join(map(_key, texts[start : start + per_line])) for start in range(0, len(texts), per_line)]
    return f"[{lines[0]}]" if len(lines) == 1 else "[\n" + "".join(f"  {line},\n" for line in lines) + "]"


def _key(text: str) -> str:
    return tomlkit.string(text).as_string()


def _text(text: str) -> Any:
    """In single quotes where that spares escapes."""
    text = printable(text)
    return tomlkit.string(text, literal='"' in text and not re.search(r"['\n\t]", text))
