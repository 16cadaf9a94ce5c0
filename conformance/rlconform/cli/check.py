"""Say whether the jobs that a script launches would meet a fault."""

import argparse
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from rlconform.checking import check, require_a_launch
from rlconform.cli.target import add_stack, options_from
from rlconform.errors import NothingJudged, UsageError
from rlconform.protocol import Unsupported
from rlconform.protocol.secrets import redacted, remember, secrets_in
from rlconform.reports import check as outcome
from rlconform.reports.html import add_job_summary
from rlconform.reports.report import as_json, check_writable, new_report, withdraw, write_text
from rlconform.reports.terminal import Terminal
from rlconform.scripts.capture import Capture, capture
from rlconform.testing.options import Options
from rlconform.testing.own import read_file


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_stack(parser, default_backend="the one that the script launches")
    parser.add_argument("--json", metavar="FILE", help="write the report as JSON")
    parser.add_argument("--env", action="append", default=[], metavar="K=V", help="a variable for the script")
    parser.add_argument("script", metavar="SCRIPT", help="a bash script that launches a job")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, metavar="ARG", help="its arguments")


def main(arguments: argparse.Namespace) -> int:
    if arguments.json:
        withdraw(arguments.json, as_json(new_report(Options(arguments.backend or ""))))
    remember(secrets_in([arguments.env, arguments.arguments]))
    options, script = options_from(arguments), Path(arguments.script)
    read_file(script)
    for setting in arguments.env:
        if not setting.partition("=")[0].isidentifier() or "=" not in setting:
            raise UsageError(f"--env {setting}: write a name, = and a value, such as NNODES=2.")
    if arguments.json:
        check_writable(arguments.json, "--json")
    report = new_report(options) | {"script": str(script), "launches": [], "not_judged": []}
    try:
        with TemporaryDirectory(prefix="rlconform-", ignore_cleanup_errors=True) as folder:
            scratch = Path(folder).resolve()
            captured = capture(script, arguments.arguments, dict(each.split("=", 1) for each in arguments.env), scratch)
            require_a_launch(script, captured)
            check(_as_launched(options, captured, arguments.backend), script, captured, scratch, report)
    except Unsupported as error:
        raise NothingJudged(str(error)) from error
    finally:
        report |= redacted({key: dict(report)[key] for key in ("launches", "findings", "not_judged")})
        if arguments.json:
            write_text(arguments.json, as_json(report))
    outcome.show(report, Terminal())
    add_job_summary(report, outcome.verdict(report))
    return outcome.exit_status(report)


def _as_launched(options: Options, captured: Capture, backend: str | None) -> Options:
    """Where no flag says otherwise: the stack that the script names, from the checkout that it would import."""
    if not backend:
        ours = any(launch.module.startswith("rlref.") for launch in captured.launches)
        options = replace(options, backend="reference" if ours else "verl")
    roots = (root for launch in captured.launches for root in launch.roots)
    checkout = next((str(root) for root in roots if (root / options.backend / "__init__.py").is_file()), None)
    return replace(options, source=options.source or checkout)
