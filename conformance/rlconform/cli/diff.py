"""List what changed between two runs."""

import argparse

from rlconform.reports.diff import KINDS, changes
from rlconform.reports.report import CONFORMS, DEVIATES, load_complete
from rlconform.reports.terminal import Terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", metavar="OLD.json")
    parser.add_argument("new", metavar="NEW.json")


def main(arguments: argparse.Namespace) -> int:
    found = changes(load_complete(arguments.old), load_complete(arguments.new))
    Terminal().changes(found)
    return DEVIATES if any(KINDS[kind] for kind in found) else CONFORMS
