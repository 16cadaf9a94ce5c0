"""`generate_docs.py rules|protocol|faults` prints that page of the manual."""

import ast
import dataclasses
import importlib
import inspect
import json
import pkgutil
import sys
from collections.abc import Collection, Iterator
from itertools import groupby
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, is_typeddict

from rlconform import protocol
from rlconform.engine import known
from rlconform.protocol.offers import Offers
from rlconform.protocol.shapes import hints
from rlconform.rules import AREAS, all_rules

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


def operations() -> Iterator[str]:
    for module in pkgutil.iter_modules(protocol.__path__, f"{protocol.__name__}."):
        importlib.import_module(module.name)
    yield "# The operations"
    yield (
        "`nox -s docs` writes this page from the types in `rlconform.protocol`. A request's fields are the arguments "
        "of the [adapter's](adapters.md) method. A `?` marks one that is not always sent, or that an answer may leave "
        "out. `float[rows, tokens]` is a list of lists, and axes of one name have one length in a request and "
        "its answer."
    )
    records: dict[str, Any] = {}

    def shown(kind: Any) -> str:
        origin, arguments = get_origin(kind), get_args(kind)
        if origin is Annotated:
            inner = arguments[0]
            for _ in arguments[1].axes:
                inner = get_args(inner)[0]
            axes = list(arguments[1].axes)
            if get_origin(inner) is list:  # An axis of any length.
                inner, axes = get_args(inner)[0], [*axes, "..."]
            return f"{shown(inner)}[{', '.join(axes)}]"
        if origin in (Union, UnionType, Literal):
            return " or ".join(map(repr if origin is Literal else shown, arguments))
        if is_typeddict(kind):
            records.setdefault(kind.__name__, kind)
        elif origin:
            return f"{origin.__name__}[{', '.join(map(shown, arguments))}]"
        return {type(None): "null", ...: "..."}.get(kind) or getattr(kind, "__name__", "Any")

    def fields(kind: Any, optional: Collection[str]) -> str:
        marks = dict.fromkeys(optional, "?")
        return ", ".join(f"`{name}{marks.get(name, '')}: {shown(inner)}`" for name, inner in hints(kind).items())

    for request in sorted(protocol.Request.__subclasses__(), key=lambda request: request.__module__):
        optional = [field.name for field in dataclasses.fields(request) if field.default is not dataclasses.MISSING]
        yield f"## `{request.operation()}`"
        yield " ".join((request.__doc__ or "").split())
        yield f"- `{request.__module__}.{request.__name__}`: {fields(request, optional)}\n" + (
            f"- Answer: `{shown(request.answer_type())}`"
        )
    shown(Offers)
    rows: dict[str, str] = {}
    while missing := [name for name in records if name not in rows]:
        rows |= {name: fields(records[name], records[name].__optional_keys__) for name in missing}
    yield "## Records"
    yield "\n".join(["| Record | Fields |", "|---|---|", *(f"| `{name}` | {rows[name]} |" for name in sorted(rows))])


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
    cases = {name: [(releases.fault_of(name, case), case) for case in known.load(name).deviations] for name in names}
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
    page = {"rules": rules, "protocol": operations, "faults": faults}[sys.argv[1]]
    sys.stdout.buffer.write(("\n\n".join(page()) + "\n").encode())
