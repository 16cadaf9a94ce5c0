"""Correcting for a sampler whose probabilities are not the trainer's."""

import math
from collections.abc import Callable
from statistics import fmean
from typing import Any

from rlconform.protocol.maths import ImportanceWeights, RejectionMask
from rlconform.rules.shared.batches import live, mask_of, spread
from rlconform.testing import Backend, cases, expect, rule
from rlconform.testing.tolerances import FLOAT32

GUIDE = "verl's guide to rollout correction"
SHAPES = ["111", "101", "1", "1111", "11"]
# Of the trainer's probability over the sampler's. No statistic of them is near a bound below.
LOG_RATIOS = [[0.25, 1.0, -0.5], [-0.25, -0.5], [0.125], [0.375, 0.375, 0.375, 0.25], [-1.5, -0.125]]
EQUAL = [[0.0] * len(row) for row in LOG_RATIOS]


def tensors(log_ratios: list[list[float]]) -> dict[str, Any]:
    """The two differ much at the masked places."""
    old = spread(SHAPES, [[value - 2 for value in row] for row in log_ratios], -9.0)
    return {"old_log_probs": old, "rollout_log_probs": [[-2.0] * len(row) for row in old], "mask": mask_of(SHAPES)}


WEIGHTINGS: dict[str, dict[str, Any]] = {
    "normalised": {"rollout_is_threshold": 2.0, "rollout_is_batch_normalize": True},
    "two-bounds": {"rollout_is_threshold": "0.5_2.0"},
}


@rule("loss.weight-options", source=f"{GUIDE}; IcePop, arXiv:2510.18855")
@cases(level=("token", "sequence"), option=WEIGHTINGS)
def weight_options(backend: Backend, level: str, option: str) -> None:
    """Normalised weights have a mean of 1. With two bounds, a weight outside them is 0. Equal policies give 1.

    The mean is over tokens or over sequences, as the weights are. The wrong one rescales the learning rate.
    """
    options = {"rollout_is": level, **WEIGHTINGS[option]}
    for log_ratios in (LOG_RATIOS, EQUAL):
        ratios = [[math.exp(sum(row) if level == "sequence" else value) for value in row] for row in log_ratios]
        if option == "two-bounds":
            right = [[ratio if 0.5 <= ratio <= 2 else 0.0 for ratio in row] for row in ratios]
        else:
            mean = fmean(min(ratio, 2.0) for row in ratios for ratio in (row[:1] if level == "sequence" else row))
            right = [[min(ratio, 2.0) / mean for ratio in row] for row in ratios]
        seen = backend.call(ImportanceWeights(options=options, **tensors(log_ratios)))
        expect("weights", live(SHAPES, seen["weights"]), right, FLOAT32)


DIVERGENCES: dict[str, Callable[[float], float]] = {
    "k1": lambda x: -x,
    "k2": lambda x: x * x / 2,
    "k3": lambda x: math.exp(x) - 1 - x,
}
LEVELS: dict[str, Callable[[list[float]], float]] = {"seq_sum": sum, "seq_mean": fmean, "seq_max": max}
CRITERIA = [
    f"{level}_{name}" for level in ("token", *LEVELS) for name in DIVERGENCES if (level, name) != ("seq_max", "k1")
]


def _passes(criterion: str, row: list[float]) -> list[bool]:
    level, _, name = criterion.rpartition("_")
    distances = [DIVERGENCES[name](value) for value in row]
    if level != "token":
        distances = [LEVELS[level](distances)] * len(row)
    return [0.5 <= math.exp(distance) <= 2 if name == "k1" else distance <= 0.2 for distance in distances]


@rule("loss.rejection", source=GUIDE)
@cases(criteria=[*CRITERIA, "token_k1,seq_mean_k2"])
def rejection(backend: Backend, criteria: str) -> None:
    """A token stays in the loss if it, or its sequence, meets each criterion. Equal policies lose none.

    Masked places count for nothing, and are never let back in.
    """
    names = criteria.split(",")
    thresholds = ",".join("0.5_2.0" if name.endswith("k1") else "0.2" for name in names)
    for log_ratios in (LOG_RATIOS, EQUAL):
        kept = [
            [int(all(bits)) for bits in zip(*(_passes(name, row) for name in names), strict=True)] for row in log_ratios
        ]
        options = {"rollout_rs": criteria, "rollout_rs_threshold": thresholds}
        expect("mask", backend.call(RejectionMask(options=options, **tensors(log_ratios))), spread(SHAPES, kept, 0))
