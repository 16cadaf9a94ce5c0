"""Rollout correction, for a sampler whose probabilities μ are not the trainer's π. Here ρ is π / μ."""

from typing import Any

import torch
from torch import Tensor

from rlref.algorithms.masked import live, masked_mean
from rlref.algorithms.policy_losses import MAX_LOG_RATIO
from rlref.errors import ConfigError, suggest

# Estimators of the KL between the two, from log ρ. Schulman, joschu.net/blog/kl-approx.html.
DIVERGENCES = {"k1": lambda x: -x, "k2": lambda x: x.square() / 2, "k3": lambda x: x.exp() - 1 - x}
LEVELS = {
    "token": lambda values, mask: values,
    "seq_sum": lambda values, mask: values.sum(-1, keepdim=True),
    "seq_mean": lambda values, mask: masked_mean(values, mask, -1)[:, None],
    "seq_max": lambda values, mask: values.amax(-1, keepdim=True),
}
CRITERIA = [f"{level}_{name}" for level in LEVELS for name in DIVERGENCES if (level, name) != ("seq_max", "k1")]


def bounds(threshold: float | str, key: str) -> tuple[float | None, float]:
    """`2.0` is an upper bound, and `0.5_2.0` a lower and an upper one."""
    try:
        *lower, upper = map(float, str(threshold).split("_", 1))
    except ValueError:
        lower, upper = [], 0.0
    if not 0 < min([*lower, upper]) <= max([*lower, upper]) == upper:
        raise ConfigError(key, f"expected a number above 0, or two as in 0.5_2.0, got {threshold!r}.")
    return next(iter(lower), None), upper


def rejection_criteria(config: Any) -> list[tuple[str, str, float, float]]:
    """Each has a level, a divergence and its bounds. One threshold may serve all."""
    names = list(dict.fromkeys(name.strip() for name in (config.rollout_rs or "").split(",") if name.strip()))
    thresholds, key = str(config.rollout_rs_threshold).split(","), "rollout_rs_threshold"
    if names and len(thresholds) not in (1, len(names)):
        raise ConfigError(key, f"expected one threshold, or one for each of {', '.join(names)}.")
    criteria = []
    for name, threshold in zip(names, thresholds * len(names), strict=False):
        if name not in CRITERIA:
            raise ConfigError("rollout_rs", f"{name!r} is not a known value. {suggest(name, CRITERIA)}")
        (level, _, divergence), (lower, upper) = name.rpartition("_"), bounds(threshold, key)
        if divergence == "k1":
            criteria.append((level, divergence, *bounds(f"{lower or 1 / upper}_{upper}", key)))
        elif lower is None:
            criteria.append((level, divergence, -torch.inf, upper))
        else:
            raise ConfigError(key, f"{name} takes only an upper bound, not {threshold}.")
    return criteria  # type: ignore[return-value]


def compute_rollout_is_weights(
    old_log_prob: Tensor, rollout_log_prob: Tensor, response_mask: Tensor, config: Any
) -> Tensor:
    """min(ρ, threshold), by token or by sequence: truncated importance sampling (Ionides, 2008).

    With a lower bound too, a weight outside the two is 0, as in IcePop (arXiv:2510.18855).
    """
    log_ratio = live(old_log_prob.detach(), response_mask) - live(rollout_log_prob, response_mask)
    counted = response_mask.bool()
    if config.rollout_is == "sequence":
        log_ratio, counted = log_ratio.sum(-1, keepdim=True), counted.any(-1, keepdim=True)
    ratio = log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()
    lower, upper = bounds(config.rollout_is_threshold, "rollout_is_threshold")
    weights = ratio.clamp(max=upper) if lower is None else ratio * (ratio >= lower) * (ratio <= upper)
    if getattr(config, "rollout_is_batch_normalize", False) and (mean := masked_mean(weights, counted)) > 1e-8:
        weights = weights / mean
    return live(weights, response_mask)


def compute_rollout_rejection_mask(
    old_log_prob: Tensor, rollout_log_prob: Tensor, response_mask: Tensor, config: Any
) -> Tensor:
    """The tokens that pass every criterion. As in verl, the bounds of k1 hold for its exponential, which is 1 / ρ."""
    log_ratio = live(old_log_prob - rollout_log_prob, response_mask).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    kept = response_mask.bool()
    for level, divergence, lower, upper in rejection_criteria(config):
        distance = LEVELS[level](DIVERGENCES[divergence](log_ratio), response_mask)
        distance = distance.exp() if divergence == "k1" else distance
        kept = kept & (distance >= lower) & (distance <= upper)
    return kept
