"""`--against`: judge the base as the fork was judged, and keep its results for the next run."""

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rlconform.engine.base import Base
from rlconform.engine.baseline import Baseline, baseline_of
from rlconform.engine.memory import Memory
from rlconform.engine.plugin import Result
from rlconform.engine.selection import all_cases, select_cases
from rlconform.engine.sweeping.drift import drifted, numbers_in
from rlconform.engine.team import open_team
from rlconform.engine.upstream import files_of
from rlconform.errors import NothingJudged
from rlconform.protocol.offers import Description, Offers
from rlconform.reports.schema import Entry, Report, entry_of
from rlconform.reports.terminal import Terminal
from rlconform.testing.catalog import Case, Scope
from rlconform.testing.options import Options


def _have_one_trainer(fork: Scope, base: Offers) -> bool:
    """Otherwise the base is verl without the project."""
    return ("entrypoint" in fork.offers) == ("entrypoint" in base)


def _counterparts(fork: Scope, selected: Sequence[Case], base: Scope) -> list[Case]:
    """The base's cases for the fork's selection, and those for names that the fork has dropped."""
    defined, ids = {case.id for case in all_cases(fork)}, {case.id for case in selected}
    dropped = [] if base.options.case or not _have_one_trainer(fork, base.offers) else select_cases(base)
    dropped = [case for case in dropped if case.id not in defined and case.rule.area != "recipe"]
    generated = [case for case in selected if case.tier == "sweep"]
    return [case for case in all_cases(base) if case.id in ids] + generated + dropped


def _judge_base(
    name: str, options: Options, fork: Scope, host: Description, selected: Sequence[Case], terminal: Terminal
) -> tuple[Description, list[Case], list[Entry]]:
    """Its worker is not even started if all its results are kept."""
    memory = Memory(options, host, time.time())
    if description := memory.description():
        memory.recall(description)
        cases = _counterparts(fork, selected, Scope(options, description["offers"]))
        if all(kept := list(map(memory.of, cases))):
            return description, cases, [result.entry for result in kept if result]
    terminal.line(f"Judging the base, {name}. Its results are kept for the next run.")
    with open_team(options) as team:
        cases, entries = _counterparts(fork, selected, team.session.scope), dict[str, Entry]()
        with terminal.progress(cases) as advance:

            def keep(result: Result) -> None:
                entries[result.entry["id"]] = result.entry
                advance(result.entry)

            team.run(cases, keep)
        return team.session.client.describe(), cases, [entries[case.id] for case in cases]


def judge_base(
    report: Report, fork: Scope, description: Description, selected: Sequence[Case], base: Base, terminal: Terminal
) -> Baseline:
    """The report is told of the base, and gets an entry for each case that only the base has."""
    ref = base.name
    options = replace(fork.options, source=str(base.folder), against=None, known=None, is_base=True)
    try:
        theirs, counterparts, judged = _judge_base(ref, options, fork, description, selected, terminal)
    except NothingJudged as error:
        raise NothingJudged(f"--against {ref}: {error}") from error
    told = ("version", "path", "folders", "trainers")
    report["against"] = {"ref": ref, **{key: theirs.get(key) for key in told}}
    report["against"] |= {"commit": base.commit, "found_as": base.found_as}
    if "path" in description and "path" in theirs:
        own, others = (files_of(Path(each["path"])) for each in (description, theirs))
        names = own.keys() | others.keys()
        report["against"]["files"] = {"differ": sum(own.get(n) != others.get(n) for n in names), "all": len(names)}
    if errors := {entry["id"]: entry["reason"] for entry in judged if entry["outcome"] == "error"}:
        report["against"]["errors"] = errors
    baseline, numbers = baseline_of(judged, ref), (numbers_in(report["cases"]), numbers_in(judged))

    entries = {entry["id"]: entry for entry in report["cases"]}
    if not _have_one_trainer(fork, theirs["offers"]):  # It only tells which faults are upstream's.
        report["against"]["has_the_project"] = False
        failing = [entry for entry in entries.values() if entry["outcome"] == "failed"]
        seen = {entry["id"]: baseline[entry["id"]] for entry in failing if entry["id"] in baseline}
        return {key: each for key, each in seen.items() if each.outcome == "failed" and each.matches(entries[key])}
    for case_id, difference in drifted(*numbers, (fork.options, options), ref):
        entries[case_id] |= difference
    if not theirs["offers"].get("recipes"):  # A release on PyPI has no scripts to compare with.
        for case in selected:
            if case.rule.area == "recipe" and not case.own and entries[case.id]["outcome"] != "error":
                entries[case.id] = _unsupported(case, f"{ref} has no scripts: check the checkout's without --against")
    for case in counterparts:
        if case.id not in entries and case.id in baseline:
            entries[case.id] = _unsupported(case, "the stack no longer offers a name that its base has")
    order = {rule: place for place, rule in enumerate(dict.fromkeys(entry["rule"] for entry in entries.values()))}
    report["cases"] = sorted(entries.values(), key=lambda entry: order[entry["rule"]])
    return baseline


def _unsupported(case: Case, reason: str) -> Entry:
    return entry_of(case) | {"outcome": "unsupported", "reason": reason, "cause": "not-applicable"}
