"""Operations that follow a row from its file to the exported model."""

from dataclasses import dataclass
from typing import Any, TypedDict

from rlconform.protocol.record import JobSettings, Row, SamplerAnswer, WeightUpdate
from rlconform.protocol.request import Request, Settings
from rlconform.protocol.tokens import Sampled, StoredRows, ToolSchema
from rlconform.protocol.training import Move

MARK = r"@(\d+)@"  # A prompt's text has one, and the script knows the prompt by its number.


class _Logged(TypedDict):
    step: int
    metrics: dict[str, float]
    rows: list[Row]
    actor: list[Move]
    critic: list[Move]


class Logged(_Logged, total=False):
    """One call of the stack's logger, with what happened since the last."""

    projections: list[float]  # Of the actor's first gradient.


def updates_of(entry: Logged) -> list[WeightUpdate]:
    """The actor's, as a record has them."""
    updates = [WeightUpdate(**update) for update in entry["actor"]]
    if "projections" in entry:
        updates[0]["projections"] = entry["projections"]
    return updates


class Sampling(TypedDict):
    """One request to the sampler, after so many `updates` of the actor."""

    prompt: int
    settings: Settings
    updates: int
    weights: str | None


class _Job(TypedDict):
    logged: list[Logged]


class Job(_Job, total=False):
    settings: JobSettings
    samples: list[SamplerAnswer]
    samplings: list[Sampling]
    export: str
    checkpoints: list[int]  # The steps whose actor is kept, if that is not in `global_step_N/actor`.


@dataclass(frozen=True, kw_only=True)
class RunJob(Request[Job]):
    """A whole RL run in `folder`, which trains and validates on `rows`, and resumes from what is there.

    The sampler gives prompt k the episodes of `samples[k]` in rotation, each a list of turns. Without `samples`, the
    stack's own sampler runs. With a `sync` route, each sampling names a checkpoint of the weights that the sampler then
    held, or null if it could not have sampled. An `exporter` writes the policy of step 1 to a checkpoint. Either may
    have a `lora_adapter` folder in it. `function_tools` is a user's file of tools, without its import of the decorator
    `function_tool`. An `agent_loop` is a user's too: the `smallest`, or one that is `scoring` a response by its length.

    A generated job may have its rows in other `files` than one of Parquet, and `plug_ins` that the adapter has named.
    It runs `apart`, in a worker of its own, and the adapter is not sent that field.
    """

    entrypoint: str
    model: str
    folder: str
    config: Settings
    rows: list[dict[str, Any]]
    samples: list[list[list[Sampled]]] | None = None
    tools: list[ToolSchema] | None = None
    function_tools: str | None = None
    agent_loop: str | None = None
    sync: str | None = None
    exporter: str | None = None
    engines: list[str] | None = None
    ranks: int = 1
    files: list[StoredRows] | None = None
    plug_ins: list[str] | None = None
    apart: bool = False


class EngineCalls(TypedDict):
    launch: Settings
    request: Settings


@dataclass(frozen=True, kw_only=True)
class CallEngine(Request[EngineCalls]):
    """Start the stack's server for an inference engine, and ask it for a sample with these `sampling` settings.

    The answer has the arguments that the engine is started with, and those of the request, under the engine's names.
    """

    engine: str
    model: str
    config: Settings
    prompt_length: int
    sampling: Settings
    replica: int = 0


@dataclass(frozen=True, kw_only=True)
class ScoreAnswer(Request[float]):
    """What the built-in scorer of a data source pays."""

    data_source: str
    response: str
    ground_truth: Any


class Rearranged(TypedDict):
    batches: list[list[dict[str, Any]]]
    input_afterwards: list[dict[str, Any]]


@dataclass(frozen=True, kw_only=True)
class Rearrange(Request[Rearranged]):
    """Put `rows` into one of the stack's batch types, apply an operation with its `argument`, and read the rows back.

    A row's `tokens` and `positions` are tensors, with the tokens on their last axis. Its other fields are objects.
    """

    container: str
    name: str
    argument: Any
    rows: list[dict[str, Any]]
