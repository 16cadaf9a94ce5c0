"""The `rlconform` command line."""

import argparse
import os
import shutil
import signal
import sys
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, NoReturn

from rlconform import __version__, commands
from rlconform.catalog import check_selection, nearest
from rlconform.errors import NothingJudged, UsageError
from rlconform.options import Options
from rlconform.own import is_hub_id, read_file, template_files
from rlconform.reports.report import INTERRUPTED, NOTHING_JUDGED, WRONG_USAGE
from rlconform.reports.text import printable

BACKENDS = ("reference", "verl", "trl")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`.")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="rlconform", description="Find where an RL post-training stack deviates.")
    parser.add_argument("--version", action="version", version=f"rlconform {__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    run = subparsers.add_parser("run", help="judge a stack", allow_abbrev=False)
    run.set_defaults(
        command=lambda given: commands.run(_options(given), {name: getattr(given, name) for name in commands.WRITERS})
    )
    _add_target(run)
    run.add_argument("--tier", choices=["quick", "full"], help="full adds several ranks and whole training runs")
    run.add_argument("--rule", action="append", metavar="GLOB", help="only these rules, such as 'wiring.*'")
    run.add_argument("--case", action="append", metavar="ID", help="only this case")
    run.add_argument("--skip", action="append", metavar="GLOB", help="leave out these rules or cases")
    run.add_argument(
        "--against",
        metavar="REF",
        help="report only what differs from this base: a git revision of --source, a folder, or verl==0.7.0",
    )
    run.add_argument(
        "--known", metavar="FILE_OR_NAME", help="expected deviations: a file, or a list such as verl-0.9.1"
    )
    run.add_argument("--strict", action="store_true", help="also fail on a failed `should` or an unsupported case")
    for name, form in (("json", "JSON"), ("junit", "JUnit XML"), ("html", "one HTML page")):
        run.add_argument(f"--{name}", metavar="FILE", help=f"write the report as {form}")

    rules = subparsers.add_parser("rules", help="what each rule demands, why, and its source")
    rules.set_defaults(command=lambda given: commands.rules(given.glob))
    rules.add_argument("glob", nargs="?", default="*", metavar="GLOB")

    diff = subparsers.add_parser("diff", help="what changed between two runs")
    diff.set_defaults(command=lambda given: commands.diff(given.old, given.new))
    diff.add_argument("old", metavar="OLD.json")
    diff.add_argument("new", metavar="NEW.json")

    accept = subparsers.add_parser("accept", help="a known-deviations file for a run")
    accept.set_defaults(command=lambda given: commands.accept(given.report, given.output))
    accept.add_argument("report", metavar="REPORT.json")
    accept.add_argument("-o", "--output", metavar="FILE", help="default: standard output")

    replay = subparsers.add_parser("replay", help="a case's requests, under pdb in the backend's interpreter")
    replay.set_defaults(command=lambda given: commands.replay(_options(given)))
    replay.add_argument("case", nargs=1, metavar="ID")
    _add_target(replay)
    return parser


def _add_target(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--backend", metavar="NAME", help=f"{', '.join(BACKENDS)} or ADAPTER.py (default: reference)")
    parser.add_argument("--python", metavar="EXE", help="the interpreter that has the stack (default: this one)")
    parser.add_argument("--oracle-python", metavar="EXE", help="the interpreter for the oracles (default: --python)")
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
    for flag, python in (("--python", options.python), ("--oracle-python", options.oracle_python)):
        if python is not None and not shutil.which(python):
            raise UsageError(f"{flag} {python}: not a program. Name an interpreter, such as .venv/bin/python.")
    if options.against == "":  # As from a failed $(git merge-base ...).
        raise UsageError("--against is empty. Name a git revision of --source, a folder, or verl==0.7.0.")
    if options.source is not None and not Path(options.source).is_dir():
        raise UsageError(f"--source {options.source}: not a folder. Name the root of the stack's checkout.")
    templates = template_files(options.templates) if options.templates is not None else None
    if templates == {}:
        raise UsageError(f"--templates {options.templates}: not a folder that holds .jinja files.")
    if options.model is not None and not Path(options.model, "config.json").is_file() and not is_hub_id(options.model):
        raise UsageError(f"--model {options.model}: not a folder with a config.json, nor a Hub id such as org/name.")
    for file in (*map(Path, options.recipe), *(templates or {}).values()):
        read_file(file)
    if not options.timeout > 0:
        raise UsageError(f"--timeout {options.timeout:g}: give a number of seconds above 0.")
    check_selection(options)
    return options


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
        return WRONG_USAGE if isinstance(error, UsageError) else NOTHING_JUDGED
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:  # As under `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
