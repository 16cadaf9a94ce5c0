"""Operations on what a stack does before it loads weights: its config, its tokenizers and its device."""

from dataclasses import dataclass
from typing import Any, TypedDict

from rlconform.protocol.request import Request, Settings
from rlconform.protocol.shapes import Malformed

ALL_VISIBLE = "0,1,2,3,4,5,6,7"  # On a simulated host.


@dataclass(frozen=True, kw_only=True)
class Configure(Request[Settings]):
    """Set values in config sections by a `route` (`command`, `yaml` or `dataclass`), and read `keys` back by section.

    A section is null if the stack builds no object for it. `lacking` may list the dotted keys that the stack lacks.
    """

    route: str
    sections: dict[str, Settings]
    keys: dict[str, list[str]]

    def check(self, answer: Settings) -> None:
        for section in self.keys:
            if not isinstance(answer.get(section, ""), dict | None):
                raise Malformed(f"`configure.{section}` should be a mapping or null")


@dataclass(frozen=True, kw_only=True)
class Launch(Request[Any]):
    """Start an entrypoint from a command line, and return where training would begin."""

    entrypoint: str
    model: str
    command: list[str]


class Held(TypedDict):
    """From `rlconform.oracles.loading.observe`."""

    tokenizer: Settings | None
    processor: Settings | None
    prompt: str | None


class DatasetArguments(TypedDict):
    files: Any
    max_samples: int | None


class _Wiring(TypedDict):
    parts: dict[str, Held]


class Wiring(_Wiring, total=False):
    folders: dict[str, str | None]
    datasets: list[DatasetArguments]
    use_fast: list[bool | None]
    read: dict[str, Settings]


@dataclass(frozen=True, kw_only=True)
class Wire(Request[Wiring]):
    """Start an entrypoint with these model and data settings, and report what each of its parts was given.

    A `subclass` of the model's config is to `add_token`, or to set `use_fast`. `read` names attributes of each part.
    The answer also has the `folders` that each part loaded, and what was passed to `AutoProcessor` as `use_fast`.
    """

    entrypoint: str
    model: Settings
    data: Settings | None = None
    subclass: Settings | None = None
    read: tuple[str, ...] = ()


class _Builder(TypedDict):
    classes: list[str]
    multimodal: bool


class Builder(_Builder, total=False):
    family: str


@dataclass(frozen=True, kw_only=True)
class ChooseBuilder(Request[Builder]):
    """The token builder for a checkpoint of this type and `name`. `processor` is `multimodal`, `text` or `none`."""

    model_type: str | None
    processor: str
    family: str = "auto"
    name: str = ""
    log_level: str = "WARNING"


class _Composed(TypedDict):
    values: Settings


class Composed(_Composed, total=False):
    unread: list[str]
    changed: list[str]
    entrypoint: str | None
    own: bool
    secrets: list[str]  # The values of such keys in the config, so that no report shows them.


@dataclass(frozen=True, kw_only=True)
class ComposeCommand(Request[Composed]):
    """Compose a script's command line, read `keys` from the config, and name the keys that nothing reads.

    `file` has the module, if that is the user's `own`. For `check`, the answer also says which of the keys are
    `changed` from their defaults, and which kind of `entrypoint` the module is, if any. That also gives the job's
    working `folder`, and the `environment` that its script exports.
    """

    module: str
    arguments: list[str]
    keys: tuple[str, ...]
    file: str | None = None
    folder: str | None = None
    environment: dict[str, str] | None = None


class Placement(TypedDict):
    device: str
    resources: list[str] | None


@dataclass(frozen=True, kw_only=True)
class Place(Request[Placement]):
    """The device that an entrypoint takes on a simulated `host`, and the resources that it asks of its scheduler."""

    entrypoint: str
    model: str
    host: str
    visible: str = ALL_VISIBLE


@dataclass(frozen=True, kw_only=True)
class DeviceIndex(Request[int]):
    """The index that a worker gives torch, when its scheduler has `assigned` it one of the `visible` devices."""

    host: str
    visible: str
    assigned: str
    narrowed: bool


@dataclass(frozen=True, kw_only=True)
class UnreadSchemaKeys(Request[list[str]]):
    """The keys that the stack declares in a section of an entrypoint's config, and that nothing in its code reads."""

    entrypoint: str
    section: str
