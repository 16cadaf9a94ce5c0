"""Say what is wrong with a real run, from its record, its log or its dumps."""

import argparse
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, get_args

from rlconform.auditing import audit
from rlconform.auditing.devices import stages
from rlconform.auditing.files import Source, settings_from
from rlconform.cli.target import add_rule_files, options_from
from rlconform.engine.client import WitnessClient
from rlconform.engine.selection import load_rule_files
from rlconform.errors import UsageError
from rlconform.protocol.offers import Method
from rlconform.protocol.record import Record
from rlconform.protocol.secrets import redacted, remember, secrets_in
from rlconform.reports import audit as outcome
from rlconform.reports.report import as_json, check_writable, new_report, withdraw, write_text
from rlconform.reports.schema import Finding, Report
from rlconform.reports.terminal import Terminal
from rlconform.rules import import_ours
from rlconform.testing import Oracle
from rlconform.testing.options import Options
from rlconform.testing.own import model_location


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a folder from `record`, a log, a file of metrics, or dumps")
    parser.add_argument("--model", metavar="FOLDER_OR_ID", help="the job's first checkpoint, for a forward pass")
    parser.add_argument("--python", metavar="EXE", help="an interpreter with torch, for that (default: this one)")
    parser.add_argument("--device", choices=["cpu", "cuda", "npu"], help="for that (default: cpu)")
    parser.add_argument("--timeout", type=float, default=1800, metavar="SECONDS", help="for one pass (default: 1800)")
    about = "a setting that the files lack, such as temperature=0.7"
    parser.add_argument("--set", dest="given", action="append", default=[], metavar="KEY=VALUE", help=about)
    parser.add_argument("--own", action="append", choices=get_args(Method), help="a method that is the project's own")
    parser.add_argument("--beside", metavar="PATH", help="a record of the same job on another device")
    parser.add_argument("--json", metavar="FILE", help="write the report as JSON")
    parser.add_argument("--html", metavar="FILE", help="write the report as one page, with curves and episodes")
    add_rule_files(parser)


def main(arguments: argparse.Namespace) -> int:
    paths = [arguments.path, *filter(None, [arguments.beside])]
    report = new_report(Options("audit", device=arguments.device or "cpu"))
    report |= {"path": arguments.path, "runs": [], "not_judged": []}
    outputs = {"--json": (arguments.json, as_json), "--html": (arguments.html, outcome.as_html)}
    outputs = {flag: output for flag, output in outputs.items() if output[0]}
    for flag, (file, render) in outputs.items():
        check_writable(file, flag)
        if any(Path(file).resolve() in (Path(path).resolve(), Path(path, "record.json").resolve()) for path in paths):
            raise UsageError(f"{flag} {file}: that is the file to audit. Name another.")
        withdraw(file, render(report | {"not_judged": ["It did not end."]}))
    remember(secrets_in(arguments.given))
    options, terminal = options_from(arguments), Terminal()
    given = settings_from(arguments.given) | ({"own": list(options.own)} if options.own else {})
    import_ours()
    load_rule_files(options.rules)
    with (
        TemporaryDirectory(prefix="rlconform-", ignore_cleanup_errors=True) as folder,
        closing(WitnessClient(options, Path(folder, "oracle"))) as client,
        terminal.working() as say,
    ):

        def records(path: str) -> Iterator[tuple[str, Record]]:
            source = Source(Path(path), given, lambda share: say(f"Read {share:.0%}"))
            return ((f"run {run}" if path == paths[0] else "beside", record) for run, record in source.records())

        client.on_a_pass, oracle = say, Oracle(client)
        firsts = [
            audit(records(path), options.model and model_location(options.model), oracle, report) for path in paths
        ]
        if arguments.beside:
            _compare([each[0] for each in firsts], oracle, report)
    shown: Any = redacted(report | {"complete": True})
    for file, render in outputs.values():
        write_text(file, render(shown))
    outcome.show(shown, terminal)
    return outcome.exit_status(shown)


def _compare(records: list[Record], oracle: Oracle, report: Report) -> None:
    if not all(record["steps"] and record["steps"][0].get("rows") for record in records):
        raise UsageError("--beside compares tokens, which a log lacks. Give two folders from `rlconform record`.")
    report["stages"] = list(stages(records, oracle))
    if stage := next((stage for stage in report["stages"] if stage["outcome"] == "part"), None):
        title = f"The two runs first part at their {stage['name']}"
        finding = Finding(title=title, level="must", certain=True, new=True, cases=[], harm="biases")
        report["findings"].insert(0, finding | {"error": stage["note"]})
    elif all(stage["outcome"] == "not compared" for stage in report["stages"][2:]):  # Past settings and prompts.
        report["not_judged"].append("the two records have too few tokens in common to compare any number.")
