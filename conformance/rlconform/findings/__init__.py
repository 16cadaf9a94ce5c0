"""Findings: a run's failing cases, grouped by cause and ordered by what a maintainer would fix first."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path

from rlconform.findings.causes import Runs, by_cause
from rlconform.findings.faults import REACH, Fault, faults_of
from rlconform.findings.wording import of_a_fault, of_a_new_cause
from rlconform.reports.report import Entry, Finding, Report


def known_faults(report: Report) -> dict[str, Fault]:
    """Those of the stack's release, or of every release if its version has no list. A fork keeps its package's name."""
    faults, version = faults_of(Path(report["backend"].get("path", "")).name), report["backend"].get("version")
    return {name: fault for name, fault in faults.items() if version in fault.releases} or faults


def findings_in(report: Report, runs: Runs, changed: Collection[str] = (), has_baseline: bool = False) -> list[Finding]:
    """`changed` has the functions that differ from the base.

    With a base or a list, a finding is new unless that accepts it. Otherwise it is new unless a release has it too.
    """
    failing = [case for case in report["cases"] if case["outcome"] in ("failed", "known")]
    if not failing:
        return []
    faults = known_faults(report)
    recognised: Mapping[tuple[bool, str], list[Entry]] = defaultdict(list)
    others: Mapping[bool, list[Entry]] = defaultdict(list)
    for case in failing:
        if fault := next((fault for fault in faults.values() if fault.explains(case)), None):
            recognised[has_baseline and case["outcome"] == "failed", fault.name].append(case)
        else:
            others[case["outcome"] == "failed"].append(case)

    ranked: list[tuple[Finding, Fault | None]] = []
    for (new, name), cases in recognised.items():
        ranked.append((of_a_fault(faults[name], cases, runs, new), faults[name]))
    passing = [case for case in report["cases"] if case["outcome"] == "passed"]
    keyed = report["backend"].get("config") == "verl"
    for new, cases in others.items():
        ranked += [
            (of_a_new_cause(cause, passing, keyed, new), None) for cause in by_cause(cases, passing, runs, changed)
        ]

    def rank(finding: Finding, fault: Fault | None) -> tuple[int, ...]:
        reach = fault.reach if fault else "common" if "trigger" in finding else "default"
        harm = list(faults).index(fault.name) if fault else -len(finding["cases"])
        return (not finding["new"], finding["level"] != "must", not finding["silent"], REACH.index(reach), harm)

    return [finding for finding, fault in sorted(ranked, key=lambda pair: rank(*pair))]
