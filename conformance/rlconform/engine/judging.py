"""A run from its start to its report."""

from pathlib import Path

from rlconform.engine.against import compare_with_base
from rlconform.engine.jobs import start_jobs
from rlconform.engine.known import KnownList
from rlconform.engine.selection import all_cases, cases_before_skipping, check_skips, select_cases
from rlconform.engine.session import open_session
from rlconform.reports.report import Entry, Report
from rlconform.reports.terminal import Terminal
from rlconform.testing.options import Options


def judge(options: Options, listed: KnownList, base: Path | None, report: Report, terminal: Terminal) -> None:
    """`report` is filled as the run goes, so that an interrupted one has what was done."""
    with start_jobs(options) as jobs, open_session(options) as session:
        description, scope = session.client.describe(), session.scope
        report["backend"] = {key: value for key, value in description.items() if key not in ("offers", "environment")}
        check_skips(scope)
        cases = select_cases(scope)
        if options.skip:
            report["skipped"] = {"globs": list(options.skip), "cases": len(cases_before_skipping(scope)) - len(cases)}
        if options.known:
            defined = {case.id for case in all_cases(scope)}
            selected = {case.rule.id for case in cases if case.id not in options.case}
            report["unmatched"] = listed.unmatched(defined, selected, options.device, options.selects_all)
        terminal.header(report, cases, options)
        order = {case.id: place for place, case in enumerate(cases)}
        with terminal.progress(cases) as advance:

            def record(entry: Entry) -> None:
                report["cases"].append(listed.judge(entry, options.device))
                advance(entry)

            try:
                jobs.run(session, cases, record)
            finally:
                report["cases"].sort(key=lambda entry: order[entry["id"]])
    complete = len(report["cases"]) == len(cases)
    if base and complete:
        compare_with_base(report, scope, cases, base, description["environment"], terminal)
    report["complete"] = complete
