"""Known deviations: a versioned TOML file of the cases that are expected to fail, and how."""

import json
import math
import re
import sys
from collections.abc import Collection
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

from rlconform.catalog import nearest
from rlconform.compare import SHOWN_CHARACTERS
from rlconform.errors import UsageError
from rlconform.own import read_file
from rlconform.reports.text import printable
from rlconform.resources import PACKAGE

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FORMAT = 1
SHIPPED = PACKAGE / "deviations"
NUMBER = re.compile(r"(-?\d+\.\d+(?:e[-+]?\d+)?|-?\d+e[-+]?\d+)")
STOCK_CLASS = re.compile(r'(?<=class": ")(?!custom )\w+(?=")|^\w+ImageProcessor\w*$')

HEADER = """\
# Cases that are expected to fail. Use this file with `rlconform run --known FILE`.
# Each entry has a reason, and for each of its cases what was observed. A case that is fixed, that fails in another
# way, or that the suite does not define fails the run. In place of an observation, "*" accepts any failure.
"""


@dataclass(frozen=True)
class Entry:
    reason: str
    observed: str


def shipped_names() -> list[str]:
    return sorted(file.stem for file in SHIPPED.glob("*.toml"))


def load(name: str) -> dict[str, Entry]:
    """By case id, from a file or from the list that ships under `name`."""
    file = SHIPPED / f"{name}.toml" if name in shipped_names() and not Path(name).is_file() else Path(name)
    if not file.is_file():
        hint = nearest(name, shipped_names()) or f" The shipped lists are {', '.join(shipped_names())}."
        raise UsageError(f"--known {name}: no such file or shipped list.{hint}")
    try:
        document = tomllib.loads(read_file(file))
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{name} is not valid TOML: {error}. `rlconform accept` writes a valid file.") from error
    if type(version := document.pop("format", None)) is not int or not 1 <= version <= FORMAT:
        raise UsageError(
            f"{name} must start with `format = {FORMAT}`, not {version!r}. A higher one needs a newer rlconform."
        )
    deviations, entries = document.pop("deviation", []), {}
    if document or not isinstance(deviations, list):
        raise UsageError(
            f"{name}: {next(iter(document), 'deviation')!r} is not understood. Each entry starts with [[deviation]]."
        )
    for number, deviation in enumerate(deviations, start=1):
        fields = {key: type(value) for key, value in deviation.items()} if isinstance(deviation, dict) else {}
        if fields != {"reason": str, "cases": dict} or not deviation["reason"].strip():
            raise UsageError(
                f"{name}, deviation {number}: it needs a `reason` and a [deviation.cases] table, and no other key."
            )
        for case_id, observed in deviation["cases"].items():
            if not isinstance(observed, str) or case_id in entries:
                raise UsageError(
                    f"{name}, deviation {number}: write {case_id} once, as \"CASE ID\" = 'OBSERVED', both in quotes."
                )
            entries[case_id] = Entry(deviation["reason"], observed)
    return entries


def observation(case: dict[str, Any]) -> str:
    value = case["observed"]
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return NUMBER.sub(lambda match: repr(float(f"{float(match[0]):.5g}")), printable(text))


def same_observation(recorded: str, seen: str) -> bool:
    """A long value is cut to the part that differs first, and whether it is long depends on its last digits."""
    shorter, longer = sorted((recorded, seen), key=len)
    return any(_agree(shorter, text) for text in [longer, *_parts(longer)])


def _parts(text: str) -> list[str]:
    try:
        value = json.loads(text)
    except ValueError:
        return []
    if not isinstance(value, list | dict) or len(text) < SHOWN_CHARACTERS / 2:
        return []
    items = value.values() if isinstance(value, dict) else value
    return [json.dumps(item, ensure_ascii=False) for item in items if isinstance(item, list | dict)]


def _agree(recorded: str, seen: str) -> bool:
    """Numbers may differ by the rounding of another machine, and stock classes by another release of transformers."""
    old, new = (NUMBER.split(STOCK_CLASS.sub("", text)) for text in (recorded, seen))
    numbers = zip(map(float, old[1::2]), map(float, new[1::2]), strict=False)
    return old[::2] == new[::2] and all(math.isclose(a, b, rel_tol=5e-3, abs_tol=1e-4) for a, b in numbers)


def judge(case: dict[str, Any], entries: dict[str, Entry]) -> dict[str, Any]:
    """A case's entry in the report, with the list applied. An error is never absorbed."""
    entry = entries.get(case["id"])
    if entry is None or case["outcome"] == "error":
        return case
    if case["outcome"] != "failed":
        now = "passes" if case["outcome"] == "passed" else "is no longer tested"
        return case | {"stale": f"it is listed as a known deviation, but {now}. Remove its line."}
    if entry.observed == "*" or same_observation(entry.observed, observation(case)):
        return case | {"outcome": "known", "known": entry.reason}
    return case | {"stale": f"it fails in another way than the known deviation, which is: {entry.observed}"}


def orphans(entries: dict[str, Entry], defined: Collection[str], rules: Collection[str], whole_run: bool) -> list[str]:
    """The entries that match no case. One for a user's own file, or for a rule that was not selected, is left alone."""
    return [
        case_id
        for case_id in entries
        if case_id not in defined and "/own-" not in case_id and (whole_run or case_id.partition("/")[0] in rules)
    ]


def accept(report: dict[str, Any]) -> str:
    """The file under which this report's run would pass, apart from its errors. Reasons that it had are kept."""
    failures = [case for case in report["cases"] if case["outcome"] in ("failed", "known")]
    firsts: dict[str, str] = {}

    def reason(case: dict[str, Any]) -> str:
        return case.get("known") or firsts.setdefault(
            case["rule"], f"{case['rule']}: {' '.join(case['reason'].split())[:200]}"
        )

    order = list(dict.fromkeys(map(reason, failures)))
    lines = [HEADER + f"format = {FORMAT}"]
    for text, cases in groupby(sorted(failures, key=lambda case: order.index(reason(case))), reason):
        lines += ["", "[[deviation]]", f"reason = {_quoted(text)}", "[deviation.cases]"]
        lines += [f"{json.dumps(case['id'], ensure_ascii=False)} = {_quoted(observation(case))}" for case in cases]
    return "\n".join(lines) + "\n"


def _quoted(text: str) -> str:
    text = printable(text)
    return f"'{text}'" if '"' in text and not re.search(r"['\n\t]", text) else json.dumps(text, ensure_ascii=False)
