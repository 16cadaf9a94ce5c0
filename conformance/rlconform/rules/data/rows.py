"""Rows as a dataset's files hold them."""

from typing import Any

from rlconform.protocol.request import Settings
from rlconform.protocol.tokens import Message, SftDataset, StoredRows
from rlconform.rules.tokens.conversations import conversation


def parquet(*rows: dict[str, Any]) -> StoredRows:
    return {"format": "parquet", "rows": list(rows)}


def answered(rounds: list[str], opening: str = "user") -> list[Message]:
    messages = conversation(rounds, opening=opening)
    return [*messages, {"role": "assistant", "content": f"w{len(messages)}q"}]


def sft_row(path: str, messages: list[Message], options: Settings, **data: Any) -> SftDataset:
    """Images are stored as datasets have them: in a column, with `<image>` in the text."""
    stored: dict[str, Any] = {"messages": [], **({"tools": options["tools"]} if "tools" in options else {})}
    for message in messages:
        if isinstance(message["content"], list):
            stored.setdefault("images", []).append(message["content"][0]["image"])
            message = {**message, "content": f"<image>{message['content'][1]['text']}"}
        stored["messages"].append(message)
    arguments = {"apply_chat_template_kwargs": {key: value for key, value in options.items() if key != "tools"}}
    config = {f"data.{key}": value for key, value in {"max_length": 2048, **arguments, **data}.items()}
    return SftDataset(model=path, files=[parquet(stored)], config=config)
