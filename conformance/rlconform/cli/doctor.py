"""Say whether a target can be judged, and what is in the way."""

import argparse

from rlconform.cli.target import add_target, options_from
from rlconform.engine.doctor import examine
from rlconform.reports.report import CONFORMS
from rlconform.reports.terminal import Terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_target(parser)


def main(arguments: argparse.Namespace) -> int:
    terminal = Terminal()
    examine(options_from(arguments), terminal)
    terminal.line()
    terminal.line(("It can be judged.", "bold green"), " `rlconform run` takes the same flags.")
    return CONFORMS
