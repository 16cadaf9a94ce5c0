"""Conversations for the token rules. `oracles.template` finds each message in a render by the word that ends it."""

from collections.abc import Sequence
from typing import Any

from rlconform.protocol.tokens import Message


def tool_schema(name: str, **types: str) -> dict[str, Any]:
    properties = {key: {"type": kind, "description": f"The {key}."} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(types)}
    return {"type": "function", "function": {"name": name, "description": f"Run {name}.", "parameters": parameters}}


TOOLS = [tool_schema("echo", text="string"), tool_schema("fail", text="string"), tool_schema("look", text="string")]


def image(shade: int, width: int = 16, height: int = 24) -> dict[str, Any]:
    return {"type": "image", "image": {"size": [width, height], "shade": shade}}


def sized_for(model_type: str, value: Any) -> Any:
    """`value`, with its pictures at the size that gives this model as many patches as it gives `qwen3_5`."""
    if isinstance(value, dict) and value.keys() == {"size", "shade"} and model_type == "qwen2_5_vl":
        return {**value, "size": [side * 14 // 4 for side in value["size"]]}
    if isinstance(value, dict):
        return {key: sized_for(model_type, item) for key, item in value.items()}
    return [sized_for(model_type, item) for item in value] if isinstance(value, list) else value


def conversation(rounds: Sequence[str], texts: Sequence[str] = ("",), opening: str = "user") -> list[Message]:
    """After the opening, each round is an assistant turn and what answers it, as words:

    `user`, `system`, `image` and `video` are messages, and `tool`, `unnamed`, `anonymous` (no name and no id), `empty`
    and `tool-image` are results of one call each. `reversed` answers the calls from last to first.
    """
    messages: list[Message] = []

    def add(kind: str, call: dict[str, Any] | None = None) -> None:
        place = len(messages)
        text = f"{texts[place % len(texts)]}{'r' if call else 'u'}{place}z"
        frames = [image(place + frame, 16, 16)["image"] for frame in range(4)]
        media = {"image": image(place, 16 + 8 * (place % 3)), "video": {"type": "video", "video": frames}}
        part = media.get(kind.removeprefix("tool-"))
        content = "" if kind == "empty" else [part, {"type": "text", "text": text}] if part else text
        message = {"role": "tool" if call else "system" if kind == "system" else "user", "content": content}
        if call and kind != "anonymous":
            message |= {"tool_call_id": call["id"], **({} if kind == "unnamed" else {"name": call["function"]["name"]})}
        messages.append(message)

    for kind in opening.split():
        add(kind)
    for words in (words.split() for words in rounds):
        place = len(messages)
        results = [word for word in words if word in ("tool", "unnamed", "anonymous", "empty", "tool-image")]
        calls = [
            {
                "id": f"call{place:03}{index:02}",
                "type": "function",
                "function": {"name": ("look", "echo")[index % 2], "arguments": {"text": f"w{place}q" if last else "x"}},
            }
            for index, last in enumerate(index == len(results) - 1 for index in range(len(results)))
        ]
        messages.append(
            {"role": "assistant", **({"content": "", "tool_calls": calls} if calls else {"content": f"w{place}q"})}
        )
        for kind, call in zip(results, calls[::-1] if "reversed" in words else calls, strict=True):
            add(kind, call)
        for kind in (word for word in words if word not in results and word != "reversed"):
            add(kind)
    return messages


SCENARIOS = {
    "user": conversation(["user"]),
    "system-prompt": conversation(["user"], opening="system user"),
    "tool": conversation(["tool"]),
    "parallel": conversation(["tool tool"]),
    "unnamed": conversation(["unnamed unnamed"]),
    "anonymous": conversation(["anonymous"]),
    "reordered": conversation(["reversed unnamed unnamed"]),
    "empty": conversation(["empty"]),
    "tool-then-user": conversation(["tool user"]),
    "five-users": conversation(["user"] * 5),
    "five-tools": conversation(["tool"] * 5),
    "five-mixed": conversation(["user", "tool", "tool", "user", "tool"]),
    "images": conversation(["image", "image"], opening="image"),
}


def with_names(messages: list[Message]) -> list[Message]:
    """Each tool result with the name of the call that it answers."""
    named: list[Message] = []
    waiting: list[dict[str, Any]] = []
    for message in messages:
        waiting = list(message.get("tool_calls", waiting))
        if message["role"] == "tool":
            call = next((call for call in waiting if call["id"] == message.get("tool_call_id")), waiting[0])
            waiting.remove(call)
            message = {**message, "name": call["function"]["name"]}
        named.append(message)
    return named
