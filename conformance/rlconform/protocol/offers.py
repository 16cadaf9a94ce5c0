"""What a worker says of its stack when it starts."""

from typing import Literal, TypedDict

from rlconform.protocol.request import Settings

# Sound choices that the rules then allow for.
Trait = Literal[
    "one reward a response",
    "no observations",
    "no importance weights",
    "no entropy bonus",
    "entropy bonus by token",
    "suppresses placeholders",
]
Names = Literal["estimators", "losses", "modes"]


class Offers(TypedDict, total=False):
    estimators: list[str]
    losses: list[str]
    modes: list[str]  # Of aggregating a loss over tokens.
    options: Settings  # Those of estimators and losses that the stack has, with their defaults.
    traits: list[Trait]
    lacks: list[str]  # Entrypoints and architectures, for which the quick tier takes others.
    recipes: dict[str, str]  # Launch scripts, from name to path.
    pinned_recipes: list[str]  # Those of them that are rlconform's own.
    devices: int  # How many accelerators are visible. The worker fills it in.
    unreachable: dict[str, str]  # For any key above that could not be found out, why.


class _Identity(TypedDict):
    name: str
    offers: Offers


class Description(_Identity, total=False):
    version: str
    path: str
    stand_ins: list[str]
    python: str
    python_version: str
    device_name: str
    default_precision: dict[str, str]  # Of the device's products and convolutions: "full" or "reduced".
    libraries: dict[str, str]
    environment: str  # A digest of what is installed.
