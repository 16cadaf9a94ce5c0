"""Tools: declaring them, finding their calls in a sample, and running them."""

import asyncio
import inspect
import json
import logging
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from PIL import Image
from transformers.utils import get_json_schema

from rlref.errors import ConfigError
from rlref.fs import load_extern_module
from rlref.registry import Registry

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class FunctionTool:
    function: Callable[..., Any]
    schema: dict[str, Any]


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any]
    malformed: bool = False


Toolbox = Mapping[str, FunctionTool]

TOOL_PARSERS: Registry[Callable[[str, Toolbox], Call]] = Registry("tool call format")


def function_tool(name: Any = None, *, schema: dict[str, Any] | None = None) -> Any:
    """Mark a function as a tool. Without `schema`, that is read from its type hints and its Google-style docstring."""

    def mark(function: Any) -> Any:
        described = schema or get_json_schema(function)
        own_name = {"name": name} if isinstance(name, str) else {}
        function.tool = FunctionTool(function, {**described, "function": {**described["function"], **own_name}})
        return function

    return mark(name) if callable(name) else mark


def load_tools(path: str | None) -> Toolbox:
    """The functions under `@function_tool` in a Python file."""
    if path is None:
        return {}
    key = "actor_rollout_ref.rollout.multi_turn.function_tool_path"
    marks = (getattr(value, "tool", None) for value in vars(load_extern_module(path, key)).values())
    tools = {tool.schema["function"]["name"]: tool for tool in marks if isinstance(tool, FunctionTool)}
    if not tools:
        raise ConfigError(key, f"{path} has no tool. Put @rlref.tokens.function_tool on a function in it.")
    return tools


@TOOL_PARSERS.register("hermes")
def parse_json_call(body: str, tools: Toolbox) -> Call:
    """`{"name": ..., "arguments": {...}}`"""
    call = json.loads(body)
    arguments = call.get("arguments", {})
    return Call(str(call["name"]), {**(json.loads(arguments) if isinstance(arguments, str) else arguments)})


@TOOL_PARSERS.register("qwen3_coder")
def parse_xml_call(body: str, tools: Toolbox) -> Call:
    """`<function=NAME><parameter=KEY>VALUE</parameter></function>`, as in Qwen3.5. Only the schema knows the types."""
    name, inner = re.findall(r"<function=([^>\s]+)>(.*)</function>", body, re.DOTALL)[0]
    declared = tools[name].schema["function"].get("parameters", {}).get("properties", {}) if name in tools else {}
    arguments = dict(re.findall(r"<parameter=([^>\s]+)>\n?(.*?)\n?</parameter>", inner, re.DOTALL))
    for key, text in arguments.items():
        if declared.get(key, {}).get("type", "string") != "string":
            with suppress(ValueError):
                arguments[key] = json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    return Call(name, arguments)


def find_calls(text: str, tool_format: str, tools: Toolbox) -> Iterator[Call]:
    for body in re.findall(r"<tool_call>(.*?)</tool_call>", text, re.DOTALL):
        try:
            yield TOOL_PARSERS[tool_format](body, tools)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            yield Call("unknown", {}, malformed=True)


def run_call(call: Call, tools: Toolbox) -> tuple[str, list[Image.Image]]:
    """The text and the images that answer a call.

    Whatever goes wrong is the answer, so that the model can learn from it.
    """
    if call.malformed:
        return "Error: the call could not be parsed.", []
    if call.name not in tools:
        return f"Error: there is no tool {call.name!r}. The tools are: {', '.join(tools)}.", []
    try:
        result = tools[call.name].function(**call.arguments)
        result = asyncio.run(result) if inspect.iscoroutine(result) else result
    except Exception as error:
        logger.debug("Tool %s raised.", call.name, exc_info=True)
        return f"Error: {type(error).__name__}: {error}", []
    items = result if isinstance(result, list) and any(isinstance(item, Image.Image) for item in result) else [result]
    others = [item for item in items if item is not None and not isinstance(item, Image.Image)]
    texts = [item if isinstance(item, str) else json.dumps(item, ensure_ascii=False, default=str) for item in others]
    return "\n".join(texts), [item for item in items if isinstance(item, Image.Image)]
