"""The `rlconform` command line. Each command is a module with an `add_arguments` and a `main`."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from rlconform import __version__
from rlconform.cli import accept, audit, check, diff, doctor, record, replay, rules, run
from rlconform.engine.cache import prune
from rlconform.errors import NothingJudged, UsageError
from rlconform.protocol.secrets import redacted
from rlconform.reports.report import INTERRUPTED, NOTHING_JUDGED, WRONG_USAGE
from rlconform.reports.text import printable

COMMANDS = {
    "run": run,
    "check": check,
    "record": record,
    "audit": audit,
    "doctor": doctor,
    "rules": rules,
    "diff": diff,
    "accept": accept,
    "replay": replay,
}
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)  # A cancelled CI job ends as Ctrl-C does.


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`.")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="rlconform", description="Find where an RL post-training stack deviates.")
    parser.add_argument("--version", action="version", version=f"rlconform {__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in COMMANDS.items():
        command = subparsers.add_parser(name, help=module.__doc__, allow_abbrev=name != "run")
        command.set_defaults(command=module.main)
        module.add_arguments(command)
    return parser


def _parsed(words: Sequence[str]) -> argparse.Namespace:
    try:
        return _parser().parse_args(words)
    except UsageError:  # Such as `--against $(git merge-base ...)` where git has failed.
        if words[:1] == ["run"]:
            run.add_outputs(outputs := _Parser(add_help=False, allow_abbrev=False))
            run.withdraw_reports(outputs.parse_known_args(words)[0])
        raise


def _interrupt_once(*_: object) -> None:
    """A second signal must not break off the ending of the workers and the writing of the reports."""
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
    raise KeyboardInterrupt


def main(argv: Sequence[str] | None = None) -> int:
    for number in STOP_SIGNALS:
        if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
            signal.signal(number, _interrupt_once)
    if reconfigure := getattr(sys.stdout, "reconfigure", None):
        reconfigure(errors="backslashreplace")
    try:
        arguments = _parsed(sys.argv[1:] if argv is None else argv)
        prune()
        return arguments.command(arguments)
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:  # As under `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (UsageError, NothingJudged, OSError) as error:
        message = f"this machine failed: {error}" if isinstance(error, OSError) else str(error)
        print(f"rlconform: {printable(redacted(' '.join(message.splitlines())))}", file=sys.stderr)
        return WRONG_USAGE if isinstance(error, UsageError) else NOTHING_JUDGED
