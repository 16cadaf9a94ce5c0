"""`python forks.py FOLDER [FLAG ...]` judges each git checkout in FOLDER against its base, and prints a table.

FOLDER/verl is a clone of upstream, whose own base is its latest tag. The reports go to FOLDER/reports.
"""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

from releases import transformers_4

from rlconform.engine.upstream import base_of as find_base

LAST_DAY_OF_TRANSFORMERS_4 = "2026-01-31"  # Between verl 0.7.0 and 0.7.1.


def git(checkout, *words):
    return subprocess.run(["git", "-C", checkout, *words], check=True, capture_output=True, text=True).stdout.strip()


def base_of(fork, upstream):
    """As `--against auto` will find it. It decides which transformers the fork needs."""
    if fork == upstream:
        return git(upstream, "tag", "--sort=-version:refname").split()[0]
    package = min(fork.glob("**/verl/protocol.py"), key=lambda file: len(file.parts)).parent
    return find_base(package, upstream)[0][:9]


def needs_transformers_4(upstream, base):
    return git(upstream, "log", "-1", "--format=%cs", base) <= LAST_DAY_OF_TRANSFORMERS_4


def judge(fork, upstream, base, flags):
    report = fork.parent / "reports" / f"{fork.name}.json"
    report.parent.mkdir(exist_ok=True)
    against = [base] if fork == upstream else ["auto", "--upstream", upstream]
    command = ["run", "--backend", "verl", "--source", fork, "--against", *against, "--json", report, *flags]
    older = needs_transformers_4(upstream, base)
    with report.with_suffix(".txt").open("w") as log:
        environment = os.environ | (transformers_4() if older else {})
        subprocess.run([sys.executable, "-m", "rlconform", *command], env=environment, stdout=log, check=False)
    return json.loads(report.read_bytes())


def main(folder, *flags):
    folder = Path(folder).absolute()
    if not (folder / "verl/.git").exists():
        sys.exit(f"{folder}/verl must be a clone of verl-project/verl, with its tags.")
    print(
        "| Checkout | Base | transformers | Judged | Errors | `must` cases that are worse | Fixed |",
        "|---" * 7 + "|",
        sep="\n",
    )
    troubled = []
    for fork in sorted(path.parent for path in folder.glob("*/.git")):
        base = base_of(fork, folder / "verl")
        report = judge(fork, folder / "verl", base, flags)
        outcomes = Counter(case["outcome"] for case in report["cases"])
        row = [
            f"{fork.name} {git(fork, 'rev-parse', '--short', 'HEAD')}",
            base,
            report["backend"].get("libraries", {}).get("transformers"),
            f"{outcomes['passed'] + outcomes['failed'] + outcomes['known']} of {outcomes.total()}",
            outcomes["error"],
            sum(case["level"] == "must" and case.get("change", "fixed") != "fixed" for case in report["cases"]),
            sum(case.get("change") == "fixed" for case in report["cases"]),
        ]
        print(f"| {' | '.join(map(str, row))} |", flush=True)
        if outcomes["error"] or not report["complete"]:
            troubled.append(fork.name)
    if troubled:
        sys.exit(f"Errors or no verdict: {', '.join(troubled)}. See {folder / 'reports'}.")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(*sys.argv[1:])
