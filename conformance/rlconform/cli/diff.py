"""List what changed between two runs."""

import argparse
from typing import cast

from rlconform.engine.baseline import baseline_of, compared
from rlconform.engine.reach import STEP
from rlconform.reports.report import exit_status, load_complete
from rlconform.reports.schema import Entry, Report
from rlconform.reports.terminal import Terminal
from rlconform.rules.sweep.choices import GENERATED

ABSENT: Entry = {"outcome": "unsupported", "reason": "the newer report lacks it"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", metavar="OLD.json")
    parser.add_argument("new", metavar="NEW.json")
    parser.add_argument("--strict", action="store_true", help="also fail on a `should` case that got worse")


def main(arguments: argparse.Namespace) -> int:
    old, new = load_complete(arguments.old), load_complete(arguments.new)
    baseline = baseline_of(old["cases"], arguments.old)
    cases = {case["id"]: _uncompared(case) | ABSENT for case in old["cases"] if case["id"] in baseline}
    cases = {
        case_id: case for case_id, case in cases.items() if case["rule"] not in (STEP, GENERATED)
    }  # Runs add them.
    for case in new["cases"]:
        accepted = case["outcome"] == "known" and case["id"] not in baseline  # By its own list, on a wider selection.
        cases[case["id"]] = case if accepted else _uncompared(case)
    level = Entry(level="must") if arguments.strict else Entry()
    entries = [compared(case, baseline) | level for case in cases.values()]
    report: Report = {"cases": entries, "strict": False, "not_judged": new.get("not_judged", [])}
    Terminal().changes(report, newly_judged=[case for case in new["cases"] if case["id"] not in baseline])
    return exit_status(report)


def _uncompared(case: Entry) -> Entry:
    """As it was before its own run's base or list was applied."""
    entry = cast(Entry, {key: value for key, value in case.items() if key not in ("known", "change", "base", "stale")})
    return entry | {"outcome": "failed"} if case["outcome"] == "known" else entry
