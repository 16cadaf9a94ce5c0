"""A run from its start to its report."""

from collections.abc import Callable, Collection
from pathlib import Path

from rlconform.engine.against import judge_base
from rlconform.engine.baseline import Baseline, compared
from rlconform.engine.coverage import changed_functions, functions_of
from rlconform.engine.jobs import Jobs, start_jobs
from rlconform.engine.known import KnownList
from rlconform.engine.reach import not_judged, plainest_jobs, telling
from rlconform.engine.selection import all_cases, cases_before_skipping, check_skips, select_cases
from rlconform.engine.session import Session, open_session
from rlconform.findings import findings_in
from rlconform.reports.report import Entry, Report
from rlconform.reports.terminal import Terminal
from rlconform.testing.catalog import Case
from rlconform.testing.options import Options


def judge(options: Options, listed: KnownList, base: Path | None, report: Report, terminal: Terminal) -> None:
    """`report` is filled as the run goes, so that an interrupted one has what was done."""
    runs: dict[str, frozenset[str]] = {}
    changed: list[str] = []
    of_the_base: Baseline = {}
    try:
        with start_jobs(options) as jobs, open_session(options) as session:
            describe_backend(session, report)
            description, scope = session.client.describe(), session.scope
            cases = _choose_cases(session, listed, report)
            terminal.header(report, cases, options)
            with terminal.progress(cases) as advance:
                cases = run_cases(session, cases, report["cases"], runs, jobs, advance)
        complete, ran = len(report["cases"]) == len(cases), session.client.ran_at_start.union(*runs.values())
        if reasons := not_judged(options, cases, report["cases"]):
            report["not_judged"] = reasons
        if base and complete:
            of_the_base = judge_base(report, scope, description, cases, base, terminal)
            if "path" in description and (base_path := report["against"]["path"]):
                changed = changed_functions(Path(description["path"]), Path(base_path))
                report["against"]["functions"] = _by_whether_they_ran(changed, ran)
        if options.coverage and "path" in description:
            report["functions"] = _by_whether_they_ran(functions_of(Path(description["path"])), ran)
        report["complete"] = complete
    finally:
        has_baseline = "against" in report or bool(options.known)
        if has_baseline:  # A deviation that the user's own list accepts stands.
            baseline = listed.passed | of_the_base | listed.deviations
            report["cases"] = [compared(entry, baseline) for entry in report["cases"]]
        report["findings"] = findings_in(report, runs, changed, has_baseline)


def run_cases(
    session: Session,
    cases: list[Case],
    entries: list[Entry],
    runs: dict[str, frozenset[str]],
    jobs: Jobs | None = None,
    advance: Callable[[Entry], None] = lambda _: None,
) -> list[Case]:
    """Fills `entries` and `runs`. Returns the cases, with the plainest job of each trainer that does not take it."""
    trainers: dict[str, dict[str, bool]] = {}

    def record(entry: Entry) -> None:
        runs[entry["id"]], trainers[entry["id"]] = entry.pop("ran"), entry.pop("trainers")
        entries.append(entry)

    def record_and_advance(entry: Entry) -> None:
        record(entry)
        advance(entry)

    cases, scope = list(cases), session.scope
    everything = all_cases(scope)
    try:
        (jobs or Jobs([], Path())).run(session, cases, record_and_advance)
        plainest, needed = plainest_jobs(scope.options, everything, entries, trainers)
        session.run(plainest, (tried := list[Entry]()).append)
        for entry in telling(tried, needed):
            cases += [case for case in plainest if case.id == entry["id"]]
            record(entry)
    finally:
        order = {case.id: place for place, case in enumerate(everything)}
        entries.sort(key=lambda entry: order[entry["id"]])
    return cases


def describe_backend(session: Session, report: Report) -> None:
    description = session.client.describe()
    report["backend"] = {key: value for key, value in description.items() if key not in ("offers", "environment")}


def _choose_cases(session: Session, listed: KnownList, report: Report) -> list[Case]:
    """The report is told what was skipped, and which entries of the list match no case."""
    scope, options = session.scope, session.scope.options
    check_skips(scope)
    cases = select_cases(scope)
    if options.skip:
        report["skipped"] = {"globs": list(options.skip), "cases": len(cases_before_skipping(scope)) - len(cases)}
    if options.known:
        defined = {case.id for case in all_cases(scope)}
        selected = {case.rule.id for case in cases if case.id not in options.case}
        report["unmatched"] = listed.unmatched(defined, selected, options.selects_all)
    return cases


def _by_whether_they_ran(names: Collection[str], ran: set[str]) -> dict[str, list[str]]:
    return {"ran": [name for name in names if name in ran], "not_run": [name for name in names if name not in ran]}
