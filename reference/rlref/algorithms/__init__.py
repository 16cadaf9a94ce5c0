"""Advantage estimators and losses, under the names that they have in verl's `core_algos`."""

from rlref.algorithms.advantages import (
    ADV_ESTIMATOR_REGISTRY,
    compute_advantage,
    get_adv_estimator_fn,
    register_adv_est,
)
from rlref.algorithms.aggregation import LOSS_AGG_MODES, agg_loss
from rlref.algorithms.correction import compute_rollout_is_weights, compute_rollout_rejection_mask
from rlref.algorithms.kl import KL_ESTIMATORS, apply_kl_penalty, get_kl_controller, kl_penalty
from rlref.algorithms.losses import (
    compute_value_loss,
    entropy_from_logits,
    logprobs_from_logits,
    ppo_loss,
    sft_loss,
    value_loss,
)
from rlref.algorithms.policy_losses import POLICY_LOSS_REGISTRY, get_policy_loss_fn, register_policy_loss

__all__ = [
    "ADV_ESTIMATOR_REGISTRY",
    "KL_ESTIMATORS",
    "LOSS_AGG_MODES",
    "POLICY_LOSS_REGISTRY",
    "agg_loss",
    "apply_kl_penalty",
    "compute_advantage",
    "compute_rollout_is_weights",
    "compute_rollout_rejection_mask",
    "compute_value_loss",
    "entropy_from_logits",
    "get_adv_estimator_fn",
    "get_kl_controller",
    "get_policy_loss_fn",
    "kl_penalty",
    "logprobs_from_logits",
    "ppo_loss",
    "register_adv_est",
    "register_policy_loss",
    "sft_loss",
    "value_loss",
]
