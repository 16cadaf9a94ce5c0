"""Operations that train. `rlconform.backends.watch.Watch` observes them, and writes their answers."""

from dataclasses import dataclass
from typing import Annotated, Any, TypedDict

from rlconform.protocol.request import Request, Rows, Settings
from rlconform.protocol.shapes import Malformed, Shape
from rlconform.protocol.tokens import StoredRows

PROJECTIONS = 4


class _Sample(TypedDict):
    prompt: list[int]
    response: list[int]
    mask: list[int]
    images: list[Any]


class Teacher(TypedDict):
    """For each token of the prompt and the response but the first: that token, or the teacher's likeliest ones."""

    ids: list[list[int]]
    log_probs: Rows


class Sample(_Sample, total=False):
    """The lists have a value for each token whose mask is 1. They take the place of what the step itself computed."""

    teacher: Teacher
    old_log_probs: list[float]
    ref_log_probs: list[float]
    advantages: list[float]
    weights: list[float]
    old_values: list[float]
    returns: list[float]


class _Updated(TypedDict):
    gradient: list[float]


class Updated(_Updated, total=False):
    scores: dict[str, Annotated[Rows, Shape("samples")] | None] | None
    loss: float | None
    reported_norm: float | None
    metrics: dict[str, float]  # The terms of the loss, as the stack logs them.
    largest_pass: int
    beside_the_weights: Any  # Any tensor on the weights' device, for the report.


@dataclass(frozen=True, kw_only=True)
class Update(Request[Updated]):
    """One update of the `actor`, the `critic` or `sft`, in micro-batches of a `size` or of so many `tokens`.

    `scores` has the `log_probs` and `entropy`, or the `values`, from before it. `gradient` is a norm and four
    projections, and `largest_pass` counts tokens. `config` has further keys, by their whole names. A split may also
    say how many samples are `sampled` at once, and a setting `top_entropy_quantile` which share of tokens is trained.
    `engines` are real ones that it runs on, or `flash_attn` or `torch_npu`, for which a CPU has stand-ins.
    """

    role: str
    entrypoint: str
    model: str
    samples: Annotated[list[Sample], Shape("samples")]
    settings: Settings
    split: dict[str, int]
    packed: bool
    dtype: str
    ranks: int
    config: Settings | None = None
    engines: list[str] | None = None

    def check(self, answer: Updated) -> None:
        if len(answer["gradient"]) != 1 + PROJECTIONS:
            raise Malformed(f"`update.gradient` should have a norm and {PROJECTIONS} projections")


class Move(TypedDict):
    gradient: float
    move: float


class _Step(TypedDict):
    step: int
    score: float | None
    actor: list[Move]
    critic: list[Move]


class Step(_Step, total=False):
    prompts: list[str]


class _Trained(TypedDict):
    steps: list[Step]


class Trained(_Trained, total=False):
    validated: list[int]
    validation_score: float | None
    checkpoints: list[int]
    sampling: list[Settings] | None
    metrics: dict[str, float]  # The last value of each that was logged.


@dataclass(frozen=True, kw_only=True)
class Train(Request[Trained]):
    """A whole run in `folder`, which resumes from what is there. The sampler gives each prompt its `samples`.

    The run may be killed after so many steps, or its disk be full after so many updates. A synced reference moves
    towards the policy every `actor_rollout_ref.ref.sync_steps`. The last three fields are as in `run_job`.
    """

    entrypoint: str
    model: str
    folder: str
    config: Settings
    samples: dict[str, list[list[int]]]
    log_prob: float
    validation: bool
    killed_after: int | None = None
    disk_full_after: int | None = None
    engines: list[str] | None = None
    ranks: int = 1
    files: list[StoredRows] | None = None
    plug_ins: list[str] | None = None
    apart: bool = False
