"""Tools: declaring them, and running a call."""

import copy
import functools
import json
import logging
import sys
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from uuid import uuid4

from hydra.utils import get_object
from omegaconf import OmegaConf
from PIL import Image
from transformers.utils import get_json_schema

from rlref.background import awaited
from rlref.errors import ConfigError, UsageError, first_line, printable
from rlref.fs import load_extern_module
from rlref.secrets import redacted
from rlref.tokens.calls import Call

logger = logging.getLogger(__name__)

KEYS = "actor_rollout_ref.rollout.multi_turn"
_reported: set[tuple[str, type]] = set()  # Each tool's kinds of exception.


@dataclass(frozen=True)
class FunctionTool:
    function: Callable[..., Any]
    schema: dict[str, Any]
    stateful: bool = False  # Its first two arguments are the row's `tools_kwargs` for it, and a list for its rewards.


Toolbox = Mapping[str, FunctionTool]


@dataclass
class ToolResponse:
    text: str | None = None
    image: list[Any] | None = None


class BaseTool:
    """A tool for `tool_config_path`, with verl's interface. Each call has an instance id of its own."""

    def __init__(self, config: dict[str, Any], tool_schema: Any) -> None:
        self.config, self.tool_schema = config, tool_schema

    async def create(self, instance_id: str | None = None, **kwargs: Any) -> tuple[str, ToolResponse]:
        return instance_id or uuid4().hex, ToolResponse()

    async def execute(self, instance_id: str, parameters: dict[str, Any], **kwargs: Any) -> tuple[Any, float, Any]:
        """A `ToolResponse`, a reward and metrics."""
        raise NotImplementedError

    async def release(self, instance_id: str, **kwargs: Any) -> None:
        pass


def function_tool(name: Any = None, *, schema: dict[str, Any] | None = None) -> Any:
    """Mark a function as a tool. Without `schema`, that is read from its type hints and its Google-style docstring."""

    def mark(function: Any) -> Any:
        described = schema or get_json_schema(function)
        own_name = {"name": name} if isinstance(name, str) else {}
        function.tool = FunctionTool(function, {**described, "function": {**described["function"], **own_name}})
        return function

    return mark(name) if callable(name) else mark


def load_tools(path: str | None, config_path: str | None = None) -> Toolbox:
    """The classes that a YAML file lists, and the functions under `@function_tool` in a Python file."""
    try:
        entries = OmegaConf.load(Path(config_path).expanduser()).tools if config_path else ()
        tools = [_class_tool(entry) for entry in entries]
    except (Exception, SystemExit) as error:  # The user's own classes run here.
        problem = f"{first_line(error.__cause__ or error)}. Under `tools`, each needs a class_name and a tool_schema"
        raise ConfigError(f"{KEYS}.tool_config_path", f"cannot load {config_path}: {problem}.") from error
    if path:
        key = f"{KEYS}.function_tool_path"
        marks = [getattr(value, "tool", None) for value in vars(load_extern_module(path, key)).values()]
        if not (marked := {id(mark): mark for mark in marks if isinstance(mark, FunctionTool)}):
            raise ConfigError(key, f"{path} has no tool. Put @rlref.tokens.function_tool on a function in it.")
        tools += marked.values()
    names = [tool.schema["function"]["name"] for tool in tools]
    if len(set(names)) < len(names):
        raise ConfigError(KEYS, f"two of the tools {', '.join(names)} have one name. Rename one.")
    return dict(zip(names, tools, strict=True))


def _class_tool(entry: Any) -> FunctionTool:
    kind, given = get_object(entry.class_name), entry.get("tool_schema")
    schema: Any = given and OmegaConf.to_container(given, resolve=True)
    if given and any(base.__module__.startswith("verl.") for base in kind.__mro__):
        given = sys.modules["verl.tools.schemas"].OpenAIFunctionToolSchema(**schema)
    tool = kind(
        config=OmegaConf.to_container(entry.get("config") or OmegaConf.create(), resolve=True), tool_schema=given
    )

    async def call(options: Mapping[str, Any], rewards: list[float], /, **arguments: Any) -> list[Any]:
        instance_id, _ = await tool.create(create_kwargs=copy.deepcopy(options.get("create_kwargs", {})))
        try:
            response, reward, _ = await tool.execute(instance_id, arguments)
        finally:
            await tool.release(instance_id)
        if reward is not None:
            rewards.append(reward)
        return [*response.image, response.text] if response.image else response.text

    schema = schema or tool.tool_schema.model_dump(exclude_unset=True, exclude_none=True)
    if not schema.get("function", {}).get("name"):
        raise ValueError(f"the schema of {entry.class_name} has no function.name")
    return FunctionTool(call, schema, stateful=True)


def tools_of(row: Mapping[str, Any], tools: Toolbox, default_loop: str | None, rewards: list[float]) -> Toolbox:
    """Those that a row's `agent_name` and `extra_info.tool_selection` leave it, bound to its `tools_kwargs`."""
    loop = row.get("agent_name") or default_loop
    if loop not in (None, "tool_agent", "single_turn_agent"):
        raise UsageError(f"the reference has no agent loop {loop!r}. Use tool_agent or single_turn_agent.")
    if not tools or loop == "single_turn_agent":
        return {}
    about = row.get("extra_info") or {}
    chosen = {name: tools[name] for name in about.get("tool_selection") or tools if name in tools}
    for name, tool in chosen.items():
        if tool.stateful:
            options = (about.get("tools_kwargs") or {}).get(name) or {}
            chosen[name] = FunctionTool(functools.partial(tool.function, options, rewards), tool.schema)
    return chosen


def run_call(call: Call, tools: Toolbox, failures: list[str] | None = None) -> tuple[str, list[Image.Image]]:
    """The text and the images that answer a call.

    Whatever goes wrong is the answer, so that the model can learn from it. `failures` gets its kind.
    """

    def failed(kind: str, text: str) -> tuple[str, list[Image.Image]]:
        if failures is not None:
            failures.append(kind)
        return f"Error: {redacted(text)}", []

    if call.malformed:
        return failed("invalid", "the call could not be parsed.")
    if call.name not in tools:
        return failed("invalid", f"there is no tool {call.name!r}. The tools are: {', '.join(tools)}.")
    try:
        result = awaited(tools[call.name].function(**copy.deepcopy(call.arguments)))
    except (Exception, SystemExit) as error:
        if (call.name, type(error)) not in _reported:
            _reported.add((call.name, type(error)))
            trace = printable(traceback.format_exc(limit=-2).strip())
            logger.warning("The tool %s raised, which tools/failed counts from here on.\n%s", call.name, trace)
        return failed("failed", f"{type(error).__name__}: {error}")
    items = result if isinstance(result, list) and any(isinstance(item, Image.Image) for item in result) else [result]
    others = [item for item in items if item is not None and not isinstance(item, Image.Image)]
    texts = [item if isinstance(item, str) else json.dumps(item, ensure_ascii=False, default=str) for item in others]
    return "\n".join(texts), [item for item in items if isinstance(item, Image.Image)]
