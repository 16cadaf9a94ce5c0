"""Writes the generated pages of the manual, and the descriptions of the faults that ship with the suite."""

import dataclasses
import importlib
import pkgutil
from collections.abc import Collection, Iterator
from itertools import groupby
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, is_typeddict

from docs_of_stacks import descriptions, differences, faults

from rlconform import protocol
from rlconform.protocol.offers import Offers
from rlconform.protocol.record import Record
from rlconform.protocol.shapes import hints
from rlconform.rules import all_rules
from rlconform.testing.laws import LAWS


def rules() -> Iterator[str]:
    yield "# Rules"
    yield (
        "`rlconform rules` prints the same, and `nox -s docs` writes this page. Any maintainer would call the "
        "violation of a **must** a bug. A **should** is a matter on which good stacks differ, and fails a run only "
        "with `--strict`."
    )
    for area, group in groupby(all_rules(), lambda rule: rule.area):
        yield f"## {area}"
        if area == "law":
            yield "Every job of the other areas is held to each of these whose parts its [record](formats.md) has."
            yield "Those that need `settings.real_run` have no cases, and only [`audit`](audit.md) applies them."
        of_real_runs = [law.rule for law in LAWS.values() if area == "law" and "settings.real_run" in law.needs]
        for rule in (*group, *of_real_runs):
            needs = f" Needs `{'`, `'.join(LAWS[rule.id].needs)}`." if rule.id in LAWS else ""
            yield f"**`{rule.id}`** ({rule.level}). {rule.statement} {rule.why} *Source: {rule.source}.*{needs}"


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
        if origin is Annotated and isinstance(arguments[1], str):  # Its meaning, which differences.md has.
            return shown(arguments[0])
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

    ours = (request for request in protocol.Request.__subclasses__() if request.__module__.startswith("rlconform."))
    for request in sorted(ours, key=lambda request: request.__module__):
        optional = [field.name for field in dataclasses.fields(request) if field.default is not dataclasses.MISSING]
        yield f"## `{request.operation()}`"
        yield " ".join((request.__doc__ or "").split())
        yield f"- `{request.__module__}.{request.__name__}`: {fields(request, optional)}\n" + (
            f"- Answer: `{shown(request.answer_type())}`"
        )
    shown(Offers)
    shown(Record)
    rows: dict[str, str] = {}
    while missing := [name for name in records if name not in rows]:
        rows |= {name: fields(records[name], records[name].__optional_keys__) for name in missing}
    yield "## Types"
    yield "\n".join(["| Type | Fields |", "|---|---|", *(f"| `{name}` | {rows[name]} |" for name in sorted(rows))])


def generated() -> Iterator[tuple[Path, str]]:
    """The descriptions come first, since the pages are made from those."""
    yield from descriptions()
    pages = {"rules": rules, "protocol": operations, "faults": faults, "differences": differences}
    for name, page in pages.items():
        yield Path(__file__).parents[1] / "docs" / f"{name}.md", "\n\n".join(page()) + "\n"


if __name__ == "__main__":
    for file, text in generated():
        file.write_text(text, encoding="utf-8")
