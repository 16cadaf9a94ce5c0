"""Findings: a run's failing cases, grouped by cause and ordered by their harm."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import get_args

from rlconform.findings.causes import Runs, by_cause
from rlconform.findings.faults import Fault, Reach, faults_of
from rlconform.findings.wording import of_a_fault, of_a_new_cause
from rlconform.reports.schema import Entry, Finding, Report
from rlconform.testing.catalog import Harm


def known_faults(report: Report) -> dict[str, Fault]:
    """Those of the stack's release, or of every release if its version has no list. A fork keeps its package's name.

    A project may have copied its entrypoint from any release.
    """
    faults, version = faults_of(Path(report["backend"].get("path", "")).name), report["backend"].get("version")
    faults = {name: fault for name, fault in faults.items() if fault.can_occur_in(report["backend"])}
    version = None if "entrypoint" in report["backend"] else version
    return {name: fault for name, fault in faults.items() if version in fault.releases} or faults


def failures(report: Report) -> Iterator[tuple[Entry, Fault | None]]:
    """Each failing case, with the known fault that it shows."""
    faults = known_faults(report).values()
    for case in (case for case in report["cases"] if case["outcome"] in ("failed", "known")):
        yield case, next((fault for fault in faults if fault.explains(case)), None)


def findings_in(report: Report, runs: Runs, changed: Collection[str] = (), has_baseline: bool = False) -> list[Finding]:
    """`changed` has the functions that differ from the base.

    With a base or a list, a finding is new unless that accepts it. Otherwise it is new unless a release has it too.
    """
    faults, keyed = known_faults(report), report["backend"].get("config") == "verl"
    recognised: Mapping[tuple[bool, str], list[Entry]] = defaultdict(list)
    others: Mapping[bool, list[Entry]] = defaultdict(list)
    for case, fault in failures(report):
        if not fault:
            others[case["outcome"] == "failed"].append(case)
        elif not fault.is_cured_in(report["backend"]):
            recognised[has_baseline and case["outcome"] == "failed", fault.name].append(case)
    findings = [of_a_fault(faults[name], cases, runs, new) for (new, name), cases in recognised.items()]
    passing = [case for case in report["cases"] if case["outcome"] == "passed"]
    beside = tuple(Path(folder).name for folder in report["backend"].get("folders", [])[1:])
    own = {name for ran in runs.values() for name in ran if re.split("[/:]", name)[0] in beside} if beside else set()
    for new, cases in others.items():
        causes = by_cause(cases, passing, runs, changed, own)
        findings += [of_a_new_cause(cause, passing, keyed, new) for cause in causes]

    def rank(finding: Finding) -> tuple[int, ...]:
        reach = (
            faults[finding["fault"]].reach if "fault" in finding else "common" if "trigger" in finding else "default"
        )
        harm, loud = get_args(Harm).index(finding["harm"]), not finding["silent"]
        size = 0 if "fault" in finding else len(finding["cases"])
        return not finding["new"], finding["level"] != "must", harm, loud, get_args(Reach).index(reach), -size

    return sorted(findings, key=rank)
