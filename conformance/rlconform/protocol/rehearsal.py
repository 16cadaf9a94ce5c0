"""The operation behind `rlconform check`: a user's job, as far as it goes without its devices."""

from dataclasses import dataclass
from typing import Literal, TypedDict

from rlconform.protocol.record import Record
from rlconform.protocol.request import Request, Settings

Stage = Literal["start", "file", "row", "template", "reward function", "reward", "step"]


class PreflightError(TypedDict):
    """What was raised. It is `sure` if neither a stand-in nor this machine can be the cause."""

    stage: Stage
    subject: str  # A file and its row, or a data source.
    error: str
    place: str
    sure: bool


class Mistake(TypedDict):
    """One that raises nothing here. The last two may be empty."""

    certain: bool
    title: str
    effect: str
    workaround: str
    error: str


class Architecture(TypedDict):
    model_type: str
    attention_heads: int | None


class ShownEpisode(TypedDict):
    """From its prompt's first token on."""

    row: str
    tokens: list[str]
    mask: list[int]
    score: float | None


class _Rehearsed(TypedDict):
    absent: dict[str, list[str]]  # By config key, the paths that are not on this machine.
    unknown_names: dict[str, list[str]]  # For a key whose value the stack does not know, the values that it does.
    setbacks: list[PreflightError]
    skipped: list[str]  # What was not tried, and why.
    model: Architecture | None


class Rehearsed(_Rehearsed, total=False):
    mistakes: list[Mistake]
    facts: Settings  # Such as its `devices`, whether it has `fsdp`, and whether a device has several `micro_batches`.
    data: dict[str, str]  # What each split holds.
    record: Record  # Of the shrunk job.
    episode: ShownEpisode


@dataclass(frozen=True, kw_only=True)
class Rehearse(Request[Rehearsed]):
    """Start a launch as `compose_command` reads it, read its files, and take two steps of it at the smallest size.

    A stand-in takes the place of a model or a file that is absent. The worker has no network, and can change no file.
    `answer` is a right response, with `{answer}` for the ground truth. `processes` are those of its launcher.
    """

    module: str
    arguments: list[str]
    file: str | None
    folder: str
    environment: dict[str, str]
    answer: str | None = None
    processes: int | None = None
