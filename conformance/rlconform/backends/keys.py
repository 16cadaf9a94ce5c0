"""Requests are in verl's terms. This is for an adapter whose stack has others."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from rlconform.protocol import Unsupported
from rlconform.protocol.maths import Setting
from rlconform.protocol.request import Rows, Settings


def under(section: str, values: Mapping[str, Any]) -> Settings:
    return {f"{section}.{key}": value for key, value in values.items()}


def leaves(section: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The values of nested mappings, by dotted key."""
    for name, value in section.items():
        yield from leaves(value, f"{prefix}{name}.") if isinstance(value, dict) else [(f"{prefix}{name}", value)]


def translated(settings: Mapping[str, Any], names: Mapping[str, str | None]) -> Settings:
    """Under the stack's `names`. One that is None needs no setting there. A key that is not in them gets no verdict."""
    for key in settings:
        if key not in names:
            raise Unsupported(f"the stack has nothing like `{key}`")
    return {name: value for key, value in settings.items() if (name := names[key])}


def chosen(name: str, choices: Mapping[str, Any]) -> Any:
    if name not in choices:
        raise Unsupported(f"the stack has no {name}")
    return choices[name]


def off_default(settings: Settings, default_of: Callable[[str], Any]) -> dict[str, Setting]:
    pairs = {key: Setting(value=value, default=default_of(key)) for key, value in settings.items() if value is not None}
    return {key: pair for key, pair in pairs.items() if pair["value"] != pair["default"]}


def has_vision(model: str) -> bool:
    return Path(model, "preprocessor_config.json").exists()


def require_first_trainer(entrypoint: str) -> None:
    """For a stack with one RL trainer, which then `lacks` v1."""
    if entrypoint not in ("v0", "sft"):
        raise Unsupported(f"the stack has one RL trainer, which is judged as v0, and no {entrypoint}")


def require_well_formed(rewards: Rows, lengths: list[int], groups: list[Any]) -> None:
    """For a stack that builds its batch from its samples."""
    if len(groups) != len(lengths) or any(len(row) < length for row, length in zip(rewards, lengths, strict=True)):
        raise Unsupported("the stack builds its own batch, which cannot have a wrong shape")
