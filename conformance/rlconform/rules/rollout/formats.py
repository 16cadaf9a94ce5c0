"""How each model family writes a tool call, and a thought."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Arguments = dict[str, Any]


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _bare(value: Any) -> str:
    """Text has no quotes, so that only the schema tells 5 from "5"."""
    return value if isinstance(value, str) else _json(value)


def _gemma(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_gemma(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_gemma, value))}]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else _json(value)


def _each(arguments: Arguments, form: str) -> str:
    marks = ((key, _bare(value), _json(isinstance(value, str))) for key, value in arguments.items())
    return "".join(form.format(key=key, value=value, is_text=is_text) for key, value, is_text in marks)


@dataclass(frozen=True)
class Format:
    call: Callable[[str, Arguments], str]
    section: str = "{}"  # Around all the calls of a turn.
    thought: str | None = "<think>{}</think>"
    several: bool = True

    def turn(self, *calls: str) -> str:
        return self.section.format("\n".join(calls))


def _function(name: str, arguments: Arguments, parameter: str) -> str:
    return f"<function={name}>\n{_each(arguments, parameter)}</function>"


def _deepseek(name: str, arguments: Arguments) -> str:
    parameter = '<DSMLparameter name="{key}" string="{is_text}">{value}</DSMLparameter>\n'
    return f'<DSMLinvoke name="{name}">\n{_each(arguments, parameter)}</DSMLinvoke>'.replace("DSML", DSML)


DSML = "\uff5cDSML\uff5c"
XML_LINES, XML_INLINE = "<parameter={key}>\n{value}\n</parameter>\n", "<parameter={key}>{value}</parameter>\n"
GLM_PAIR = "<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>\n"
MINIMAX_PAIR = '<parameter name="{key}">{value}</parameter>\n'
HARMONY = "<|start|>assistant<|channel|>commentary to=functions.{} <|constrain|>json<|message|>{}<|call|>"
KIMI = "<|tool_call_begin|>functions.{}:0<|tool_call_argument_begin|>{}<|tool_call_end|>"

FORMATS = {
    "hermes": Format(lambda name, given: f"<tool_call>\n{_json({'name': name, 'arguments': given})}\n</tool_call>"),
    "qwen3_coder": Format(lambda name, given: f"<tool_call>\n{_function(name, given, XML_LINES)}\n</tool_call>"),
    "glm": Format(lambda name, given: f"<tool_call>{name}\n{_each(given, GLM_PAIR)}</tool_call>"),
    "seed": Format(
        lambda name, given: f"<seed:tool_call>\n{_function(name, given, XML_INLINE)}\n</seed:tool_call>",
        thought="<seed:think>{}</seed:think>",
    ),
    "minimax": Format(
        lambda name, given: f'<invoke name="{name}">\n{_each(given, MINIMAX_PAIR)}</invoke>',
        section="<minimax:tool_call>\n{}\n</minimax:tool_call>",
    ),
    "kimi": Format(
        lambda name, given: KIMI.format(name, _json(given)),
        section="<|tool_calls_section_begin|>{}<|tool_calls_section_end|>",
    ),
    "deepseek_v4": Format(_deepseek, section=f"<{DSML}tool_calls>\n{{}}\n</{DSML}tool_calls>"),
    "gemma4": Format(
        lambda name, given: f"<|tool_call>call:{name}{_gemma(given)}<tool_call|>",
        thought="<|channel>thought\n{}<channel|>",
    ),
    # Its calls end the turn, and each has a message to itself.
    "gpt-oss": Format(lambda name, given: HARMONY.format(name, _json(given)), thought=None, several=False),
}
