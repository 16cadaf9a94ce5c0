"""Reading and adjusting chat messages. Nothing here changes its arguments."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

Message = dict[str, Any]

MEDIA_KINDS = {"image": "image", "image_url": "image", "video": "video", "audio": "audio"}


def media_parts(messages: Sequence[Message]) -> Iterator[tuple[str, Any]]:
    """The kind and the source of each image, video and sound, in order. A bare placeholder has no source."""
    for message in messages:
        for part in message["content"] if isinstance(message.get("content"), list) else ():
            name = part.get("type") or next((key for key in MEDIA_KINDS if key in part), None)
            if name in MEDIA_KINDS:
                source = next((part[key] for key in (name, "url", "path") if part.get(key) is not None), None)
                yield MEDIA_KINDS[name], source["url"] if isinstance(source, dict) and "url" in source else source


def map_text(value: Any, change: Callable[[str], str]) -> Any:
    """Content with `change` applied to every text in it, however it is nested."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict) and value.get("type") not in MEDIA_KINDS:
        return {map_text(key, change): map_text(item, change) for key, item in value.items()}
    return [map_text(item, change) for item in value] if isinstance(value, list) else value


def calls_in(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """The name and the arguments of each."""
    return [call.get("function", call) for message in messages for call in message.get("tool_calls") or ()]


def with_arguments(messages: Sequence[Message], change: Callable[[Any], Any]) -> list[Message]:
    def changed(call: dict[str, Any]) -> dict[str, Any]:
        if "function" in call:
            return {**call, "function": changed(call["function"])}
        return {**call, "arguments": change(call.get("arguments", {}))}

    return [{**m, "tool_calls": list(map(changed, m["tool_calls"]))} if m.get("tool_calls") else m for m in messages]


def with_tool_names(reply: Message, context: Sequence[Message]) -> list[Message]:
    """`context`, with each unnamed tool result named after the call that it answers: by id, else by position."""
    calls, named, position = reply.get("tool_calls") or [], [], 0
    for message in context:
        if message["role"] == "assistant":
            calls, position = message.get("tool_calls") or [], 0
        elif message["role"] == "tool":
            by_id = [call for call in calls if call.get("id") and call["id"] == message.get("tool_call_id")]
            if not message.get("name") and (answered := by_id or calls[position:]):
                message = {**message, "name": answered[0].get("function", answered[0])["name"]}
            position += 1
        named.append(message)
    return named
