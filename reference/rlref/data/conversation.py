"""A row's conversation, in the form that chat templates take."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from rlref.config.schema import DataConfig
from rlref.data.files import Row, without_nulls
from rlref.errors import first_line
from rlref.tokens import ContinuousTokenBuilder, ContinuousTokenModelFamily, VLContinuousTokenBuilder
from rlref.tokens.builder import ROLES
from rlref.tokens.messages import Message, map_text, media_parts
from rlref.tokens.vision import IMAGE_SIZES

MAX_CHARACTERS = 4_000_000  # Of text in one row. A tokenizer needs hundreds of bytes for each.
SOURCES = ("bytes", "image", "video", "path")
LIKE_MESSAGES = re.compile(r"""[\s"\[]*\{\s*\\?["'](role|content|from)\\?["']\s*:""")


def create_builder(
    tokenizer: Any, processor: Any, config: DataConfig, **template_kwargs: Any
) -> ContinuousTokenBuilder:
    """A dataset is not told its model's family. Families differ only in their stop tokens, so it takes those of all."""
    options: dict[str, Any] = {
        "chat_template_kwargs": {**config.apply_chat_template_kwargs, **template_kwargs},
        "stop_tokens": {token for family in ContinuousTokenModelFamily for token in family.stop_tokens},
    }
    if processor is None:
        return ContinuousTokenBuilder(tokenizer, **options)
    return VLContinuousTokenBuilder(tokenizer, processor, mm_processor_kwargs=config.mm_processor_kwargs, **options)


def read_messages(row: Row, key: str, config: DataConfig, multimodal: bool) -> list[Message]:
    """The messages under `key`, with the row's media in place of `<image>` and `<video>`. Text counts as a question."""
    if key not in row.values:
        raise row.error(f"it has no {key!r}. Its fields are: {', '.join(row.values) or 'none'}.")
    messages, sizes = row.values[key], list[int]()
    map_text([messages, row.values.get("tools")], lambda text: sizes.append(len(text)) or text)  # type: ignore[func-returns-value]
    if sum(sizes) > MAX_CHARACTERS:
        raise row.error(f"it has {sum(sizes):,} characters of text, and the limit is {MAX_CHARACTERS:,}. Remove it.")
    if row.values.get("audios"):
        raise row.error("it has audios, which the reference does not take.")
    if isinstance(messages, str) and messages.strip() and not LIKE_MESSAGES.match(messages):
        messages = [{"role": "user", "content": messages}]
    messages = read_records(row, messages, repr(key))
    for message in (message for message in messages if isinstance(message, dict)):
        if isinstance(message.get("content"), list):
            message["content"] = read_records(row, message["content"], "a part of its content")
        if calls := read_records(row, message.pop("tool_calls", []), "'tool_calls'"):
            message["tool_calls"] = calls
            for call in (call.get("function", call) for call in calls if isinstance(call, dict)):
                read_json(row, call.get("arguments"), "a call's 'arguments'")
    if not messages or not all(map(_is_message, messages)):
        raise row.error(
            f"{key!r} must be text, or a list of messages, each with content and a role from {sorted(ROLES)}."
        )

    media = {"image": row.values.get(config.image_key, []), "video": row.values.get(config.video_key, [])}
    waiting = {
        kind: [_located(item, row) for item in v] if isinstance(v, list) else [_located(v, row)]
        for kind, v in media.items()
    }
    if not multimodal:
        if any(waiting.values()) or any(media_parts(messages)):
            raise row.error("it has images or video, but the model has no processor. Use a vision model.")
        return messages
    # Templates of vision models may take only parts.
    has_media = any(waiting.values())
    messages = [
        {**message, "content": list(_parts(message.get("content", ""), waiting, has_media, row))}
        for message in messages
    ]
    for kind, left in waiting.items():
        if left:
            raise row.error(f"{len(left)} of its {kind}s have no place. Write <{kind}> in the text for each.")
    return messages


def _is_message(message: Any) -> bool:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str) or message["role"] not in ROLES:
        return False
    content = message.get("content", "" if message.get("tool_calls") else None)
    return isinstance(content, str) or (isinstance(content, list) and all(isinstance(part, dict) for part in content))


def _parts(content: Any, waiting: dict[str, list[Any]], has_media: bool, row: Row) -> Iterator[dict[str, Any]]:
    for part in content if isinstance(content, list) else [{"type": "text", "text": content}]:
        kind = part.get("type")
        if kind in waiting:
            source = waiting[kind].pop(0) if kind not in part and waiting[kind] else _located(part.get(kind), row)
            source = _sized(source, part, row)
            yield part if source is None else {**part, kind: source}
        elif kind == "text" and has_media:
            for piece in filter(None, re.split("(<image>|<video>)", part.get("text", ""))):
                kind = piece[1:-1] if piece in ("<image>", "<video>") else "text"
                if kind != "text" and not waiting[kind]:
                    raise row.error(f"its text has more {piece} than it has {kind}s.")
                yield {"type": kind, kind: piece if kind == "text" else waiting[kind].pop(0)}
        else:
            yield part


def _located(source: Any, row: Row) -> Any:
    """A relative path is looked for beside the data file, and then in the working directory."""
    if isinstance(source, dict) and (found := [source[key] for key in SOURCES if source.get(key) is not None]):
        return _sized(_located(found[0], row), source, row)
    if isinstance(source, list):
        return [_located(frame, row) for frame in source]
    beside = isinstance(source, str) and os.path.isfile(row.file.parent / source)  # noqa: PTH113 - Any text may come.
    return str(Path(row.file.parent, source)) if beside else source


def _sized(source: Any, fields: dict[str, Any], row: Row) -> Any:
    """An image with the fields that choose its size, if it has any."""
    options = {key: value for key, value in without_nulls(fields).items() if key not in ("type", "url", *SOURCES)}
    is_video = "video" in (fields.get("type"), *without_nulls(fields))
    if unread := [key for key in options if is_video or key not in IMAGE_SIZES]:
        fix = f"An image takes {', '.join(IMAGE_SIZES)}. Set anything else in data.mm_processor_kwargs"
        raise row.error(f"its media have a field {unread[0]!r}, which the reference does not read. {fix}.")
    return {"image": source, **options} if options else source


def read_json(row: Row, value: Any, what: str) -> Any:
    """Messages, tools and arguments are often stored as JSON text, because their fields differ from row to row."""
    try:
        return json.loads(value) if isinstance(value, str) and value else value
    except (ValueError, RecursionError) as error:
        raise row.error(f"{what} is text that is not valid JSON ({error}). Save it with json.dumps.") from error


def read_records(row: Row, value: Any, what: str) -> list[Any]:
    """A list of objects, each a copy without its null fields. The list, or each object, may be stored as JSON text."""
    value = read_json(row, value, what) or []
    records = [read_json(row, item, what) for item in (value if isinstance(value, list) else [value])]
    return [without_nulls(record) if isinstance(record, dict) else record for record in records]


@contextmanager
def blaming(row: Row) -> Iterator[None]:
    """Name the row in whatever the template or the processor raises."""
    try:
        yield
    except (TemplateError, ValueError, TypeError, LookupError, AttributeError, OSError) as error:
        raise row.error(first_line(error) if isinstance(error, ValueError) else f"cannot render it: {error}") from error


def truncated(values: list[Any], limit: int, side: str) -> list[Any]:
    head = {"left": 0, "middle": limit // 2, "right": limit}[side]
    return values[:head] + values[len(values) - (limit - head) :] if len(values) > limit else values
