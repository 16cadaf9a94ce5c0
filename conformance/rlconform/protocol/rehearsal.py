"""The operation behind `rlconform check`: a user's job, up to where it would need its devices."""

from dataclasses import dataclass
from typing import Literal, TypedDict

from rlconform.protocol.request import Request

Stage = Literal["start", "file", "row", "template", "reward function", "reward"]


class PreflightError(TypedDict):
    """What was raised. It is `sure` if neither a stand-in nor this machine can be the cause."""

    stage: Stage
    subject: str  # A file and its row, or a data source.
    error: str
    place: str
    sure: bool


class Architecture(TypedDict):
    model_type: str
    attention_heads: int | None


class Rehearsed(TypedDict):
    absent: dict[str, list[str]]  # By config key, the paths that are not on this machine.
    unknown_names: dict[str, list[str]]  # For a key whose value the stack does not know, the values that it does.
    setbacks: list[PreflightError]
    skipped: list[str]  # What was not tried, and why.
    model: Architecture | None
    training_rows: int | None
    prompt_lengths: list[int]  # Of the sampled rows, without images and tools.
    rounds_batches: bool  # Whether the workers round a batch that their devices do not divide, or refuse it.


@dataclass(frozen=True, kw_only=True)
class Rehearse(Request[Rehearsed]):
    """Start a launch as `compose_command` reads it, in `folder` and with these variables, and try a sample of its rows.

    A stand-in takes the place of a model or a file that is absent. The worker has no network, and can change no file.
    """

    module: str
    arguments: list[str]
    file: str | None
    folder: str
    environment: dict[str, str]
