"""What changed between two runs."""

from rlconform.reports.observations import observation, same_observation
from rlconform.reports.report import Entry, Report

FAILING = ("failed", "known")
# Each kind of change, and whether it is a regression.
KINDS = {"broke": True, "fails differently": True, "no longer tested": True, "fixed": False, "newly tested": False}


def _kind(old: Entry | None, new: Entry | None) -> str | None:
    before, after = (case["outcome"] if case else "unsupported" for case in (old, new))
    if before == after == "error" or before == after == "passed" or before == after == "unsupported":
        return None
    if after == "unsupported":
        return None if before == "error" else "no longer tested"
    if old and new and before in FAILING and after in FAILING:
        return None if same_observation(observation(old), observation(new)) else "fails differently"
    if after == "passed":
        return "newly tested" if before == "unsupported" else "fixed"
    return "newly tested" if after == "known" and before != "passed" else "broke"


def changes(old: Report, new: Report) -> dict[str, list[Entry]]:
    """For each kind, its cases as the newer report has them, or else as the older one does."""
    before, after = ({case["id"]: case for case in report["cases"]} for report in (old, new))
    found: dict[str, list[Entry]] = {kind: [] for kind in KINDS}
    for case_id, case in (before | after).items():
        if kind := _kind(before.get(case_id), after.get(case_id)):
            found[kind].append(case)
    return {kind: cases for kind, cases in found.items() if cases}
