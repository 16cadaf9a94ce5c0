"""`generate_docs.py rules|faults` prints that page of the manual."""

import ast
import importlib
import inspect
import json
import sys
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from rlconform import known
from rlconform.catalog import AREAS, all_rules

STACKS = Path(__file__).parents[1] / "tests" / "stacks"


def rules() -> Iterator[str]:
    yield "# Rules"
    yield (
        "`rlconform rules` prints the same, and `nox -s docs` writes this page. Any maintainer would call the "
        "violation of a **must** a bug. A **should** is a matter on which good stacks differ, and fails a run only "
        "with `--strict`."
    )
    for area, group in groupby(all_rules(), lambda rule: rule.area):
        yield f"## {area}"
        for rule in group:
            yield f"**`{rule.id}`** ({rule.level}). {rule.statement} {rule.why} *Source: {rule.source}.*"


def faults() -> Iterator[str]:
    sys.path.insert(0, str(STACKS))
    releases = importlib.import_module("releases")
    summaries = json.loads((STACKS / "summaries.json").read_bytes())
    names = sorted(summaries, key=lambda name: (name[0] != "v", name))
    yield "# How released stacks fare"
    yield (
        "The full tier on a CPU, as passed / failed / unsupported cases. `nox -s releases` measures it, and "
        "`nox -s docs` writes this page. One fault can fail many cases, and `should` cases count too."
    )
    rows = [["area", *names], ["---"] * (len(names) + 1)]
    rows += [
        [area, *(" / ".join(map(str, summaries[name].get(area, {}).values())) or "no cases" for name in names)]
        for area in AREAS
    ]
    yield "\n".join(f"| {' | '.join(row)} |" for row in rows)
    yield "## The faults"
    yield (
        "Each function below returns true on the releases that are named, and calls the stack without rlconform. The "
        "helpers are in [direct.py](../tests/stacks/direct.py). To run one, in an environment that has the "
        "stack: `python tests/stacks/faults.py NAME`."
    )
    cases = {name: [(releases.fault_of(name, case), case) for case in known.load(name)] for name in names}
    for fault in releases.FAULTS.values():
        if where := [name for name in names if any(found is fault for found, _ in cases[name])]:
            ids = dict.fromkeys(
                case.partition("/")[0] for name in where for found, case in cases[name] if found is fault
            )
            source = inspect.getsource(fault)
            function = ast.parse(source).body[0]
            assert isinstance(function, ast.FunctionDef)
            body = [line[4:] for line in source.splitlines()[function.body[0].end_lineno :]]
            yield f"### {fault.__name__}"
            shown_by = ", ".join(f"`{rule}`" for rule in ids)
            yield f"{' '.join(fault.__doc__.split())} In {', '.join(where)}. Shown by {shown_by}."
            yield "\n".join(["```python", *body, "```"])


if __name__ == "__main__":
    page = {"rules": rules, "faults": faults}[sys.argv[1]]
    sys.stdout.buffer.write(("\n\n".join(page()) + "\n").encode())
