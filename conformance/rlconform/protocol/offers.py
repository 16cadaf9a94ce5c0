"""What a worker says of its stack when it starts."""

from collections.abc import Sequence
from typing import Literal, TypedDict

from rlconform.protocol.conventions import Conventions
from rlconform.protocol.request import Settings

# What a stack lacks, or does in a way of its own. `Conventions` has the choices that have a value.
Trait = Literal[
    "one reward a response",
    "no observations",
    "no importance weights",
    "no entropy bonus",
    "entropy bonus by token",
    "suppresses placeholders",
]
Names = Literal[
    "estimators",
    "losses",
    "modes",
    "reward_managers",
    "data_sources",
    "tool_formats",
    "sync_routes",
    "inference_engines",
    "engines",
    "exporters",
    "batch_operations",
]
# What only some stacks have. One that has none of it gets no case for it.
Feature = Literal[
    "own sampler",
    "inference server",
    "resumes rollouts",
    "expert routing",
    "distillation",
    "reward model",
    "agent loops",
    "asynchronous trainer",
    "sequence parallelism",
    "NPU patches",
    "synced reference",
    "sampling in parts",
]

Method = Literal["advantage", "loss", "sampling"]


class Offers(TypedDict, total=False):
    estimators: list[str]
    losses: list[str]
    modes: list[str]  # Of aggregating a loss over tokens.
    reward_managers: list[str]
    data_sources: list[str]  # Those with a built-in scorer.
    tool_formats: list[str]
    sync_routes: list[str]  # `colocated`, and `apart` for a sampler on devices of its own.
    inference_engines: list[str]
    engines: list[str]  # The real ones on which the adapter can run the stack: `vllm` and `megatron`.
    installed: dict[str, str]  # The version of each of those that the interpreter has. The worker fills it in.
    exporters: list[str]  # `saver`, and `merger` for a tool that is run on a checkpoint.
    batch_operations: list[str]  # Each is a batch type, a dot and an operation.
    features: list[Feature]
    options: Settings  # Those of estimators and losses that the stack has, with their defaults.
    traits: list[Trait]
    conventions: Conventions
    lacks: list[str]  # Entrypoints and architectures, for which the quick tier takes others.
    trainers: list[str]  # Any on which `train` runs a generated job with the keys of SFT, on one rank or two.
    recipes: dict[str, str]  # Launch scripts, from name to path.
    pinned_recipes: list[str]  # Those of them that are rlconform's own.
    devices: int  # How many accelerators are visible. The worker fills it in.
    added: list[str]  # The estimators and losses that `--external-lib` registered.
    whole_runs: bool  # Whether the adapter has `train`. The worker fills it in.
    entrypoint: str  # A project's own, which stands in the place of `v0`.
    registered: list[str]  # The estimators and losses that its import added.
    own: list[Method]  # Those that the project has changed on purpose.
    unreachable: dict[str, str]  # For any key above that could not be found out, why.


class _Identity(TypedDict):
    name: str
    offers: Offers


class Description(_Identity, total=False):
    version: str
    path: str
    folders: list[str]  # That, and the packages and modules of a project around it.
    trainers: list[str]  # The project's own that are not judged: entrypoints, or else classes as `module:Class`.
    config: str  # Whether an update takes config keys: `verl` if they are the stack's own, or `translated`.
    stand_ins: list[str]
    capabilities: Settings  # What the adapter found that the checkout can do, for `doctor`.
    python: str
    python_version: str
    device_name: str
    default_precision: dict[str, str]  # Of the device's products and convolutions: "full" or "reduced".
    libraries: dict[str, str]
    kernels: list[str]  # The packages of kernels that are installed, whether or not the worker hides them.
    environment: str  # A digest of what is installed.
    network: bool  # Whether the stack can reach the host's.


def not_judged(trainers: Sequence[str]) -> str:
    """What a user is told of the `trainers` of a description."""
    if not trainers:
        return ""
    first, more = trainers[0], f", nor {len(trainers) - 1} more" if trainers[1:] else ""
    if ":" in first:
        return f"The source's own trainer {first} was not judged{more}: name what starts it with --entrypoint MODULE."
    return f"The source's own entrypoint {first} was not judged{more}: pass --entrypoint {first}."
