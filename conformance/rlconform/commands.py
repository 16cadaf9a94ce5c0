"""What each command does. Each returns its exit status."""

import json
import signal
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rlconform import known
from rlconform.against import compare_with_base
from rlconform.base import locate
from rlconform.catalog import all_cases, cases_before_skipping, check_skips, matching_rules, select_cases
from rlconform.client import worker_command, worker_environment
from rlconform.errors import NothingJudged, UsageError
from rlconform.evidence import current_evidence
from rlconform.lanes import second_lane
from rlconform.options import Options
from rlconform.reports import report as reports
from rlconform.reports.diff import KINDS, changes
from rlconform.reports.html import as_html
from rlconform.reports.junit import as_junit
from rlconform.reports.terminal import Terminal
from rlconform.resources import PACKAGE
from rlconform.runner import open_session

WRITERS = {"json": reports.as_json, "junit": as_junit, "html": as_html}


def run(options: Options, paths: Mapping[str, str | None]) -> int:
    outputs = {name: path for name, path in paths.items() if path}
    for name, path in outputs.items():
        reports.check_writable(path, f"--{name}")
    deviations = known.load(options.known) if options.known else {}
    base = locate(options.against, options.source) if options.against else None
    report, terminal = reports.new_report(options), Terminal()
    try:
        _judge(options, deviations, base, report, terminal)
    except KeyboardInterrupt:
        pass
    except UsageError:
        outputs = {}
        raise
    finally:
        # Also when nothing was judged: CI must not pick up the report of an earlier run.
        for name, path in outputs.items():
            reports.write_text(path, WRITERS[name](report))
    terminal.results(report, options)
    return reports.exit_status(report) if report["complete"] else reports.INTERRUPTED


def _judge(
    options: Options, deviations: dict[str, known.Entry], base: Path | None, report: reports.Report, terminal: Terminal
) -> None:
    with second_lane(options) as lane, open_session(options) as session:
        description, scope = session.backend.describe(), session.scope
        report["backend"] = {key: value for key, value in description.items() if key not in ("offers", "environment")}
        check_skips(scope)
        cases = select_cases(scope)
        if options.skip:
            report["skipped"] = {"globs": list(options.skip), "cases": len(cases_before_skipping(scope)) - len(cases)}
        if deviations:
            defined = {case.id for case in all_cases(scope)}
            selected = {case.rule.id for case in cases if case.id not in options.case}
            report["unmatched"] = known.orphans(deviations, defined, selected, options.selects_all)
        terminal.header(report, cases, options)
        order = {case.id: place for place, case in enumerate(cases)}
        with terminal.progress(cases) as advance:

            def record(entry: dict[str, Any]) -> None:
                report["cases"].append(known.judge(entry, deviations))
                advance(entry)

            try:
                lane.run_beside(session, cases, record)
            finally:
                report["cases"].sort(key=lambda entry: order[entry["id"]])
    complete = len(report["cases"]) == len(cases)
    if base and complete:
        compare_with_base(report, scope, cases, base, description["environment"], terminal)
    report["complete"] = complete


def rules(glob: str) -> int:
    Terminal().rules(matching_rules([glob]))
    return 0


def diff(old: str, new: str) -> int:
    found = changes(reports.load(old), reports.load(new))
    Terminal().changes(found)
    return reports.DEVIATES if any(KINDS[kind] for kind in found) else reports.CONFORMS


def accept(path: str, output: str | None) -> int:
    report = reports.load(path)
    if not report.get("complete", True):
        raise UsageError(f"{path} is from a run that did not reach its end. Run it again.")
    if output and Path(output).exists():  # The reasons that people wrote there are kept.
        earlier = known.load(output)
        report["cases"] = [
            case | {"known": earlier[case["id"]].reason} if case["id"] in earlier else case for case in report["cases"]
        ]
        ran = {case["id"] for case in report["cases"] if case["outcome"] != "error"} | set(report.get("unmatched", []))
        kept = {case_id: entry for case_id, entry in earlier.items() if case_id not in ran}
        report["cases"] += [
            {"id": i, "outcome": "known", "known": e.reason, "observed": e.observed} for i, e in kept.items()
        ]
    if output:
        reports.write_text(output, known.accept(report))
    else:
        sys.stdout.buffer.write(known.accept(report).encode())
    if errors := sum(case["outcome"] == "error" for case in report["cases"]):
        print(f"rlconform: {errors} cases ended in an error, which cannot be accepted.", file=sys.stderr)
    return 0


def replay(options: Options) -> int:
    with open_session(options) as session:
        entries: list[dict[str, Any]] = []
        session.run(select_cases(session.scope), entries.append)
        print(f"{entries[0]['id']}: {entries[0]['outcome']}", flush=True)
        if not (requests := current_evidence().requests):
            raise NothingJudged("the case sent the backend no request")
        file, folder = session.workspace.root / "replay.json", session.backend.folder
        file.write_text(json.dumps([{"op": "start", "args": session.backend.greeting()}, *requests]))
        session.backend.close()
        signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C belongs to the debugger.
        command = [worker_command(options)[0], str(PACKAGE / "backends" / "replay.py"), str(file)]
        return subprocess.run(command, cwd=folder, env=worker_environment(folder), check=False).returncode
