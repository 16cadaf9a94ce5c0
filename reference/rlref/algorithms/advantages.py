"""Advantage estimators."""

from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from rlref.registry import Registry

ADV_ESTIMATOR_REGISTRY: Registry[Callable[..., tuple[Tensor, Tensor]]] = Registry("advantage estimator")


@ADV_ESTIMATOR_REGISTRY.register("rloo")
def compute_rloo_outcome_advantage(
    token_level_rewards: Tensor, response_mask: Tensor, index: Sequence[Hashable]
) -> tuple[Tensor, Tensor]:
    """Each reward minus the mean of the other samples for its prompt (Ahmadian et al., 2024)."""
    scores = token_level_rewards.sum(-1)
    others = torch.tensor([[a == b for b in index] for a in index], dtype=scores.dtype).fill_diagonal_(0)
    advantages = (scores - others @ scores / others.sum(-1).clamp(min=1))[:, None] * response_mask
    return advantages, advantages
