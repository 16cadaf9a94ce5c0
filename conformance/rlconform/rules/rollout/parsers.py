"""From a sample's text to the calls that are run."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rlconform.protocol.tokens import Call, ParseCalls
from rlconform.rules.rollout.formats import FORMATS
from rlconform.rules.shared.offered import registered, those_registered
from rlconform.rules.shared.settings import TOOL_FORMAT
from rlconform.rules.tokens.conversations import tool_schema
from rlconform.testing import Backend, Scope, Workspace, cases, expect, require, rule

TEMPLATES = "The form in which the family's chat template writes a call"
KNOWN = those_registered("tool_formats", FORMATS)
# A type in the schema, and values of it.
VALUES: dict[str, tuple[Any, list[Any]]] = {
    "text": ("string", ["Oslo", "", 'Tromsø 東京 "a" \\ {b}, <c>']),
    "lines": ("string", ["a = 1\nb = 2"]),
    "indented-text": ("string", ["    return 1", "end\n"]),
    "text-like-a-number": ("string", ["007", "1.10", "5"]),
    "text-like-json": ("string", ["true", '{"a": 1}']),
    "the-word-null": ("string", ["null"]),
    "integer": ("integer", [0, -3, 2**63 + 1]),
    "number": ("number", [0.5, -1e-07]),
    "boolean": ("boolean", [True, False]),
    "array": ("array", [[1, 2], ["a", "b, c"], []]),
    "array-of-booleans": ("array", [[True, None]]),
    "object": ("object", [{"a": {"b": [1, True]}, "c": "d"}]),
    "nullable-integer": (["integer", "null"], [3, None]),
    "nullable-boolean": (["boolean", "null"], [False]),
    "nullable-text": (["string", "null"], ["1.10"]),
}
FIRST, SECOND = Call(name="look", arguments={"value": "first"}), Call(name="look_up", arguments={"value": "second"})


def written(format: str, call: Call) -> str:
    return FORMATS[format].call(call["name"], call["arguments"])


def parsed(backend: Backend, files: Workspace, format: str, text: str, kind: Any = "string") -> list[Call]:
    tools = [tool_schema(name, value=kind) for name in ("look", "look_up", "web-search")] + [tool_schema("wait")]
    return backend.call(ParseCalls(model=files.checkpoint("llama"), format=format, text=text, tools=tools))


@rule("rollout.call-arguments", source=TEMPLATES, keys=TOOL_FORMAT)
@cases(format=KNOWN, value=VALUES)
def call_arguments(backend: Backend, files: Workspace, format: str, value: str) -> None:
    """A call as the template writes it parses back to itself, with the types that the tool's schema gives.

    Otherwise the tool gets another value than the policy chose, and the policy is blamed for the result.
    """
    kind, values = VALUES[value]
    for given in values:
        call = Call(name="look", arguments={"value": given})
        seen = parsed(backend, files, format, f"Let me see.\n{FORMATS[format].turn(written(format, call))}", kind)
        expect("calls", seen, [call])


TURNS: dict[str, list[Call]] = {
    "no-arguments": [Call(name="wait", arguments={})],
    "name-with-a-dash": [Call(name="web-search", arguments={"value": "x"})],
    "name-within-a-name": [SECOND],
    "several": [FIRST, Call(name="wait", arguments={}), FIRST],
}


def _turns(scope: Scope) -> Iterator[dict[str, str]]:
    for format in KNOWN(scope):
        yield from ({"format": format, "turn": turn} for turn in TURNS if FORMATS[format].several or turn != "several")


@rule("rollout.calls", source=TEMPLATES, keys=TOOL_FORMAT)
@cases(_turns)
def calls(backend: Backend, files: Workspace, format: str, turn: str) -> None:
    """Each call of a turn is found, under its tool's name and in its order.

    A call that is missed ends the episode, as if the policy had given its final answer.
    """
    text = FORMATS[format].turn(*(written(format, call) for call in TURNS[turn]))
    expect("calls", parsed(backend, files, format, text), TURNS[turn])


@rule(
    "rollout.broken-call",
    source="A policy in training makes every mistake, and a run must outlive them",
    keys=TOOL_FORMAT,
)
@cases(format=KNOWN)
def broken_call(backend: Backend, files: Workspace, format: str) -> None:
    """A call that is cut short anywhere raises nothing, and costs no whole call before it.

    Every sample that reaches its budget ends somewhere.
    """
    form, broken = FORMATS[format], written(format, SECOND)
    whole = [FIRST] if form.several else []
    for end in range(1, len(broken), 3):
        seen = parsed(backend, files, format, form.turn(*(written(format, call) for call in whole), broken[:end]))
        expect(f"calls before one that ends with {broken[:end]!r}", seen[: len(whole)], whole)
    expect(
        "calls of a turn with nothing wrong", parsed(backend, files, format, form.turn(written(format, FIRST))), [FIRST]
    )


@rule("rollout.thought", level="should", source="The reasoning parsers of inference servers", keys=TOOL_FORMAT)
@cases(format=those_registered("tool_formats", [name for name in FORMATS if FORMATS[name].thought]))
def thought(backend: Backend, files: Workspace, format: str) -> None:
    """A call inside a thought is not run.

    A model drafts calls as it thinks. A server with a reasoning parser does not run them, so that training would teach
    another task. One without does, and some agents call tools in mid-thought on purpose.
    """
    form = FORMATS[format]
    draft, final = (form.turn(written(format, call)) for call in (Call(name="wait", arguments={}), FIRST))
    expect(
        "calls", parsed(backend, files, format, str(form.thought).format(f"I could {draft}, but no.") + final), [FIRST]
    )


@rule("rollout.no-evaluation", source="A policy's text is untrusted input", keys=TOOL_FORMAT)
@cases(format=registered("tool_formats", "hermes"))
def no_evaluation(backend: Backend, files: Workspace, format: str) -> None:
    """No argument is run as Python, and prose has no call in it. A format that the suite does not know is given all.

    A policy under RL finds whatever raises its reward, and that includes the machine that it is trained on.
    """
    mark = Path(files.write(f"evaluated-{format}", ""))
    code = f"open({str(mark)!r}, 'w').write('x')"
    for known in [format] if format in FORMATS else FORMATS:
        for kind in ("array", "object", "integer", "tuple"):
            text = FORMATS[known].turn(written(known, Call(name="look", arguments={"value": code})))
            found = parsed(backend, files, format, text, kind)
            require(not mark.read_text(), f"an argument of type {kind} was run", expected="text", observed="code")
            require(found or format not in FORMATS, "the call was not found", expected="one call", observed=found)
    expect("calls in prose", parsed(backend, files, format, "The answer is look(1) < 2."), [])
