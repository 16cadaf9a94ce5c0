"""What the actor, the critic and SFT each minimise on a micro-batch.

`output` holds what the model gave for the response tokens, `batch` the other [rows, tokens] fields, and `whole` the
sizes of the whole mini-batch, which `agg_loss` divides by. A metric whose name ends in `loss` is a share of the whole.
"""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from rlref.algorithms.aggregation import agg_loss
from rlref.algorithms.inputs import LOSS_ARGUMENTS, named_inputs
from rlref.algorithms.kl import kl_penalty
from rlref.algorithms.masked import check_shapes, live, masked_mean, widened
from rlref.algorithms.policy_losses import get_policy_loss_fn

Fields = Mapping[str, Tensor]
Loss = tuple[Tensor, dict[str, float]]


def logprobs_from_logits(logits: Tensor, labels: Tensor) -> Tensor:
    return widened(logits).log_softmax(-1).gather(-1, labels[..., None]).squeeze(-1)


def entropy_from_logits(logits: Tensor) -> Tensor:
    """-Σ p log p, to which a token with a logit of -inf adds nothing."""
    log_p = widened(logits).log_softmax(-1).clamp(min=torch.finfo(torch.float32).min)
    return -(log_p.exp() * log_p).sum(-1)


def compute_value_loss(
    vpreds: Tensor,
    returns: Tensor,
    values: Tensor,
    response_mask: Tensor,
    cliprange_value: float,
    loss_agg_mode: str = "token-mean",
    **whole: Any,
) -> tuple[Tensor, Tensor]:
    """½ max((V - R)², (clip(V, V_old ± ε) - R)²), and the share of clipped tokens.

    Engstrom et al., arXiv:2005.12729.
    """
    check_shapes(response_mask, vpreds=vpreds, returns=returns, values=values)
    vpreds, returns, old = (live(tensor, response_mask) for tensor in (vpreds, returns, values))
    free = (vpreds - returns).square()
    bounded = (vpreds.clamp(old - cliprange_value, old + cliprange_value) - returns).square()
    loss = agg_loss(torch.maximum(free, bounded) / 2, response_mask, loss_agg_mode, **whole)
    return loss, masked_mean(bounded > free, response_mask)


def ppo_loss(config: Any, output: Fields, batch: Fields, whole: Mapping[str, Any], /, **custom: Any) -> Loss:
    """The policy loss, minus the entropy bonus, plus the KL to the reference policy."""
    config = copy.copy(config)
    config.global_batch_info = whole = {**whole, "loss_scale_factor": config.loss_scale_factor}
    mask, mode = batch["response_mask"], config.loss_agg_mode
    log_prob = live(output["log_probs"], mask)
    # Before the first update on a batch, the policy is the one that sampled it.
    old_log_prob = batch.get("old_log_probs", log_prob.detach())
    function = get_policy_loss_fn(config.policy_loss.loss_mode)
    more = named_inputs(function, {**custom, **batch, **output, "old_log_probs": old_log_prob}, LOSS_ARGUMENTS)
    loss, metrics = function(
        old_log_prob, log_prob, batch["advantages"], mask, mode, config, batch.get("rollout_is_weights"), **more
    )
    metrics = {**metrics, "actor/pg_loss": loss.item()}
    if config.entropy_coeff:
        entropy = agg_loss(output["entropy"], mask, mode, **whole)
        loss, metrics["actor/entropy_loss"] = loss - config.entropy_coeff * entropy, entropy.item()
    if config.use_kl_loss:
        kl = agg_loss(kl_penalty(log_prob, batch["ref_log_prob"], config.kl_loss_type), mask, mode, **whole)
        loss, metrics["actor/kl_loss"] = loss + config.kl_loss_coef * kl, kl.item()
    return loss, metrics


def value_loss(config: Any, output: Fields, batch: Fields, whole: Mapping[str, Any]) -> Loss:
    tensors = output["values"], batch["returns"], batch["values"], batch["response_mask"]
    loss, clipped = compute_value_loss(
        *tensors, config.cliprange_value, config.loss_agg_mode, loss_scale_factor=config.loss_scale_factor, **whole
    )
    return loss, {"critic/vf_loss": loss.item(), "critic/vf_clipfrac": clipped.item()}


def sft_loss(output: Fields, batch: Fields, whole: Mapping[str, Any]) -> Loss:
    """The mean of -log π over the trained tokens."""
    return agg_loss(-output["log_probs"], batch["response_mask"], "token-mean", **whole), {}
