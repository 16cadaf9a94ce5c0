"""What holds between the metrics of a real run. A log may have only three decimals."""

import math
from collections.abc import Iterator

from rlconform.errors import Deviation
from rlconform.laws.explanations import place_of
from rlconform.laws.metrics import DEFINITIONS
from rlconform.protocol import Unsupported
from rlconform.protocol.record import Record, RecordedStep
from rlconform.testing import Oracle, law
from rlconform.testing.tolerances import CLIPPED_BY_ROUNDING, LOGGED, MEAN_LOG_RATIO

NEEDS = ["settings.real_run", "metrics"]
ON_POLICY = "In a batch's first update, the policy is the old one"
LOSSES = ("critic/score/mean", "critic/advantages/mean", "critic/vf_loss", "actor/pg_loss", "train/loss")


def _values(record: Record, *names: str) -> Iterator[tuple[RecordedStep, list[float]]]:
    """Of the steps that have them all."""
    steps = [step for step in record["steps"] if all(name in step["metrics"] for name in names)]
    if not steps:
        raise Unsupported(f"the run has no metric {' with '.join(names)}")
    return ((step, [step["metrics"][name] for name in names]) for step in steps)


def _broken(step: RecordedStep, metric: str, reason: str, expected: str) -> Deviation:
    return Deviation(
        reason, expected, f"{step['metrics'][metric]:.4g} in {metric}", place_of(step) | {"metric": metric}
    )


def _require_one_update(record: Record) -> None:
    settings = record["settings"]
    if not settings["one_update"] or settings.get("old_policy") == "sampler":
        raise Unsupported("a batch has several updates, or the sampler's old log-probabilities")


def _expect_finite(record: Record, what: str, *names: str) -> None:
    logged = [(step, name) for step in record["steps"] for name in names if name in step["metrics"]]
    if not logged:
        raise Unsupported(f"the run has no {what} among its metrics")
    for step, name in logged:
        if not math.isfinite(step["metrics"][name]):
            raise _broken(step, name, f"a {what} is not finite", "a number")


@law("law.finite", needs=NEEDS, source="Arithmetic", harm="ruins")
def finite(record: Record, oracle: Oracle) -> None:
    """A step's scores, advantages and losses are finite.

    A stack skips such an update, or takes it and loses its weights.
    """
    _expect_finite(record, "loss or score", *LOSSES)


@law("law.finite-gradient", needs=NEEDS, source="Arithmetic", level="should")
def finite_gradient(record: Record, oracle: Oracle) -> None:
    """A step's gradient is finite.

    A stack skips such an update. In float16, that happens now and then by design.
    """
    _expect_finite(record, "gradient", "actor/grad_norm", "critic/grad_norm", "train/grad_norm")


@law("law.first-ratio", needs=[*NEEDS, "settings.one_update"], source=ON_POLICY)
def first_ratio(record: Record, oracle: Oracle) -> None:
    """With one update a batch, `ppo_kl` and the clipped share are 0.

    Otherwise the actor scores its samples in one way and trains on them in another, as with dropout.
    """
    _require_one_update(record)
    usual_clips = record["settings"].get("loss", {}).get("policy_loss.loss_mode", "vanilla") == "vanilla"
    reason = "a batch's only update is not on-policy"
    for step, (kl, clipped) in _values(record, "actor/ppo_kl", "actor/pg_clipfrac"):
        if abs(kl) > MEAN_LOG_RATIO:
            raise _broken(step, "actor/ppo_kl", reason, "0")
        if usual_clips and clipped > CLIPPED_BY_ROUNDING and "loss" in record["settings"]:
            raise _broken(step, "actor/pg_clipfrac", reason, "0")


@law("law.first-loss", needs=[*NEEDS, "settings.one_update"], source=ON_POLICY, methods=("loss",))
def first_loss(record: Record, oracle: Oracle) -> None:
    """With one update a batch and `token-mean`, PPO's loss is minus the mean advantage.

    Otherwise it has other tokens or other weights than the batch's.
    """
    _require_one_update(record)
    loss = record["settings"].get("loss", {})
    usual = (loss.get("policy_loss.loss_mode"), loss.get("loss_agg_mode")) == ("vanilla", "token-mean")
    if not (usual and record["settings"].get("global_mean")):
        raise Unsupported("the job's loss is not PPO's, as a mean over all of a batch's tokens")
    names = ("actor/pg_loss", *(f"critic/advantages/{name}" for name in ("mean", "max", "min")))
    for step, (seen, mean, most, least) in _values(record, *names):
        if abs(seen + mean) > LOGGED + MEAN_LOG_RATIO * max(most, -least):
            raise _broken(step, names[0], "the policy loss is not minus the mean advantage", f"{-mean:.4g}")


@law(
    "law.advantage-bound",
    needs=[*NEEDS, "settings.estimator", "settings.group_size"],
    source="Samuelson's inequality",
    methods=("advantage",),
)
def advantage_bound(record: Record, oracle: Oracle) -> None:
    """In groups of n, a normalised GRPO advantage is at most (n - 1) / sqrt(n) in size.

    A larger one comes from a larger group, such as one that mixes prompts.
    """
    settings, size = record["settings"], record["settings"]["group_size"]
    normalised = settings.get("estimator_options", {}).get("norm_adv_by_std_in_grpo", True)
    if settings["estimator"] not in ("grpo", "grpo_vectorized") or not normalised or size < 2:
        raise Unsupported("the job's advantages are not normalised within groups")
    bound, names = (size - 1) / math.sqrt(size), ("critic/advantages/max", "critic/advantages/min")
    for step, values in _values(record, *names):
        for name in (name for name, value in zip(names, values, strict=True) if abs(value) > bound + LOGGED):
            raise _broken(step, name, f"an advantage is larger than a group of {size} allows", f"±{bound:.4g} at most")


@law("law.first-kl", needs=[*NEEDS, "settings.other_reference"], source="The reference policy has the first weights")
def first_kl(record: Record, oracle: Oracle) -> None:
    """Before the first update, the KL to the reference policy is 0.

    Otherwise that has other weights, or scores in another way, and the KL pulls the policy elsewhere.
    """
    settings = record["settings"]
    step = next((step for step in record["steps"] if step["number"] == 1), record["steps"][0])  # 0 may only validate.
    is_a_mean = "sum" not in settings.get("loss", {"loss_agg_mode": "sum"}).get("loss_agg_mode", "")
    in_the_loss = ["actor/kl_loss"] if is_a_mean and settings.get("one_update") else []
    names = [name for name in ("actor/reward_kl_penalty", "critic/kl", *in_the_loss) if name in step["metrics"]]
    if settings["other_reference"] or step["number"] > 1 or not names:
        raise Unsupported("the run has no mean KL from before its first update")
    for name in names:
        if abs(step["metrics"][name]) > 2 * MEAN_LOG_RATIO:  # `abs` does not average rounding away.
            raise _broken(step, name, "the reference policy differs from the first weights", "0")


@law("law.cut-offs", needs=[*NEEDS, "settings.max_response_length"], source=DEFINITIONS, harm="misleads")
def cut_offs(record: Record, oracle: Oracle) -> None:
    """If a share of the rows is cut off, the longest is at the limit.

    People raise a limit by that share, and pay for it.
    """
    limits = {part: record["settings"].get(f"max_{part}_length", 0) for part in ("response", "prompt")}
    for step, _ in _values(record, "response_length/clip_ratio", "response_length/max"):
        for part, limit in limits.items():
            name, longest = f"{part}_length/clip_ratio", step["metrics"].get(f"{part}_length/max", math.inf)
            if step["metrics"].get(name, 0) > 0 and longest < limit:  # type: ignore[operator]
                reason = "rows count as cut off, though none is at the limit"
                raise _broken(step, name, reason, f"0, as the longest has {longest:g} of {limit} tokens")
