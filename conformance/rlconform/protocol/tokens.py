"""Operations that turn conversations and stored rows into token ids."""

from dataclasses import dataclass
from typing import Any, Literal, TypedDict

from rlconform.protocol.request import Request, Settings
from rlconform.protocol.shapes import Malformed

Message = dict[str, Any]  # As chat templates take it.
ToolSchema = dict[str, Any]
Features = dict[str, Any]  # From `rlconform.oracles.media.summarise`.


class Sampled(TypedDict):
    ids: list[int]
    log_probs: list[float]


class _StoredRows(TypedDict):
    format: str
    rows: list[dict[str, Any]]


class StoredRows(_StoredRows, total=False):
    images_as: Literal["bytes", "path", "image-key"]  # Otherwise as the datasets library writes them.


class _Stream(TypedDict):
    ids: list[int]
    mask: list[int]


class Stream(_Stream, total=False):
    log_probs: list[float]
    features: Features | None


@dataclass(frozen=True, kw_only=True)
class BuildTokens(Request[Stream]):
    """Grow a stream in which `samples` stand for the assistant's messages. Its `mask` covers the response.

    With `rewritten`, the history is that when the next turn is appended.
    """

    model: str
    model_type: str
    vision: bool
    messages: list[Message]
    tools: list[ToolSchema] | None
    template_arguments: Settings
    samples: list[Sampled]
    stop_token_ids: list[int]
    rewritten: list[Message] | None = None


class _Episode(TypedDict):
    prompt: list[int]


class Episode(_Episode, total=False):
    response: list[int]
    mask: list[int]
    log_probs: list[float] | None
    features: Features
    sampler_saw: list[list[int]]
    routing: list[int] | None
    versions: list[int | None]
    tokens_sampled: int  # Also those that were then cut off.


@dataclass(frozen=True, kw_only=True)
class Rollout(Request[list[Episode]]):
    """An episode for each of the `prompts`, or for each row that the dataset keeps of the `files`.

    The sampler answers with `samples` in turn. `sampler_saw` has the ids that it was given each time. It is interrupted
    for new weights once it has sampled each number of tokens in `interruptions`, and `versions` are the oldest and the
    newest weights that the stack records. With `routing`, it reports each token's id as the expert that took it.
    """

    model: str
    tools: list[ToolSchema]
    samples: list[Sampled]
    config: Settings
    prompts: list[list[Message]] | None = None
    files: list[StoredRows] | None = None
    interruptions: list[int] | None = None
    routing: bool = False

    def check(self, answer: list[Episode]) -> None:
        if self.prompts and len(answer) != len(self.prompts):
            raise Malformed(f"`rollout` has {len(answer)} episodes, and should have {len(self.prompts)}")


@dataclass(frozen=True, kw_only=True)
class SftDataset(Request[list[Stream]]):
    """The ids and the loss mask of each row."""

    model: str
    files: list[StoredRows]
    config: Settings


class Call(TypedDict):
    name: str
    arguments: Any


@dataclass(frozen=True, kw_only=True)
class ParseCalls(Request[list[Call]]):
    """The calls that the tool loop would run after this sample, by the parser of a `format`."""

    model: str
    format: str
    text: str
    tools: list[ToolSchema]
