"""What the token operations of all adapters share: stored rows, the scripted tools, and the walk through a builder."""

import json
import tempfile
import zlib
from pathlib import Path
from typing import Any, ClassVar
from uuid import uuid4

from rlconform.backends.intercept import takes
from rlconform.files import replace_file
from rlconform.oracles.media import media_of, picture, png, summarise, with_pictures
from rlconform.protocol.tokens import Message, Sampled, StoredRows, Stream, ToolSchema
from rlconform.standins import TOOLS

AS_DATASETS_WRITES_IMAGES = {"info": {"features": {"images": [{"_type": "Image"}]}}}


def run_tool(name: str, text: str) -> Any:
    """Text, or an image."""
    TOOLS.use()
    if name == "fail":
        raise RuntimeError("the tool is out of order")
    return picture(32, 16, 7) if name == "look" else text


class ScriptedCalls:
    """Mixed into a stack's tool class. A text result starts with the row's `prefix`, and earns its length."""

    response_type: Any
    tool_schema: Any
    prefixes: ClassVar[dict[str, str]] = {}  # By instance id.

    async def create(self, instance_id: str | None = None, create_kwargs: Any = None, **_: Any) -> Any:
        instance_id = instance_id or uuid4().hex
        self.prefixes[instance_id] = (create_kwargs or {}).get("prefix") or ""
        return (instance_id, self.response_type()) if self.response_type else instance_id

    async def execute(self, instance_id: str, parameters: dict[str, Any], **_: Any) -> tuple[Any, float, Any]:
        schema = self.tool_schema
        result = run_tool(
            schema["function"]["name"] if isinstance(schema, dict) else schema.function.name, **parameters
        )
        if not isinstance(result, str):
            return self.response_type(image=[result]), 0.0, {}
        text = self.prefixes.pop(instance_id) + result
        return self.response_type(text=text) if self.response_type else text, float(len(text)), {}


def tool_config(class_name: str, schemas: list[ToolSchema]) -> str:
    """A file for `tool_config_path`."""
    tool = {"class_name": class_name, "config": {"type": "native"}}
    text = json.dumps({"tools": [{**tool, "tool_schema": schema} for schema in schemas]})
    (file := Path(f"tools-{zlib.crc32(text.encode())}.yaml").absolute()).write_text(text)
    return str(file)


def _in_order(kind: Any, values: list[Any]) -> Any:
    """An Arrow type with its fields as the values order them. Older releases of pyarrow sort them by name."""
    import pyarrow

    values = [value for value in values if value is not None]
    if pyarrow.types.is_list(kind):
        return pyarrow.list_(_in_order(kind.value_type, [item for value in values for item in value]))
    if not pyarrow.types.is_struct(kind):
        return kind
    names = [
        name for name in dict.fromkeys(name for value in values for name in value) if kind.get_field_index(name) >= 0
    ]
    return pyarrow.struct([(name, _in_order(kind[name].type, [value.get(name) for value in values])) for name in names])


def write_files(files: list[StoredRows]) -> list[str]:
    import pyarrow
    import pyarrow.parquet

    folder, paths = Path(tempfile.mkdtemp(dir=Path.cwd())), []

    def save(image: Any) -> str:
        """Under one name each time, so that a job that is started again has the same rows."""
        content = png(image)
        replace_file(path := Path(f"image-{zlib.crc32(content)}.png").absolute(), content, durable=False)
        return str(path)

    def as_bytes(image: Any) -> dict[str, Any]:
        return {"bytes": png(image), "path": ""}

    for number, file in enumerate(files):
        paths.append(folder / f"{number}.{file['format']}")
        # Inside a message, an image is always a path.
        store = {"path": save, "image-key": lambda image: {"image": save(image)}}.get(
            file.get("images_as", ""), as_bytes
        )
        columns = [
            row | {"images": with_pictures(row["images"], store)} if "images" in row else row for row in file["rows"]
        ]
        rows = with_pictures(columns, save)
        if file["format"] == "jsonl":
            paths[-1].write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        elif file["format"] == "json":
            paths[-1].write_text(json.dumps(rows, indent=2))
        else:
            inferred = pyarrow.Table.from_pylist(rows).schema
            table = pyarrow.Table.from_pylist(rows, pyarrow.schema(_in_order(pyarrow.struct(inferred), rows)))
            if "images" in table.column_names and "images_as" not in file:
                table = table.replace_schema_metadata({"huggingface": json.dumps(AS_DATASETS_WRITES_IMAGES)})
            pyarrow.parquet.write_table(table, paths[-1])
    return [str(path) for path in paths]


def one_or_several(files: list[str]) -> str | list[str]:
    """As a user gives them."""
    return files if files[1:] else files[0]


def walk(
    builder: Any,
    messages: list[Message],
    tools: Any,
    samples: list[Sampled],
    rewritten: list[Message] | None,
    later_features: bool,
) -> Stream:
    """Take a builder with verl's interface through a conversation, in which each assistant message is a sample."""
    messages = with_pictures(messages)
    replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    opening = messages[: replies[0]] if replies else messages
    features: dict[str, Any] = {}
    media: dict[str, Any] = {f"{kind}s": media_of(opening, kind) or None for kind in ("image", "video")}
    if not getattr(builder, "supports_multimodal", bool)():
        media = {}
    elif takes(builder.build_initial_tokens, "mm_inputs_out"):
        media["mm_inputs_out"] = features
    ids = builder.build_initial_tokens(opening, tools=tools, **media)
    mask = list[int]()
    log_probs = list[float]()
    merge_context = getattr(builder, "merge_context_tokens", None) or builder.merge_non_assistant_tokens
    for index, end, sample in zip(replies, [*replies[1:], len(messages)], samples, strict=False):
        merged = builder.merge_assistant_tokens(ids, sample["ids"])
        mask, log_probs = builder.align_response_metadata(
            merged, mask, log_probs, assistant_logprobs=sample["log_probs"]
        )
        extra = {"mm_inputs_out": features} if later_features else {}
        merged = merge_context(
            messages[: index + 1], rewritten or messages[:end], merged.token_ids, tools=tools, **extra
        )
        mask, log_probs = builder.align_response_metadata(merged, mask, log_probs)
        ids = merged.token_ids
    known = later_features or (not replies and "mm_inputs_out" in media)
    return {"ids": ids, "mask": mask, "log_probs": log_probs, "features": summarise(features) if known else None}
