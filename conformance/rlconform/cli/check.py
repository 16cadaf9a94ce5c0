"""Say whether the jobs that a script launches can learn, and whether they would meet a fault."""

import argparse
import json
import shlex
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
    parser.add_argument("--html", metavar="FILE", help="write the report, with an episode, as a page")
    parser.add_argument("--show", action="store_true", help="print an episode as the model sees it")
    parser.add_argument("--answer", metavar="TEXT", help="a right response, with {answer} for the ground truth")
    parser.add_argument("--env", action="append", default=[], metavar="K=V", help="a variable for the script")
    about = "a bash script that launches a job and its arguments, or `--` and the command itself"
    parser.add_argument("launch", nargs=argparse.REMAINDER, metavar="SCRIPT [ARG]... | -- COMMAND...", help=about)


def main(arguments: argparse.Namespace) -> int:
    unfinished = new_report(Options(arguments.backend or "")) | {"launches": [], "not_judged": ["It did not end."]}
    outputs = {"--json": (arguments.json, as_json), "--html": (arguments.html, outcome.as_html)}
    outputs = {flag: output for flag, output in outputs.items() if output[0]}
    for file, render in outputs.values():
        withdraw(file, render(unfinished))
    remember(secrets_in([arguments.env, arguments.launch]))
    options, words = options_from(arguments), arguments.launch
    _check_usage(arguments)
    for flag, (file, _) in outputs.items():
        check_writable(file, flag)
    is_a_command = words[0] == "--"
    name = redacted(shlex.join(words[1:]))[:60] if is_a_command else words[0]
    report = new_report(options) | {"script": name, "launches": [], "not_judged": []}
    mirror = ""
    try:
        with TemporaryDirectory(prefix="rlconform-", ignore_cleanup_errors=True) as folder:
            scratch = Path(folder).resolve()
            script = scratch / "command/command.sh" if is_a_command else Path(words[0])
            if is_a_command:
                script.parent.mkdir()
                script.write_text('"$@"\n')
            variables = dict(each.split("=", 1) for each in arguments.env)
            captured = capture(script, words[1:], variables, scratch, confined=not options.no_sandbox)
            mirror = captured.mirror
            require_a_launch(script, captured, name)
            check(_as_launched(options, captured, arguments.backend), script, captured, scratch, report)
    except Unsupported as error:
        raise NothingJudged(str(error)) from error
    finally:
        parts = json.dumps({key: dict(report)[key] for key in ("launches", "findings", "not_judged")})
        report |= redacted(json.loads(parts.replace(json.dumps(mirror)[1:-1], "")))
        for file, render in outputs.values():
            write_text(file, render(report))
    outcome.show(report, Terminal(), arguments.show)
    add_job_summary(report, outcome.verdict(report))
    return outcome.exit_status(report)


def _check_usage(arguments: argparse.Namespace) -> None:
    if arguments.launch in ([], ["--"]):
        raise UsageError("name a script, or give a command after `--`. See `rlconform check --help`.")
    if arguments.launch[0] != "--":
        read_file(Path(arguments.launch[0]))
    if arguments.answer is not None and "{answer}" not in arguments.answer:
        raise UsageError("--answer: write {answer} where the ground truth goes, as in 'The result is {answer}.'")
    for setting in arguments.env:
        if not setting.partition("=")[0].isidentifier() or "=" not in setting:
            raise UsageError(f"--env {setting}: write a name, = and a value, such as NNODES=2.")


def _as_launched(options: Options, captured: Capture, backend: str | None) -> Options:
    """Where no flag says otherwise: the stack that the script names, from the checkout that it would import."""
    if not backend:
        ours = any(launch.module.startswith("rlref.") for launch in captured.launches)
        options = replace(options, backend="reference" if ours else "verl")
    roots = (Path(str(root).removeprefix(captured.mirror)) for launch in captured.launches for root in launch.roots)
    checkout = next((str(root) for root in roots if (root / options.backend / "__init__.py").is_file()), None)
    return replace(options, source=options.source or checkout)
