"""`rlconform audit`: a real run's records are held to every law."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any, cast

from rlconform.auditing import exhibits, faults
from rlconform.errors import BackendError, Deviation
from rlconform.findings.faults import Fault
from rlconform.laws.explanations import UNEXPLAINED
from rlconform.protocol import Unsupported, WrongEnvironment
from rlconform.protocol.record import Record
from rlconform.reports.schema import AuditedRun, Entry, Finding, Report
from rlconform.reports.text import shown
from rlconform.testing import Oracle
from rlconform.testing.laws import LAWS, Law
from rlconform.testing.records import SEE_CHECK

SUBJECT = re.compile(r"^The (sampler|actor)")
RECORD_IT = "`rlconform record -o FOLDER -- COMMAND` keeps them"
# For the first of these parts that a law needs and a record lacks.
LACKS = {
    **dict.fromkeys(("samples", "updates", "sampler_weights", "export", "rows.text"), SEE_CHECK),
    "rows": f"a log has no tokens. {RECORD_IT}",
    "metrics": "the files have no metrics",
    "rows.rollout_log_probs": "the batch lacks the sampler's log-probabilities. In verl, set "
    "actor_rollout_ref.rollout.calculate_log_probs=true",
    "rows.ref_log_probs": "the job has no reference policy",
    "model": "that takes a forward pass. Pass --model {model}",
    "weights": "no step is known to have begun with the model's weights. Take the run's first step",
}


@dataclass
class Run:
    """What is known of one run, as its records come."""

    about: AuditedRun
    first: Record
    passed: set[str] = field(default_factory=set)
    broken: dict[str, Deviation] = field(default_factory=dict)
    unjudged: dict[str, str] = field(default_factory=dict)
    gaps: list[str] = field(default_factory=list)  # What was asked for and could not be judged.


def _with_the_model(record: Record, model: str | None) -> Record:
    """A later step's weights count if they are still in their place. A dump's first step had the model's."""
    recorded = record.pop("model", None)
    for step in record.get("steps", []):
        weights = step.pop("weights", None if recorded or step["number"] != 1 else "")
        if model and weights is not None:
            if weights in (recorded, ""):
                step["weights"] = model
            elif Path(weights, "config.json").exists():
                step["weights"] = weights
    return record | {"model": model} if model else record


def _why_not(law: Law, record: Record, model: str) -> str:
    lacking = [part for part in law.needs if not Law(law.rule, [part]).steps_of(record)] or law.needs
    for part, why in LACKS.items():
        if any(
            each == part or (each.startswith(f"{part}.") and not Law(law.rule, [part]).steps_of(record))
            for each in lacking
        ):
            return why.format(model=model)
    if (name := lacking[0].removeprefix("settings.")) != lacking[0]:
        return f"the files lack the job's settings. Pass them as in --set {name}=VALUE"
    return f"the batch has no {name.removeprefix('rows.')}"


def _judge(run: Run, record: Record, oracle: Oracle, model: str) -> None:
    for id, law in LAWS.items():
        if id in run.broken:
            continue
        if not law.steps_of(record):
            run.unjudged[id] = run.unjudged.get(id) or _why_not(law, record, model)
            continue
        try:
            law(record, oracle)
            run.passed.add(id)
        except Deviation as deviation:
            run.broken[id] = deviation
        except (Unsupported, BackendError) as why:
            run.unjudged.setdefault(id, str(why))
            run.gaps += [str(why)] if isinstance(why, WrongEnvironment | BackendError) else []


def _of_a_law(id: str, deviation: Deviation, met: list[Fault]) -> Finding:
    """It is a warning if the training is right, or if it may be a project's own method."""
    rule, details = LAWS[id].rule, deviation.details
    cause, harm = details.get("explanation", UNEXPLAINED), details.get("harm", rule.harm or "biases")
    certain = details.get("certain", not details["methods"]) and rule.level == "must" and harm != "misleads"
    reason = deviation.reason[0].upper() + deviation.reason[1:]
    title = re.sub(r" by \S+ a token.*|, first at .*", "", reason) if cause == UNEXPLAINED else cause
    expected, observed = (v if isinstance(v, str) else shown(v, 100) for v in (deviation.expected, deviation.observed))
    parts: Any = {key: details[key] for key in ("side", "place", "step", "metric") if key in details}
    parts |= {"rule": f"{id}: {rule.statement}", "effect": rule.why, "harm": harm}
    parts["error"] = f"{reason}. " * (reason != title) + f"Expected {expected}; observed {observed}."
    if cause != UNEXPLAINED:
        parts["explanation"] = cause
    if details["methods"]:
        parts["workaround"] = f"If that is on purpose, pass --own {details['methods'][0]}."
    finding = Finding(title=title, level="must" if certain else "should", certain=certain, new=True, cases=[]) | parts
    if fault := next((fault for fault in met if fault.sign and fault.sign in title), None):
        met.remove(fault)
        finding |= _about(fault) | {"explanation": f"It is a known fault: {fault.title}"}
    return finding


def _about(fault: Fault) -> Finding:
    libraries = [f"{name} is {glob}" for name, glob in fault.under.items()]
    parts = {"fault": fault.name, "effect": fault.effect, "harm": fault.harm, "trigger": fault.trigger, "new": False}
    parts |= {"when": "; ".join(filter(None, [fault.when, *libraries])), "workaround": fault.workaround}
    return cast(Finding, {key: part for key, part in parts.items() if part != ""})


def _findings(run: Run) -> Iterator[Finding]:
    """One mistake on both sides is one finding."""
    met, found = list(faults.met_by(run.first)), dict[str, Finding]()
    for id, deviation in run.broken.items():
        finding = _of_a_law(id, deviation, met)
        alike = found.setdefault(SUBJECT.sub("Each side", finding["title"]), finding)
        if alike.get("side") != finding.get("side"):
            alike.update({"title": SUBJECT.sub("Each side", finding["title"]), "side": "both"})
            alike.pop("explanation", None)
    yield from found.values()
    for fault in met:
        title = f"The config meets a known fault: {fault.title}"
        yield Finding(title=title, level="should", certain=False, cases=[]) | _about(fault)


def _entries(run: Run) -> Iterator[Entry]:
    for id, law in LAWS.items():
        entry = Entry(id=f"{id}/{run.about['name']}", rule=id, level=law.rule.level, params={}, outcome="passed")
        if deviation := run.broken.get(id):
            seen = {"expected": shown(deviation.expected, 400), "observed": shown(deviation.observed, 400)}
            entry |= cast(Entry, {"outcome": "failed", "reason": deviation.reason, **seen})
        elif id not in run.passed:
            entry |= {"outcome": "unsupported", "cause": "not-applicable", "reason": run.unjudged[id]}
        yield entry


def audit(records: Iterator[tuple[str, Record]], model: str | None, oracle: Oracle, report: Report) -> list[Record]:
    """Adds the runs to `report`, and returns the first record of each. `records` come with their run's name."""
    firsts = []
    for name, own in groupby(records, lambda each: each[0]):
        run = None
        for _, record in own:
            recorded = record.get("model", "CHECKPOINT")
            record = _with_the_model(record, model)
            run = run or Run(exhibits.about(name, record), record)
            _judge(run, record, oracle, recorded)
            exhibits.add_steps(run.about, record)
        assert run
        firsts.append(run.first)
        exhibits.add_the_rows(run.about, run.first, oracle, list(run.broken.values()))
        if model and not run.about["gaps"] and "law.old-policy" in run.unjudged:
            run.gaps.append(run.unjudged["law.old-policy"])
        _add_to(report, run)
    report["findings"].sort(key=lambda finding: (not finding["certain"], "place" not in finding))
    return firsts


def _add_to(report: Report, run: Run) -> None:
    by_reason = defaultdict(list)
    for entry in (entries := list(_entries(run))):
        if entry["outcome"] == "unsupported":
            by_reason[entry["reason"]].append(entry["rule"].removeprefix("law."))
    run.about["laws"] = [entry["rule"] for entry in entries if entry["outcome"] != "unsupported"]
    run.about["skipped"] += [f"{', '.join(names)}: {why}" for why, names in by_reason.items()]
    report["runs"].append(run.about)
    report["cases"] += entries
    report["findings"] += [finding | {"run": run.about["name"]} for finding in _findings(run)]
    report["not_judged"] += dict.fromkeys(run.gaps)
