"""Operations on small tensors: advantages and losses."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypedDict

from rlconform.protocol.conventions import Conventions
from rlconform.protocol.request import Mask, PerToken, Request, Rows, Settings
from rlconform.protocol.shapes import Malformed, Shape

PerResponse = Annotated[Rows, Shape("rows")]  # A row may end where its response does.


class _Advantages(TypedDict):
    advantages: PerResponse


class Advantages(_Advantages, total=False):
    returns: PerResponse
    changed: list[str]
    kl: float | None
    kl_coef: float | None


@dataclass(frozen=True, kw_only=True)
class Advantage(Request[Advantages]):
    """Run an estimator. `route` is `function` (with the stack's config), `keywords` (without), or a trainer's name.

    `baselines` are the greedy responses' rewards. `changed` names the inputs that a direct call overwrote. A trainer
    reports the `kl` that it took from the rewards, and its next `kl_coef`. The option `whiten_advantages` whitens
    any estimator's result over the batch.
    """

    name: str
    options: Settings
    route: str
    mask: Mask
    rewards: PerToken
    lengths: Annotated[list[int], Shape("rows")]
    groups: Annotated[list[Any], Shape("rows")]
    values: PerToken
    baselines: Annotated[list[float], Shape("rows")]
    old_log_probs: PerToken
    ref_log_probs: Rows | None = None
    dtype: str = "float32"
    mask_dtype: str = "int64"
    container: Literal["array", "list", "tensor", "tensors"] = "array"

    def in_usual_layout(self, answer: Advantages, conventions: Conventions) -> Advantages:
        for rows in (answer["advantages"], answer.get("returns", [])):
            for row, length in zip(rows, self.lengths, strict=False):
                if conventions["advantages"] == "by response":
                    if len(row) != 1:
                        raise Malformed(f"a row has {len(row)} advantages, and the adapter declares one by response")
                    row *= len(self.mask[0])
                elif conventions["alignment"] == "right" and length:
                    row[:] = row[-length:] + row[:-length]
        return answer

    def check(self, answer: Advantages) -> None:
        for field, rows in (("advantages", answer["advantages"]), ("returns", answer.get("returns", []))):
            for index, (row, length) in enumerate(zip(rows, self.lengths, strict=False)):
                if len(row) < length:
                    raise Malformed(f"`advantage.{field}[{index}]` has {len(row)} tokens, and should have {length}")


class Loss(TypedDict):
    loss: float
    gradient: PerToken


class LossWithMetrics(Loss, total=False):
    metrics: Settings | None


@dataclass(frozen=True, kw_only=True)
class PolicyLoss(Request[LossWithMetrics]):
    """A policy loss, and its gradient by `log_probs`. For a micro-batch, `whole` has the sizes of the whole batch."""

    name: str
    mode: str
    options: Settings
    mask: Mask
    log_probs: PerToken
    old_log_probs: PerToken
    advantages: PerToken
    weights: Rows | None = None
    whole: dict[str, int] | None = None
    dtype: str = "float32"


@dataclass(frozen=True, kw_only=True)
class Aggregate(Request[Loss]):
    """Reduce a loss for each token to one number, with its gradient by `values`."""

    mode: str
    mask: Mask
    values: PerToken
    whole: dict[str, int]


class ClippedLoss(Loss, total=False):
    clipped: float


@dataclass(frozen=True, kw_only=True)
class ValueLoss(Request[ClippedLoss]):
    """The critic's loss, its gradient by `predictions`, and the share of tokens that were clipped."""

    mode: str
    cliprange: float
    mask: Mask
    predictions: PerToken
    old_values: PerToken
    returns: PerToken


class Divergence(TypedDict):
    kl: PerToken
    gradient: PerToken


@dataclass(frozen=True, kw_only=True)
class Kl(Request[Divergence]):
    """A KL estimator for each token, and the gradient of its sum by `log_probs`."""

    name: str
    log_probs: PerToken
    ref_log_probs: PerToken


@dataclass(frozen=True, kw_only=True)
class KlController(Request[Annotated[list[float], Shape("updates")]]):
    """The KL's coefficient after each update, which is a measured KL and a number of samples."""

    options: Settings
    updates: Annotated[list[tuple[float, int]], Shape("updates")]


class PerPosition(TypedDict):
    values: Annotated[list[float], Shape("positions")]
    gradient: Annotated[Rows, Shape("positions", "logits")]


@dataclass(frozen=True, kw_only=True)
class FromLogits(Request[PerPosition]):
    """The labels' `log_probs` or the `entropy`, and the gradient of their sum by `logits`."""

    name: str
    logits: Annotated[Rows, Shape("positions", "logits")]
    labels: Annotated[list[int], Shape("positions")]
    dtype: str


class Weights(TypedDict):
    weights: PerToken
    requires_grad: bool


@dataclass(frozen=True, kw_only=True)
class ImportanceWeights(Request[Weights]):
    """The weights that correct for a sampler whose probabilities are not the trainer's."""

    options: Settings
    mask: Mask
    old_log_probs: PerToken
    rollout_log_probs: PerToken


@dataclass(frozen=True, kw_only=True)
class RejectionMask(Request[Mask]):
    """The tokens that stay in the loss, without those on which the sampler and the trainer differ too much."""

    options: Settings
    mask: Mask
    old_log_probs: PerToken
    rollout_log_probs: PerToken


class Setting(TypedDict):
    value: Any
    default: Any


@dataclass(frozen=True, kw_only=True)
class OwnSettings(Request[dict[str, Setting]]):
    """The stack's own keys under which it computes the `estimator` or the `loss` of this name, where not the default.

    No rule asks for them. They are for the table of how stacks differ.
    """

    kind: Literal["estimator", "loss"]
    name: str
    mode: str = "token-mean"
