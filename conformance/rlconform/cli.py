"""The `rlconform` command."""

import argparse
import os
import shutil
import signal
import sys
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, NoReturn

from rlconform import __version__
from rlconform.catalog import check_selection, matching_rules, nearest, select_cases
from rlconform.errors import NothingJudged, UsageError
from rlconform.options import Options
from rlconform.reports import report as reports
from rlconform.reports.terminal import Terminal
from rlconform.reports.text import printable
from rlconform.own import is_hub_id, template_files
from rlconform.runner import open_session

BACKENDS = ("reference", "verl")
WRITERS = {"json": reports.as_json}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`.")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="rlconform", description="Find where an RL post-training stack deviates.")
    parser.add_argument("--version", action="version", version=f"rlconform {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    run = commands.add_parser("run", help="judge a stack", allow_abbrev=False)
    run.set_defaults(command=_run)
    _add_target(run)
    run.add_argument("--tier", choices=["quick", "full"], help="full adds several ranks and whole training runs")
    run.add_argument("--rule", action="append", metavar="GLOB", help="only these rules, such as 'wiring.*'")
    run.add_argument("--case", action="append", metavar="ID", help="only this case")
    run.add_argument("--strict", action="store_true", help="also fail on a failed `should` or an unsupported case")
    for name in WRITERS:
        run.add_argument(f"--{name}", metavar="FILE", help=f"write the report as {name.upper()}")

    rules = commands.add_parser("rules", help="what each rule demands, why, and its source")
    rules.set_defaults(command=_rules)
    rules.add_argument("glob", nargs="?", default="*", metavar="GLOB")
    return parser


def _add_target(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--backend", metavar="NAME", help=f"{', '.join(BACKENDS)} or ADAPTER.py (default: reference)")
    parser.add_argument("--python", metavar="EXE", help="the interpreter that has the stack (default: this one)")
    parser.add_argument("--source", metavar="DIR", help="a checkout to put first on the backend's path")
    parser.add_argument("--device", choices=["cpu", "cuda", "npu", "sim"], help="sim is simulated (default: cpu)")
    parser.add_argument("--model", metavar="DIR_OR_HUB_ID", help="check your own checkpoint's tokenizer and template")
    parser.add_argument("--templates", metavar="DIR", help="check a folder of chat templates, each a .jinja file")
    parser.add_argument("--recipe", action="append", metavar="SCRIPT", help="check your own launch script")
    parser.add_argument("--timeout", type=float, metavar="SECONDS", help="for one request (default: 120)")


def _options(arguments: argparse.Namespace) -> Options:
    given = {field.name: getattr(arguments, field.name, None) for field in fields(Options)}
    values: dict[str, Any] = {key: tuple(v) if isinstance(v, list) else v for key, v in given.items() if v is not None}
    options = Options(**values)
    if options.backend not in BACKENDS and not (options.backend.endswith(".py") and Path(options.backend).is_file()):
        hint = nearest(options.backend, BACKENDS) or f" Choose {', '.join(BACKENDS)}, or an adapter's .py file."
        raise UsageError(f"--backend {options.backend}: no such backend or file.{hint}")
    if not shutil.which(options.python):
        raise UsageError(f"--python {options.python}: not a program. Name an interpreter, such as .venv/bin/python.")
    if options.source is not None and not Path(options.source).is_dir():
        raise UsageError(f"--source {options.source}: not a folder. Name the root of the stack's checkout.")
    if options.templates is not None and not template_files(options.templates):
        raise UsageError(f"--templates {options.templates}: not a folder that holds .jinja files.")
    if options.model is not None and not Path(options.model, "config.json").is_file() and not is_hub_id(options.model):
        raise UsageError(f"--model {options.model}: not a folder with a config.json, nor a Hub id such as org/name.")
    for script in options.recipe:
        if not Path(script).is_file():
            raise UsageError(f"--recipe {script}: no such file.")
    if not options.timeout > 0:
        raise UsageError(f"--timeout {options.timeout:g}: give a number of seconds above 0.")
    check_selection(options)
    return options


def _run(arguments: argparse.Namespace) -> int:
    options, terminal = _options(arguments), Terminal()
    outputs = {name: path for name in WRITERS if (path := getattr(arguments, name))}
    for name, path in outputs.items():
        reports.check_writable(path, f"--{name}")
    report = reports.new_report(options)
    try:
        with open_session(options) as session:
            report["backend"] = {key: value for key, value in session.backend.describe().items() if key != "offers"}
            cases = select_cases(session.scope)
            terminal.header(report, cases)
            with terminal.progress(cases) as advance:

                def record(entry: dict[str, Any]) -> None:
                    report["cases"].append(entry)
                    advance()

                session.run(cases, record)
            report["complete"] = len(report["cases"]) == len(cases)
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


def _rules(arguments: argparse.Namespace) -> int:
    Terminal().rules(matching_rules([arguments.glob]))
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    for number in (signal.SIGTERM, signal.SIGHUP):  # A cancelled CI job ends as Ctrl-C does.
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    if reconfigure := getattr(sys.stdout, "reconfigure", None):
        reconfigure(errors="backslashreplace")
    try:
        arguments = _parser().parse_args(argv)
        return arguments.command(arguments)
    except (UsageError, NothingJudged) as error:
        print(f"rlconform: {printable(' '.join(str(error).splitlines()))}", file=sys.stderr)
        return reports.WRONG_USAGE if isinstance(error, UsageError) else reports.NOTHING_JUDGED
    except KeyboardInterrupt:
        return reports.INTERRUPTED
    except BrokenPipeError:  # As under `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
