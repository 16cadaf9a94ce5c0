"""What a worker says of its stack when it starts."""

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
    "exporters",
    "batch_operations",
]
# What only some stacks have. One that has none of it gets no case for it.
Feature = Literal[
    "own sampler",
    "resumes rollouts",
    "expert routing",
    "distillation",
    "reward model",
    "agent loops",
    "asynchronous trainer",
    "synced reference",
    "sampling in parts",
]


class Offers(TypedDict, total=False):
    estimators: list[str]
    losses: list[str]
    modes: list[str]  # Of aggregating a loss over tokens.
    reward_managers: list[str]
    data_sources: list[str]  # Those with a built-in scorer.
    tool_formats: list[str]
    sync_routes: list[str]  # `colocated`, and `apart` for a sampler on devices of its own.
    inference_engines: list[str]
    exporters: list[str]  # `saver`, and `merger` for a tool that is run on a checkpoint.
    batch_operations: list[str]  # Each is a batch type, a dot and an operation.
    features: list[Feature]
    options: Settings  # Those of estimators and losses that the stack has, with their defaults.
    traits: list[Trait]
    conventions: Conventions
    lacks: list[str]  # Entrypoints and architectures, for which the quick tier takes others.
    recipes: dict[str, str]  # Launch scripts, from name to path.
    pinned_recipes: list[str]  # Those of them that are rlconform's own.
    devices: int  # How many accelerators are visible. The worker fills it in.
    added: list[str]  # The estimators and losses that `--external-lib` registered.
    whole_runs: bool  # Whether the adapter has `train`. The worker fills it in.
    unreachable: dict[str, str]  # For any key above that could not be found out, why.


class _Identity(TypedDict):
    name: str
    offers: Offers


class Description(_Identity, total=False):
    version: str
    path: str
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
