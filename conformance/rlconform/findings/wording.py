"""What a finding says."""

import json
import re
from typing import Any, cast

from rlconform.findings.causes import Cause, Runs, broken_rule, explanation_of, smallest_first
from rlconform.findings.faults import Fault
from rlconform.reports.schema import Entry, Finding
from rlconform.rules.sweep.choices import GENERATED
from rlconform.testing.catalog import RULES, Harm, Keys
from rlconform.testing.laws import LAWS

MOST_PARAMETERS, MOST_VALUES, TITLE_LENGTH = 2, 4, 150
CRASH = "A job that gets there fails."
DRIFT = {
    "rule": "A job gives the numbers that it gives on the base, unless you meant to change them.",
    "effect": "Runs from before and after the change cannot be compared. No law says which side is right.",
}
# The rules of the other areas each say what a violation does.
EFFECTS = {
    "advantage": "Samples are reinforced by other amounts than the algorithm gives them.",
    "loss": "The policy follows the gradient of another objective than the one that was chosen.",
    "update": "Each step moves the model elsewhere than its loss asks.",
}
# Of a wrong result in each area, where neither an explanation nor the rule says. In any other, it biases.
HARMS: dict[str, Harm] = {"reward": "ruins", "sync": "ruins", "export": "ruins", "metrics": "misleads"}


def _finding(title: str, cases: list[Entry], new: bool, **parts: Any) -> Finding:
    """The smallest case comes first. A part that is not known is left out."""
    if all("artificial" in case for case in cases):
        parts["artificial"] = cases[0]["artificial"]
    level, silent = min(case["level"] for case in cases), any("raised_at" not in case for case in cases)
    finding = Finding(title=title, level=level, new=new, silent=silent, cases=[case["id"] for case in cases])
    if explained := [case for case in cases if explanation_of(case)]:
        parts |= {"explanation": explained[0]["explanation"]}
    parts["side"] = (explained or cases)[0].get("side")
    return finding | cast(Finding, {key: part for key, part in parts.items() if part})


def of_a_fault(fault: Fault, cases: list[Entry], runs: Runs, new: bool) -> Finding:
    """Its function is named only if the case ran one of that name, wherever this stack keeps it."""
    cases = smallest_first(cases, runs)
    ran = sorted(name for name in runs.get(cases[0]["id"], ()) if name.endswith(f":{fault.source}"))
    return _finding(
        fault.title,
        cases,
        new,
        fault=fault.name,
        harm=fault.harm,
        effect=fault.effect,
        trigger=fault.trigger,
        when=fault.when,
        workaround=fault.workaround,
        source=cases[0].get("raised_at") or next(iter(ran), None),
    )


def of_a_new_cause(cause: Cause, passing: list[Entry], keyed: bool, new: bool) -> Finding:
    """With `keyed`, the stack has verl's config keys."""
    first = cause.cases[0]
    rule, own_rule = RULES[broken_rule(first)], RULES[first["rule"]]
    failing, passed = ([case for case in cases if case["rule"] == own_rule.id] for cases in (cause.cases, passing))
    params = _distinguishing_parameters(failing, passed, own_rule.keys)
    conditions = [f"{key}={json.dumps(value)}" for key, value in own_rule.given.items() if keyed]
    condition = " and ".join([*conditions, *(f"{name} {_any_of(values)}" for name, values in params.items())])
    trigger = own_rule.settings_of(params)
    if own_rule.id == GENERATED:
        condition, trigger = _of_generated_jobs(failing), {}
    what = re.sub(r", (first at|expected) .*", "", " ".join(first["reason"].split())).replace(
        "it raised ", "the stack raises ", 1
    )
    if len(what) > TITLE_LENGTH:
        what = f"{what[:TITLE_LENGTH]}…"
    title = (
        explanation_of(first) or f"{'In a job' if rule.id in (*LAWS, GENERATED) else rule.area.capitalize()}: {what}"
    )
    harms = [case["harm"] for case in cause.cases if "harm" in case]
    said = {"rule": rule.statement, "effect": CRASH if "raised_at" in first else EFFECTS.get(rule.area, rule.why)}
    return _finding(
        title + (f", with {condition}" if condition else ""),
        cause.cases,
        new,
        harm="ruins" if "raised_at" in first else next(iter(harms), rule.harm) or HARMS.get(rule.area, "biases"),
        **(DRIFT if "drifts" in first else said),
        trigger=trigger if keyed else None,
        workaround=first.get("workaround"),
        source=", called from ".join(filter(None, (first.get("raised_at"), first.get("called_from")))),
        suspects=cause.suspects,
    )


def _of_generated_jobs(failing: list[Entry]) -> str:
    """Their ids have been shrunk to what it takes."""
    choices, trainers = ([*dict.fromkeys(case["params"][key] for case in failing)] for key in ("choices", "entrypoint"))
    return f"{choices[0].replace(',', ' and ')}{', or others,' * bool(choices[1:])} on {_any_of(sorted(trainers))}"


def _any_of(values: list[str]) -> str:
    more = [f"{len(values) - MOST_VALUES} more"] if len(values) > MOST_VALUES else []
    return " or ".join([*values[:MOST_VALUES], *more])


def _distinguishing_parameters(failing: list[Entry], passing: list[Entry], named: Keys) -> dict[str, list[str]]:
    """Those that best set the failing cases of a rule apart from its passing ones, each with its failing values.

    One with many of those tells little, unless it stands for a config key that is `named`.
    """
    shared = [name for name in failing[0]["params"] if all(name in case["params"] for case in failing)]
    values = {name: list(dict.fromkeys(case["params"][name] for case in failing)) for name in shared}
    candidates = [name for name in shared if len(values[name]) <= MOST_VALUES or name in named]
    chosen: dict[str, list[str]] = {}
    while candidates and len(chosen) < MOST_PARAMETERS:
        alike = {name: [case for case in passing if case["params"].get(name) in values[name]] for name in candidates}
        name = min(alike, key=lambda name: len(alike[name]))
        if len(alike[name]) == len(passing):
            break
        chosen[name], passing = values[name], alike[name]
    return chosen
