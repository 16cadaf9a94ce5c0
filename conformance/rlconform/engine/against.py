"""`--against`: judge the base as the fork was judged, and hold each of the fork's cases to the base's."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rlconform.engine.base import Results
from rlconform.engine.jobs import start_jobs
from rlconform.engine.selection import all_cases, select_cases
from rlconform.engine.session import open_session
from rlconform.errors import NothingJudged
from rlconform.reports.observations import observation, same_observation
from rlconform.reports.report import Entry, Report
from rlconform.reports.terminal import Terminal
from rlconform.testing.catalog import Case, Own, Scope


def _counterparts(fork: Scope, selected: Sequence[Case], base: Scope) -> list[Case]:
    """The base's cases for the fork's selection, and those for names that the fork has dropped."""
    defined, ids = {case.id for case in all_cases(fork)}, {case.id for case in selected}
    dropped = [] if base.options.case else select_cases(base)
    dropped = [case for case in dropped if case.id not in defined and case.rule.area != "recipe"]
    return [case for case in all_cases(base) if case.id in ids] + dropped


def _judge_base(
    results: Results, fork: Scope, selected: Sequence[Case], folder: Path, terminal: Terminal
) -> list[Case]:
    options = replace(fork.options, source=str(folder), against=None, known=None)

    def wanted() -> list[Case]:
        assert results.description
        return _counterparts(fork, selected, Scope(options, results.description["offers"]))

    if results.description:
        counterparts = wanted()
        if all(case.id in results.cases for case in counterparts):
            return counterparts
    terminal.line(f"Judging the base, {fork.options.against}. Its results are kept for the next run.")
    try:
        with start_jobs(options) as jobs, open_session(options) as session:
            results.description = session.client.describe()
            counterparts = wanted()
            cases = [case for case in counterparts if case.id not in results.cases]
            with terminal.progress(cases) as advance:

                def record(entry: Entry) -> None:
                    del entry["ran"]
                    results.cases[entry["id"]] = entry
                    advance(entry)

                jobs.run(session, cases, record)
    except NothingJudged as error:
        raise NothingJudged(f"--against {fork.options.against}: {error}") from error
    finally:
        results.save()
    return counterparts


def compared(entry: Entry, base: Entry | None, ref: str) -> Entry:
    """The fork's entry, with its `change` if it has one. What the user's own list says of a case stands."""
    before, now = base["outcome"] if base else "unsupported", entry["outcome"]
    if now == "known" or "stale" in entry:
        return entry
    if base and before == now == "failed":
        if same_observation(observation(base), observation(entry)):
            return entry | {"outcome": "known", "known": f"{ref} fails in the same way."}
        return entry | {"change": "fails differently", "base": {"outcome": before, "observed": base["observed"]}}
    changes = {("failed", "passed"): "fixed", ("passed", "unsupported"): "no longer judged"}
    change = "newly failing" if now in ("failed", "error") and now != before else changes.get((before, now))
    if change or now == "error":
        return entry | {"base": {"outcome": before}} | ({"change": change} if change else {})
    return entry


def compare_with_base(
    report: Report, fork: Scope, selected: Sequence[Case], folder: Path, environment: str, terminal: Terminal
) -> None:
    ref = str(fork.options.against)
    results = Results.kept_for(replace(fork.options, source=str(folder)), environment)
    counterparts = _judge_base(results, fork, selected, folder, terminal)
    assert results.description
    report["against"] = {"ref": ref, **{key: results.description.get(key) for key in ("version", "path")}}

    entries = {entry["id"]: entry for entry in report["cases"]}
    if not results.description["offers"].get("recipes"):  # A release on PyPI has no scripts to compare with.
        for case in selected:
            if case.rule.area == "recipe" and not isinstance(case.params["script"], Own):
                entries[case.id] = _unsupported(case, f"{ref} has no scripts: check the checkout's without --against")
    for case in counterparts:
        if case.id not in entries and results.cases[case.id]["outcome"] == "passed":
            entries[case.id] = _unsupported(case, "the stack no longer offers a name that its base has")
    order = {rule: place for place, rule in enumerate(dict.fromkeys(entry["rule"] for entry in entries.values()))}
    report["cases"] = [
        compared(entry, results.cases.get(entry["id"]), ref)
        for entry in sorted(entries.values(), key=lambda entry: order[entry["rule"]])
    ]


def _unsupported(case: Case, reason: str) -> Entry:
    return case.entry() | {"outcome": "unsupported", "reason": reason, "cause": "not-applicable"}
