"""Stored rows as TRL's datasets, in each of the types and formats that it documents."""

import itertools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rlconform.backends.keys import chosen
from rlconform.backends.scripted import write_files
from rlconform.backends.trl.kinds import Kind
from rlconform.protocol import Unsupported
from rlconform.protocol.tokens import Message, StoredRows

Columns = dict[str, Any]
# From a prompt, a reply and a worse reply.
TYPES: dict[str, Callable[[list[Message], list[Message], list[Message]], Columns]] = {
    "messages": lambda prompt, reply, _: {"messages": prompt + reply},
    "prompt-completion": lambda prompt, reply, _: {"prompt": prompt, "completion": reply},
    "prompt": lambda prompt, *_: {"prompt": prompt},
    "preference": lambda prompt, reply, worse: {"prompt": prompt, "chosen": reply, "rejected": worse},
    "implicit-preference": lambda prompt, reply, worse: {"chosen": prompt + reply, "rejected": prompt + worse},
    # The fixtures' first 256 tokens are bytes.
    "tokenized": lambda prompt, reply, _: {
        "input_ids": [*_text(prompt + reply).encode()],
        "labels": [-100] * len(_text(prompt).encode()) + [*_text(reply).encode()],
    },
    "unpaired": lambda prompt, reply, _: {"prompt": prompt, "completion": reply, "label": len(_text(reply)) < 3},
}
TEXT, STREAMED = "-as-text", "-streamed"


def _of_the_first_rank(paths: list[str]) -> list[str]:
    """Ranks read the same files, and share what is cached beside them."""
    from torch import distributed

    if distributed.is_initialized():
        distributed.broadcast_object_list(paths)
    return paths


def as_a_folder(rows: Any) -> str:
    """With the rows of that dataset in two splits, for `load_dataset`."""
    folder = tempfile.mkdtemp(dir=Path.cwd())
    for split in ("train", "test"):
        rows.to_parquet(f"{folder}/{split}.parquet")
    return _of_the_first_rank([folder])[0]


def dataset_of(files: list[StoredRows]) -> Any:
    """TRL puts a row's images before its text, and has no placeholder for them."""
    from trl.scripts.utils import DatasetConfig, DatasetMixtureConfig, get_dataset

    def without_placeholders(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: without_placeholders(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(without_placeholders, value))
        return value.replace("<image>", "") if isinstance(value, str) else value

    if any("videos" in row for file in files for row in file["rows"]):
        raise Unsupported("TRL takes no videos")
    if any("images_as" in file for file in files):
        raise Unsupported("TRL takes images only as the datasets library decodes them")
    paths = _of_the_first_rank(write_files(without_placeholders(files)))
    parts = [
        DatasetConfig(path="json" if path.endswith(("json", "jsonl")) else "parquet", data_files=path) for path in paths
    ]
    return get_dataset(DatasetMixtureConfig(datasets=parts))["train"]


def forms_for(kind: Kind) -> list[str]:
    """With the plainest first."""
    if kind.reads("chosen"):
        types = ["unpaired", "preference"] if kind.reads("label") else ["preference", "implicit-preference"]
    elif kind.reads("messages") and "reward_funcs" not in kind.parameters:
        types = ["messages", "prompt-completion"]
    else:
        types = ["prompt"]
    forms = [*map("".join, itertools.product(types, ("", TEXT))), *["tokenized"] * ("messages" in types)]
    return [form + end for form in forms for end in ("", STREAMED)]


def in_form(form: str, files: list[StoredRows], kind: Kind) -> Any:
    """Of rows whose `messages` end in a reply. Their other columns stay."""
    columns_of = chosen(form.removesuffix(STREAMED).removesuffix(TEXT), TYPES)
    hint = {"privileged_context": "A hint."} if kind.reads("privileged_context") else {}

    def converted(row: Columns) -> Columns:
        *prompt, reply = row["messages"]
        worse = "No." if isinstance(reply["content"], str) else [{"type": "text", "text": "No."}]
        columns = columns_of(prompt, [reply], [{"role": "assistant", "content": worse}])
        if TEXT in form:
            texts = {name: _text(value) for name, value in columns.items() if isinstance(value, list)}
            columns = {"text": texts["messages"]} if "messages" in texts else columns | texts
        return {name: value for name, value in row.items() if name not in ("prompt", "messages")} | columns | hint

    dataset = dataset_of([{**file, "rows": list(map(converted, file["rows"]))} for file in files])
    return dataset.to_iterable_dataset() if form.endswith(STREAMED) else dataset


def _text(messages: list[Message]) -> str:
    contents = (message["content"] for message in messages)
    return "".join(f" {each if isinstance(each, str) else each[-1]['text']}" for each in contents)
