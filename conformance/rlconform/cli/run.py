"""Judge a stack."""

import argparse

from rlconform.cli.target import add_target, options_from
from rlconform.engine import known
from rlconform.engine.base import locate
from rlconform.engine.judging import judge
from rlconform.engine.selection import check_skips, select_cases
from rlconform.engine.session import open_session
from rlconform.engine.sweeping.start import menus_of
from rlconform.errors import UsageError
from rlconform.protocol.engines import ENGINES
from rlconform.reports import report as reports
from rlconform.reports.html import add_job_summary, as_html
from rlconform.reports.junit import as_junit
from rlconform.reports.schema import Report
from rlconform.reports.terminal import Terminal
from rlconform.reports.text import verdict
from rlconform.testing.options import TIERS, Options

WRITERS = {"json": reports.as_json, "junit": as_junit, "html": as_html}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_target(parser)
    parser.add_argument(
        "--tier", choices=TIERS, help="full adds two ranks, longer runs and every crossing, and sweep generated jobs"
    )
    parser.add_argument(
        "--budget", type=float, metavar="MINUTES", help=f"for a sweep's generated jobs (default: {Options.budget:g})"
    )
    parser.add_argument("--fresh", action="store_true", help="judge every case, and carry no earlier result over")
    parser.add_argument("--engine", action="append", choices=ENGINES, help="only the cases on this real engine")
    parser.add_argument("--rule", action="append", metavar="GLOB", help="only these rules, such as 'wiring.*'")
    parser.add_argument("--case", action="append", metavar="ID", help="only this case")
    parser.add_argument("--skip", action="append", metavar="GLOB", help="leave out these rules or cases")
    parser.add_argument(
        "--against",
        metavar="REF",
        help="report only what differs from this base: auto, a git revision of --source, a folder, or verl==0.7.0",
    )
    parser.add_argument(
        "--upstream", metavar="URL_OR_FOLDER", help="where auto looks (default: the stack's public one)"
    )
    parser.add_argument(
        "--known", metavar="FILE_OR_NAME", help="expected deviations: a file, or a list such as verl-0.9.1"
    )
    parser.add_argument("--strict", action="store_true", help="also fail on a failed `should` or an unsupported case")
    parser.add_argument(
        "--jobs", type=int, metavar="N", help="workers at a time (default: by the cores and the memory)"
    )
    parser.add_argument("--coverage", action="store_true", help="record which of the stack's functions the cases ran")
    parser.add_argument("--verbose", action="store_true", help="show every finding in full, and every failing case")
    parser.add_argument("--list", action="store_true", help="print the ids of the selected cases, and run none")
    add_outputs(parser)


def add_outputs(parser: argparse.ArgumentParser) -> None:
    for name, form in (("json", "JSON"), ("junit", "JUnit XML"), ("html", "one HTML page")):
        parser.add_argument(f"--{name}", metavar="FILE", help=f"write the report as {form}")


def withdraw_reports(arguments: argparse.Namespace) -> dict[str, str]:
    """Returns the files, by their form."""
    outputs = {name: path for name in WRITERS if (path := getattr(arguments, name))}
    for name, path in outputs.items():
        reports.withdraw(path, WRITERS[name](reports.new_report(Options(getattr(arguments, "backend", None) or ""))))
    return outputs


def _list(options: Options) -> int:
    """The backend is started, since cases follow from the names that it offers. A sweep's pairs are not known yet."""
    with open_session(options, start_oracles=False) as session:
        check_skips(session.scope)
        for case in select_cases(session.scope):
            print(case.id)
        for root, choices in menus_of(session)[0].items() if options.sweeps else ():
            jobs = filter(None, (root.with_([choice]) for choice in choices))
            print(*(job.case.id for job in (root, *jobs) if not any(map(job.case.matches, options.skip))), sep="\n")
    return 0


def main(arguments: argparse.Namespace) -> int:
    if arguments.list:
        return _list(options_from(arguments))
    outputs = withdraw_reports(arguments)
    options = options_from(arguments)
    for name, path in outputs.items():
        reports.check_writable(path, f"--{name}")
    listed = known.load(options.known, options.device) if options.known else known.KnownList()
    base = locate(options.against, options.source) if options.against and options.against != "auto" else None
    report, terminal = reports.new_report(options), Terminal()
    try:
        judge(options, listed, base, report, terminal)
    except KeyboardInterrupt:
        pass
    except UsageError:
        outputs = {}
        raise
    finally:
        problems = _write(report, outputs)
    terminal.results(report, options)
    add_job_summary(report, verdict(report))
    if problems:
        raise UsageError(" ".join(problems))
    return reports.exit_status(report) if report["complete"] else reports.INTERRUPTED


def _write(report: Report, outputs: dict[str, str]) -> list[str]:
    """One file that cannot be written does not cost the others."""
    problems = []
    for name, path in outputs.items():
        try:
            reports.write_text(path, WRITERS[name](report))
        except UsageError as error:
            problems.append(str(error))
    return problems
