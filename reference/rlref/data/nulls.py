"""Parquet gives each row its neighbours' fields as nulls, which then look like the nulls that a row really has."""

import json
import logging
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow

logger = logging.getLogger(__name__)


def without_filler(value: Any, kind: Any, name: str = "") -> Any:
    """A field that no row fills has no neighbour to blame. A call's arguments are left to `settle_arguments`."""
    if value is None:
        return None
    if pyarrow.types.is_map(kind):
        return {key: without_filler(item, kind.item_type) for key, item in value}
    if pyarrow.types.is_struct(kind):
        fields = [f for f in kind if value[f.name] is not None or pyarrow.types.is_null(f.type) or name == "arguments"]
        return {field.name: without_filler(value[field.name], field.type, field.name) for field in fields}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [without_filler(item, kind.value_type) for item in value]
    return json.loads(value) if getattr(kind, "extension_name", "") == "arrow.json" else value


def _named(value: Any, field: str) -> Iterator[dict[str, Any]]:
    """Each object that has a name and that field, also within JSON text."""
    if isinstance(value, str) and field == "parameters" and value.startswith(("[{", "{")):
        value = json.loads(value)
    if isinstance(value, dict) and isinstance(value.get("name"), str) and isinstance(value.get(field), dict):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _named(item, field)


def settle_arguments(file: Path, rows: list[dict[str, Any]]) -> None:
    """A null stays if the row's schema requires it. Without one, it stays if some call of the tool has them all."""
    calls = [(number, call) for number, row in enumerate(rows) for call in _named(row, "arguments")]
    filled, unclear = defaultdict(set), []
    for _, call in calls:
        filled[call["name"]].add(frozenset(key for key, value in call["arguments"].items() if value is not None))
    own = {name: frozenset().union(*sets) for name, sets in filled.items()}
    anywhere = frozenset().union(*own.values())
    for number, call in calls:
        name = call["name"]
        for key in [key for key, value in call["arguments"].items() if value is None and key in anywhere]:
            tools = _named(rows[number].get("tools"), "parameters")
            schemas = [tool["parameters"] for tool in tools if tool["name"] == name]
            stays = key in schemas[0].get("required", ()) if schemas else key in own[name] and own[name] in filled[name]
            if key in own[name] and not schemas:
                unclear.append(f"{key!r} of {name} in row {number + 1} is read as {'null' if stays else 'absent'}")
            if not stays:
                del call["arguments"][key]
    if unclear:
        fix = "Store the arguments as JSON text, or give the rows their `tools`"
        logger.warning("%s cannot tell null from absent in %d arguments: %s. %s.", file, len(unclear), unclear[0], fix)
