"""Print what each rule demands, why, and its source."""

import argparse

from rlconform.cli.target import add_rule_files
from rlconform.engine.selection import load_rule_files, matching_rules
from rlconform.reports.terminal import Terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("glob", nargs="?", default="*", metavar="GLOB")
    add_rule_files(parser)


def main(arguments: argparse.Namespace) -> int:
    load_rule_files(arguments.rules or ())
    Terminal().rules(matching_rules([arguments.glob]))
    return 0
