"""`generate_docs.py rules|protocol|faults|reproductions` prints that page of the manual."""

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
from rlconform.findings.faults import described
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
    listed = {name: releases.listed_faults(name) for name in names}
    for stack, heading in (("verl", "verl"), ("trl", "TRL")):
        yield f"## The faults of {heading}"
        rows = [["Fault", "In", "Shown by"], ["---"] * 3]
        for fault in described(stack).values():
            where = [name for name in names if fault.name in listed[name]]
            rules = dict.fromkeys(case.partition("/")[0] for name in where for case in listed[name][fault.name])
            shown_by = [f"`{rule}`" for rule in rules]
            shown_by[3:] = [f"and {len(rules) - 3} more"] if len(rules) > 4 else shown_by[3:]
            versions = ", ".join(name.partition("-")[2] for name in where)
            rows.append([f"[{fault.title}](reproductions.md#{fault.name})", versions, ", ".join(shown_by)])
        yield "\n".join(f"| {' | '.join(row)} |" for row in rows)


def reproductions() -> Iterator[str]:
    sys.path.insert(0, str(STACKS))
    functions = importlib.import_module("faults").FAULTS
    yield "# Reproductions"
    yield (
        "Each function calls a stack without rlconform, and returns true on the releases that [faults.md](faults.md) "
        "names. The helpers are in [direct.py](../tests/stacks/direct.py) and "
        "[direct_jobs.py](../tests/stacks/direct_jobs.py). To run one, in an environment that has the stack: "
        "`python tests/stacks/faults.py NAME`. `nox -s docs` writes this page."
    )
    for fault in (fault for stack in ("verl", "trl") for fault in described(stack).values()):
        source = inspect.getsource(functions[fault.name])
        function = ast.parse(source).body[0]
        assert isinstance(function, ast.FunctionDef)
        body = [line[4:] for line in source.splitlines()[function.body[0].end_lineno :]]
        yield f"## {fault.name}"
        yield f"{' '.join(functions[fault.name].__doc__.split())} {fault.effect} {fault.workaround}".strip()
        yield "\n".join(["```python", *body, "```"])


if __name__ == "__main__":
    page = {"rules": rules, "protocol": operations, "faults": faults, "reproductions": reproductions}[sys.argv[1]]
    sys.stdout.buffer.write(("\n\n".join(page()) + "\n").encode())
