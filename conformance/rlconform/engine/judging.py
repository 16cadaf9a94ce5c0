"""A run from its start to its report."""

from collections.abc import Callable, Collection
from pathlib import Path

from rlconform.engine.against import judge_base
from rlconform.engine.base import Base, find
from rlconform.engine.baseline import ANY_FAILURE, Baseline, Expected, compared
from rlconform.engine.code import changed_functions, functions_of, texts_of
from rlconform.engine.known import KnownList
from rlconform.engine.plugin import Result
from rlconform.engine.reach import engines_left_out, not_judged, plainest_jobs, worth_reporting
from rlconform.engine.selection import (
    all_cases,
    cases_before_skipping,
    check_engines,
    check_skips,
    generated_case,
    only_the_project,
    select_cases,
)
from rlconform.engine.session import Session
from rlconform.engine.sweeping.start import menus_of, start
from rlconform.engine.sweeping.sweep import Sweep
from rlconform.engine.team import Team, open_team
from rlconform.findings import failures, findings_in
from rlconform.findings.faults import release
from rlconform.protocol.engines import ENGINES
from rlconform.protocol.functions import functions_among
from rlconform.reports.schema import Entry, Report
from rlconform.reports.terminal import Terminal
from rlconform.stacks import RELEASES
from rlconform.testing.catalog import Case
from rlconform.testing.options import Options


def judge(options: Options, listed: KnownList, base: Base | None, report: Report, terminal: Terminal) -> None:
    """`report` is filled as the run goes, so that an interrupted one has what was done."""
    runs: dict[str, frozenset[str]] = {}
    changed: list[str] = []
    of_the_base: Baseline = {}
    try:
        with open_team(options) as team:
            describe_backend(session := team.session, report)
            description, scope = session.client.describe(), session.scope
            if options.against == "auto":
                base = find(description.get("path"), options.upstream)
            cases = _choose_cases(session, listed, report)
            menus, gaps = menus_of(session) if options.sweeps else ({}, [])
            terminal.header(report, cases, options, only_the_project(scope))
            with terminal.progress(cases) as advance:
                cases = run_cases(team, cases, report, runs, advance)
            if menus:
                sweep = start(team, menus, frozenset().union(*runs.values()), base, listed)
                cases += _run_generated_jobs(team, sweep, report, runs, terminal)
        complete = len(report["cases"]) == len(cases)
        ran = functions_among(session.client.ran_at_start).union(*runs.values())
        if reasons := not_judged(options, cases, report["cases"]) + gaps:
            report["not_judged"] = reasons
        if left_out := engines_left_out(scope, cases, report["cases"]):
            report["engines_left_out"] = left_out
        folders = description.get("folders", [])
        if base and complete:
            of_the_base = judge_base(report, scope, description, cases, base, terminal)
            edited = changed = changed_functions(texts_of(folders), texts_of(report["against"].pop("folders") or []))
            if folders:
                report["against"]["functions"] = _by_whether_they_ran(changed, ran)
            if not report["against"].get("has_the_project", True):  # All of that is new, and sets no failure apart.
                changed = [name for name in changed if name.startswith(f"{Path(folders[0]).name}/")]
            _keep_the_sources_own_trainers(report, edited)
        if options.coverage and folders:
            report["functions"] = _by_whether_they_ran(dict(functions_of(texts_of(folders))), ran)
        report["complete"] = complete
    finally:
        for entry in report["cases"]:
            entry.pop("numbers", None)
        has_baseline = "against" in report or bool(options.known)
        baseline = listed.passed | of_the_base | listed.deviations  # What the user's own list accepts stands.
        baseline |= _as_seen_elsewhere(report, options.known) | (cured := _cured_by_kernels(report))
        report["cases"] = [
            compared(entry, baseline) if has_baseline or entry["id"] in cured else entry for entry in report["cases"]
        ]
        report["findings"] = findings_in(report, runs, changed, has_baseline)


def _keep_the_sources_own_trainers(report: Report, changed: Collection[str]) -> None:
    """Those beside a changed function come first. One that upstream has, and that has none, is upstream's."""
    folders = {name.rpartition("/")[0].replace("/", ".") for name in changed}
    trainers, of_the_base = report["backend"].pop("trainers", []), report["against"].pop("trainers") or []
    edited = [name for name in trainers if name.rpartition(".")[0] in folders]
    upstreams = of_the_base if report["against"]["found_as"] else []
    if own := edited + [name for name in trainers if name not in (*edited, *upstreams)]:
        report["backend"]["trainers"] = own


def _as_seen_elsewhere(report: Report, name: str | None) -> Baseline:
    """A shipped list also accepts what its release was seen to do on a GPU, or under other libraries."""
    elsewhere = release(name)["elsewhere"] if name in RELEASES else {}
    return {
        case["id"]: expected
        for case, fault in failures(report)
        if fault and (seen := elsewhere.get(fault.name, {}).get(case["id"]))
        if (expected := Expected("failed", seen, fault.title)).matches(case)
    }


def _cured_by_kernels(report: Report) -> Baseline:
    return {
        case["id"]: Expected(
            "failed", ANY_FAILURE, f"It fails only without {' or '.join(fault.cured_by)}, which you have."
        )
        for case, fault in failures(report)
        if fault and fault.is_cured_in(report["backend"])
    }


def run_cases(
    team: Team,
    cases: list[Case],
    report: Report,
    runs: dict[str, frozenset[str]],
    advance: Callable[[Entry], None] = lambda _: None,
) -> list[Case]:
    """Fills `report` and `runs`. Returns the cases, with the plainest job of each trainer that does not take it."""
    trainers: dict[str, dict[str, bool]] = {}
    entries = report["cases"]

    def keep(result: Result) -> None:
        _add(result, report, runs)
        trainers[result.entry["id"]] = result.trainers

    def keep_and_advance(result: Result) -> None:
        keep(result)
        advance(result.entry)

    cases, scope, tried = list(cases), team.session.scope, dict[str, Result]()
    everything = all_cases(scope)
    try:
        team.run(cases, keep_and_advance)
        plainest, needed = plainest_jobs(scope.options, everything, entries, trainers)
        team.run(plainest, lambda result: tried.update({result.entry["id"]: result}))
        for entry in worth_reporting([result.entry for result in tried.values()], needed):
            cases += [case for case in plainest if case.id == entry["id"]]
            keep(tried[entry["id"]])
    finally:
        order = {case.id: place for place, case in enumerate(everything)}
        entries.sort(key=lambda entry: order.get(entry["id"], len(order)))
    return cases


def _add(result: Result, report: Report, runs: dict[str, frozenset[str]]) -> None:
    report["cases"].append(result.entry)
    runs[result.entry["id"]] = result.ran
    if not result.stand_ins.issubset(stand_ins := report["backend"]["stand_ins"]):
        report["backend"]["stand_ins"] = sorted(result.stand_ins.union(stand_ins))


def _run_generated_jobs(
    team: Team, sweep: Sweep, report: Report, runs: dict[str, frozenset[str]], terminal: Terminal
) -> list[Case]:
    try:
        with terminal.sweeping(team.session.scope.options.budget) as advance:
            team.work(sweep.take, lambda result: advance(sweep.learn(result)))
    finally:
        results = [result for result in sweep.worth_reporting() if result.entry["id"] not in runs]
        for result in results:
            _add(result, report, runs)
        report["sweep"] = sweep.progress()
    return [generated_case(result.entry["id"]) for result in results]


def describe_backend(session: Session, report: Report) -> None:
    description = session.client.describe()
    report["backend"] = {key: value for key, value in description.items() if key not in ("offers", "environment")}
    if installed := description["offers"].get("installed"):
        report["backend"]["libraries"] = description["libraries"] | {
            ENGINES[n].distribution: installed[n] for n in installed
        }
    report["backend"] |= {key: value for key, value in description["offers"].items() if key in ("entrypoint", "own")}


def _choose_cases(session: Session, listed: KnownList, report: Report) -> list[Case]:
    """The report is told what was skipped, and which entries of the list match no case."""
    scope, options = session.scope, session.scope.options
    check_skips(scope)
    check_engines(scope)
    cases = select_cases(scope)
    if options.skip:
        report["skipped"] = {"globs": list(options.skip), "cases": len(cases_before_skipping(scope)) - len(cases)}
    if options.known:
        defined = {case.id for case in all_cases(scope)}
        selected = {case.rule.id for case in cases if case.id not in options.case}
        report["unmatched"] = listed.unmatched(defined, selected, options.selects_all)
    return cases


def _by_whether_they_ran(names: Collection[str], ran: Collection[str]) -> dict[str, list[str]]:
    return {"ran": [name for name in names if name in ran], "not_run": [name for name in names if name not in ran]}
