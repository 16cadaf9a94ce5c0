"""Finding the tool calls in a sample."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from rlref.registry import Registry

THOUGHT_OR_CALL = re.compile(
    r"<think>.*?(?:</think>|\Z)|</think>|<tool_call>((?:(?!<tool_call>).)*?)</tool_call>", re.S
)
JSON_TYPES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object", type(None): "null"}
WORDS = {"true": "true", "false": "false", "none": "null", "null": "null"}


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any]
    malformed: bool = False


Tools = Mapping[str, Any]  # By name. Each has a `schema`.

TOOL_PARSERS: Registry[Callable[[str, Tools], Call]] = Registry("tool call format")


@TOOL_PARSERS.register("hermes")
def parse_json_call(body: str, tools: Tools) -> Call:
    """`{"name": ..., "arguments": {...}}`"""
    call = json.loads(body)
    arguments = call.get("arguments", {})
    return Call(str(call["name"]), {**(json.loads(arguments) if isinstance(arguments, str) else arguments)})


@TOOL_PARSERS.register("qwen3_coder")
def parse_xml_call(body: str, tools: Tools) -> Call:
    """`<function=NAME><parameter=KEY>VALUE</parameter></function>`, as in Qwen3.5. Only the schema knows the types."""
    name, inner = re.findall(r"<function=([^>\s]+)>(.*)</function>", body, re.DOTALL)[0]
    declared = tools[name].schema["function"].get("parameters", {}).get("properties", {}) if name in tools else {}
    texts = re.findall(r"<parameter=([^>\s]+)>\n?(.*?)\n?</parameter>", inner, re.DOTALL)
    return Call(name, {key: _typed(text, _types(declared.get(key, {}))) for key, text in texts})


def _types(schema: Mapping[str, Any]) -> set[str]:
    """Those that it admits."""
    named = schema.get("type", [])
    types = {named} if isinstance(named, str) else set(named)
    types.update(JSON_TYPES.get(type(value), "string") for value in schema.get("enum", ()))
    types.update(*(_types(option) for key in ("anyOf", "oneOf", "allOf") for option in schema.get(key, ())))
    implied = {"null": schema.get("nullable"), "object": "$ref" in schema, "integer": "number" in types}
    return types | {name for name, holds in implied.items() if holds} or {"string"}


def _typed(text: str, types: set[str]) -> Any:
    """Where text is admitted too, another value must be spelled just as a template would spell it."""
    try:
        value = json.loads(WORDS.get(text.strip().lower(), text))
    except ValueError:
        return text
    if isinstance(value, float) and value.is_integer() and "number" not in types:
        value = int(value)
    spelled = text in (str(value), json.dumps(value, ensure_ascii=False))
    return value if JSON_TYPES.get(type(value)) in types and (spelled or "string" not in types) else text


def find_calls(text: str, tool_format: str, tools: Tools) -> Iterator[Call]:
    """Those outside of thoughts. A prompt may have opened the thought that the sample closes."""
    bodies: list[str] = []
    for match in THOUGHT_OR_CALL.finditer(text):
        if match[0] == "</think>":
            bodies.clear()
        elif match[1] is not None:
            bodies.append(match[1])
    for body in bodies:
        try:
            yield TOOL_PARSERS[tool_format](body, tools)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            yield Call("unknown", {}, malformed=True)
