"""Write a list of known deviations for a run."""

import argparse
import sys
from pathlib import Path

from rlconform.engine.accepting import accepted
from rlconform.reports.report import load_complete, write_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("report", metavar="REPORT.json")
    parser.add_argument("-o", "--output", metavar="FILE", help="a list to write or update (default: standard output)")


def main(arguments: argparse.Namespace) -> int:
    report, output = load_complete(arguments.report), arguments.output
    if output:
        write_text(output, accepted(report, output if Path(output).exists() else None))
    else:
        sys.stdout.buffer.write(accepted(report).encode())
    if errors := sum(case["outcome"] == "error" for case in report["cases"]):
        print(
            f"rlconform: {errors} cases ended in an error, which cannot be accepted: they have to pass.",
            file=sys.stderr,
        )
    return 0
