"""The record: what a job did, in words that assume no stack. Any part may be absent."""

from typing import Any, Literal, TypedDict

from rlconform.protocol.conventions import Conventions
from rlconform.protocol.offers import Method
from rlconform.protocol.request import Settings

FORMAT = 1
# In the folder of a real run's record: that, the recorder's options, and what stopped the recorder.
RECORD, OPTIONS, TROUBLE = "record.json", "hook/options.json", "trouble.txt"
TOKENS = 500_000  # That a real run's record keeps, over all its steps.

Dtype = Literal["float32", "bfloat16", "float16"]


class JobSettings(TypedDict, total=False):
    """Those that decide a job's results."""

    role: Literal["actor", "critic", "sft"]  # What `updates` train. Without it, the actor.
    dtype: Dtype
    temperature: float
    lora: bool
    suppresses_placeholders: bool
    conventions: Conventions
    own: list[Method]  # Those that need not follow the usual formula.
    real_sampler: bool  # Present if no script gave the samples.
    sync_dtype: Literal["bfloat16"]  # Present if the sampler's weights are rounded to it on their way.
    old_policy: Literal["trainer", "sampler"]  # Whose log-probabilities `old_log_probs` are.
    rejects_tokens: bool  # Whether a correction may take sampled tokens out of the mask.
    group_size: int
    estimator: str
    estimator_options: Settings
    loss: Settings  # As in an `update` request. Absent where a correction changes the loss.
    mini_batch_size: int  # In rows.
    micro_batch_size: int
    max_grad_norm: float
    learning_rate: float  # Absent where a warm-up starts from 0.
    real_run: bool  # Present if the model and the rewards are a user's. The rest are only in such a record.
    sampler_dtype: Dtype
    top_p: float
    top_k: int
    raw_log_probs: bool  # Whether the sampler is set to report those from before the temperature.
    inexact_sampler: bool  # Whether it is quantised, or has penalties.
    inexact_trainer: bool  # Whether it follows the sampler in that.
    truncates_in_training: bool  # Whether the trainer too takes its log-probabilities after top-p and top-k.
    may_be_stale: bool  # Whether it may lag behind the trainer.
    other_reference: bool  # Whether the reference policy is another than the first.
    one_update: bool  # Whether a batch has only one.
    global_mean: bool  # Whether the loss is a mean over the whole mini-batch, and is reported as that.
    max_prompt_length: int
    max_response_length: int


class _Tokens(TypedDict):
    prompt: list[int]
    response: list[int]
    mask: list[int]


class Row(_Tokens, total=False):
    """A row of the batch that was trained on, without padding. Each list of floats runs over the whole response."""

    group: int
    text: str  # Of its question, in the data.
    images: list[Any]
    reward: float  # What it earned.
    scores: list[float]
    rewards: list[float]  # The scores, less any KL penalty.
    advantages: list[float]
    returns: list[float]
    values: list[float]
    weights: list[float]  # Importance weights.
    old_log_probs: list[float]
    ref_log_probs: list[float]
    rollout_log_probs: list[float]
    teacher: Any


class SamplerAnswer(TypedDict):
    """One answer of the sampler."""

    context: list[int]
    ids: list[int]
    log_probs: list[float]


class WeightUpdate(TypedDict, total=False):
    gradient: float  # Its norm, after clipping.
    projections: list[float]  # Of that gradient, as `rlconform.oracles.probes` takes them.
    move: float  # The norm of the change in the weights.
    loss: float  # As the stack reported it.
    reported_norm: float


class RecordedStep(TypedDict, total=False):
    """The last three are checkpoint folders, each of which should hold the policy with which the step began."""

    number: int
    rows: list[Row]  # In the trainer's order.
    partial: bool  # Whether those are only some of the batch's groups.
    updates: list[WeightUpdate]
    metrics: dict[str, float]
    weights: str  # The trainer's.
    export: str
    sampler_weights: list[str | None]  # Each that it held when it was asked. Null while it slept.


class RecordedStack(TypedDict, total=False):
    name: str
    version: str
    device: str
    libraries: dict[str, str]


class Record(TypedDict, total=False):
    format: int
    stack: RecordedStack  # No law reads this or the next. They say which known faults a real run may meet.
    config: Settings  # By the stack's own keys.
    settings: JobSettings
    model: str  # The checkpoint that the job started from.
    samples: list[SamplerAnswer]
    steps: list[RecordedStep]
