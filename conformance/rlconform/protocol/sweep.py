"""What a stack says of itself, so that jobs can be generated for it."""

import re
from dataclasses import dataclass
from typing import Any, TypedDict

from rlconform.protocol.request import Request, Settings

FOLDER = "FOLDER"  # As a key's value: one in the job's own.
SPREAD = re.compile(r"parallel_size|fsdp_size")  # The keys that take several ranks.
VISION = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")


class _Schema(TypedDict):
    settings: dict[str, list[Any]]  # For each key, values other than the plainest job's.
    plug_ins: list[str]
    architectures: list[str]  # The model types that its code names.


class Schema(_Schema, total=False):
    text_only: bool  # Whether the trainer takes no model that sees images.


@dataclass(frozen=True, kw_only=True)
class ListSettings(Request[Schema]):
    """What a job with this `config` could set besides. No value leads out of the job's folder or its host."""

    entrypoint: str
    config: Settings
    engines: list[str] | None = None
