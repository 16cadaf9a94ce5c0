"""What a finding says."""

from typing import Any

from rlconform.findings.causes import Cause, Runs, smallest_first, symptom
from rlconform.findings.faults import Fault
from rlconform.findings.settings import as_settings
from rlconform.reports.report import Entry, Finding
from rlconform.testing.catalog import RULES

MOST_PARAMETERS, MOST_VALUES, TITLE_LENGTH = 2, 4, 150
CRASH = "A job that gets there fails."
# The rules of the other areas each say what a violation does.
EFFECTS = {
    "advantage": "Samples are reinforced by other amounts than the algorithm gives them.",
    "loss": "The policy follows the gradient of another objective than the one that was chosen.",
    "update": "Each step moves the model elsewhere than its loss asks.",
}


def _finding(title: str, cases: list[Entry], new: bool, **parts: Any) -> Finding:
    """The smallest case comes first. A part that is not known is left out."""
    if all("artificial" in case for case in cases):
        parts["artificial"] = cases[0]["artificial"]
    return {
        "title": title,
        "level": "must" if any(case["level"] == "must" for case in cases) else "should",
        "new": new,
        "silent": any("raised_at" not in case for case in cases),
        "cases": [case["id"] for case in cases],
        **{key: part for key, part in parts.items() if part},
    }


def of_a_fault(fault: Fault, cases: list[Entry], runs: Runs, new: bool) -> Finding:
    """Its function is named only if the case ran one of that name, wherever this stack keeps it."""
    cases = smallest_first(cases, runs)
    ran = sorted(name for name in runs.get(cases[0]["id"], ()) if name.endswith(f":{fault.source}"))
    return _finding(
        fault.title,
        cases,
        new,
        fault=fault.name,
        effect=fault.effect,
        trigger=fault.trigger,
        when=fault.when,
        workaround=fault.workaround,
        source=cases[0].get("raised_at") or next(iter(ran), None),
    )


def of_a_new_cause(cause: Cause, passing: list[Entry], keyed: bool, new: bool) -> Finding:
    """With `keyed`, the stack has verl's config keys."""
    first = cause.nearest[0]
    rule = RULES[first["rule"]]
    params = _telling_parameters(cause.nearest, [case for case in passing if case["rule"] == rule.id])
    condition = " and ".join(f"{name} {' or '.join(values)}" for name, values in params.items())
    what = symptom(first).replace("it raised ", "the stack raises ", 1)
    if len(what) > TITLE_LENGTH:
        what = f"{what[:TITLE_LENGTH]}…"
    title = f"{rule.area.capitalize()}: {what}" + (f", with {condition}" if condition else "")
    return _finding(
        title,
        cause.cases,
        new,
        rule=rule.statement,
        effect=CRASH if "raised_at" in first else EFFECTS.get(rule.area, rule.why),
        trigger=as_settings(rule.id, params) if keyed else None,
        workaround=first.get("workaround"),
        source=first.get("raised_at"),
        suspects=None if first.get("raised_at") else cause.suspects,
    )


def _telling_parameters(failing: list[Entry], passing: list[Entry]) -> dict[str, list[str]]:
    """Those that best set the failing cases of a rule apart from its passing ones, each with its failing values."""
    shared = [name for name in failing[0]["params"] if all(name in case["params"] for case in failing)]
    values = {name: list(dict.fromkeys(case["params"][name] for case in failing)) for name in shared}
    candidates = [name for name in shared if len(values[name]) <= MOST_VALUES]
    chosen: dict[str, list[str]] = {}
    while candidates and len(chosen) < MOST_PARAMETERS:
        alike = {name: [case for case in passing if case["params"].get(name) in values[name]] for name in candidates}
        name = min(alike, key=lambda name: len(alike[name]))
        if len(alike[name]) == len(passing):
            break
        chosen[name], passing = values[name], alike[name]
    return chosen
