"""A row's conversation, in the form that chat templates take."""

from typing import Any

from rlref.data.files import Row


def read_messages(row: Row, key: str) -> list[dict[str, Any]]:
    """The messages under `key`. Plain text counts as one message from the user."""
    if key not in row.values:
        raise row.error(f"it has no {key!r}. Its fields are: {', '.join(row.values) or 'none'}.")
    messages = row.values[key]
    if isinstance(messages, str) and messages.strip():
        return [{"role": "user", "content": messages}]
    if not messages or not isinstance(messages, list) or not all(isinstance(m, dict) and "role" in m for m in messages):
        raise row.error(f"{key!r} must be text, or a list of messages that each have a role and content.")
    return messages
