"""What a run is compared with: a base's results, a list of known deviations, or an earlier report."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, cast

from rlconform.reports.observations import observation, same_observation
from rlconform.reports.schema import Entry

ANY_FAILURE = "*"
# From the baseline's outcome and the run's. No other pair is a change.
CHANGES = {
    ("passed", "failed"): "newly failing",
    ("passed", "error"): "newly failing",
    ("passed", "unsupported"): "no longer judged",
    ("failed", "passed"): "fixed",
    ("failed", "failed"): "fails differently",  # Or in the same way, and then it is known.
    ("failed", "error"): "newly failing",
    ("failed", "unsupported"): "no longer judged",
    ("unsupported", "failed"): "newly failing",
    ("unsupported", "error"): "newly failing",
}
# The changes after which a list has to be written anew.
STALE = {
    "fixed": "it is listed as a known deviation, but passes. Remove its line.",
    "fails differently": "it fails in another way than the known deviation, which is: {observed}",
    "no longer judged": "the list has a verdict on it, and it is no longer tested",
}


@dataclass(frozen=True)
class Expected:
    """What a baseline says of one case."""

    outcome: Literal["passed", "failed", "unsupported"]
    observed: str = ""
    reason: str = ""  # Why its failure is accepted.
    listed: bool = False

    def matches(self, case: Entry) -> bool:
        return self.observed == ANY_FAILURE or same_observation(self.observed, observation(case))


Baseline = dict[str, Expected]  # By case id. A case without a verdict is left out.
NO_VERDICT = Expected("unsupported")


def baseline_of(cases: Iterable[Entry], name: str) -> Baseline:
    """An error excuses nothing: it may hide a pass, and so the case has to pass."""
    baseline = {}
    for case in cases:
        if case["outcome"] in ("failed", "known"):
            baseline[case["id"]] = Expected("failed", observation(case), f"{name} fails in the same way.")
        elif case["outcome"] != "unsupported" and "excused" not in case:
            baseline[case["id"]] = Expected("passed")
    return baseline


def compared(case: Entry, baseline: Baseline) -> Entry:
    """The case's entry as `known` if the baseline accepts its failure, or with its `change` if it has one."""
    before = baseline.get(case["id"], NO_VERDICT)
    if before.outcome == "passed" and "excused" in case:
        rest = {key: value for key, value in case.items() if key not in ("excused", "drifts")}
        case = cast(Entry, rest | {"level": "must"} | case["excused"])
    if before.outcome == case["outcome"] == "failed" and before.matches(case):
        return case | {"outcome": "known", "known": before.reason}
    if not (change := CHANGES.get((before.outcome, case["outcome"]))):
        return case
    base = {"outcome": str(before.outcome)} | ({"observed": before.observed} if change == "fails differently" else {})
    entry = case | Entry(change=change, base=base)
    if "level_if_new" in case and before.outcome != "unsupported":  # No method that the project always had.
        entry["level"] = case["level_if_new"]
    if before.listed and change in STALE:
        entry["stale"] = STALE[change].format(observed=before.observed)
    return entry
