"""Policy losses, under verl's names. Each is written as its paper's objective for one token, which is maximised."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rlref.algorithms.aggregation import agg_loss
from rlref.algorithms.masked import check_shapes, live, masked_mean
from rlref.registry import Registry

PolicyLoss = Callable[..., tuple[Tensor, dict[str, float]]]

POLICY_LOSS_REGISTRY: Registry[PolicyLoss] = Registry("policy loss")
register_policy_loss = POLICY_LOSS_REGISTRY.register
get_policy_loss_fn = POLICY_LOSS_REGISTRY.__getitem__

MAX_LOG_RATIO = 20.0  # Keeps the exponential, and so the gradient, finite.


@dataclass(frozen=True)
class Tokens:
    """Each is [rows, tokens] in at least float32, and zero where masked."""

    log_prob: Tensor
    log_ratio: Tensor  # Of the policy to the one that sampled.
    advantage: Tensor
    mask: Tensor

    def mean_of_response(self, values: Tensor) -> Tensor:
        return masked_mean(values, self.mask, -1)[:, None].expand_as(values)


# The objective, and where each clip is in force, under the name of the metric that counts it.
Objective = tuple[Tensor, dict[str, Tensor]]


def policy_loss(name: str, per_response: bool = False) -> Callable[[Callable[[Tokens, Any], Objective]], PolicyLoss]:
    """Register an objective with verl's signature. One that is `per_response` always weighs responses equally."""

    def register(objective: Callable[[Tokens, Any], Objective]) -> PolicyLoss:
        def loss(
            old_log_prob: Tensor,
            log_prob: Tensor,
            advantages: Tensor,
            response_mask: Tensor,
            loss_agg_mode: str = "token-mean",
            config: Any = None,
            rollout_is_weights: Tensor | None = None,
        ) -> tuple[Tensor, dict[str, float]]:
            mask, weights = response_mask.bool(), rollout_is_weights
            check_shapes(mask, old_log_prob=old_log_prob, log_prob=log_prob, advantages=advantages, weights=weights)
            log_prob = live(log_prob, mask)
            tokens = Tokens(log_prob, log_prob - live(old_log_prob, mask), live(advantages, mask), mask)
            gain, clips = objective(tokens, config)
            if weights is not None:
                weights = live(weights.detach(), mask)
                # GMPO has one term a response, and so takes the geometric mean of the weights as it does of the ratios.
                gain = gain * (tokens.mean_of_response(weights.log()).exp() if name == "geo_mean" else weights)
            mode = "seq-mean-token-mean" if per_response else loss_agg_mode
            watched = {"ppo_kl": -tokens.log_ratio, **clips}
            metrics = {f"actor/{key}": masked_mean(values, mask).item() for key, values in watched.items()}
            return agg_loss(-gain, mask, mode, **config.global_batch_info), metrics

        loss.__name__, loss.__doc__ = objective.__name__, objective.__doc__
        return register_policy_loss(name)(loss)

    return register


def _ratio(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()


def _clip_range(config: Any) -> tuple[float, float]:
    """How far below and above 1 a ratio may go. DAPO (arXiv:2503.14476) sets the two apart."""
    low, high = config.clip_ratio_low, config.clip_ratio_high
    return config.clip_ratio if low is None else low, config.clip_ratio if high is None else high


def _pessimistic(ratio: Tensor, advantage: Tensor, config: Any) -> Objective:
    low, high = _clip_range(config)
    free, bounded = ratio * advantage, ratio.clamp(1 - low, 1 + high) * advantage
    return torch.minimum(free, bounded), {"pg_clipfrac": bounded < free}


@policy_loss("vanilla")
def compute_policy_loss_vanilla(tokens: Tokens, config: Any) -> Objective:
    """min(ρA, clip(ρ)A), and at least cA where A < 0.

    Schulman et al., arXiv:1707.06347; Ye et al., arXiv:1912.09729.
    """
    gain, clips = _pessimistic(_ratio(tokens.log_ratio), tokens.advantage, config)
    floor = config.clip_ratio_c * tokens.advantage
    floored = (tokens.advantage < 0) & (gain < floor)
    return torch.where(floored, floor, gain), {**clips, "pg_clipfrac_lower": floored}


@policy_loss("gspo")
def compute_policy_loss_gspo(tokens: Tokens, config: Any) -> Objective:
    """PPO's clip on the response's geometric-mean ratio, in the GSPO-token form. Zheng et al., arXiv:2507.18071."""
    of_response = tokens.mean_of_response(tokens.log_ratio).detach()
    return _pessimistic(_ratio(of_response + (tokens.log_prob - tokens.log_prob.detach())), tokens.advantage, config)


@policy_loss("cispo")
def compute_policy_loss_cispo(tokens: Tokens, config: Any) -> Objective:
    """stop_gradient(clip(ρ)) A log π, so that a clipped token keeps its gradient. MiniMax, arXiv:2506.13585."""
    low, high = _clip_range(config)
    ratio = _ratio(tokens.log_ratio).detach()
    weight = ratio.clamp(1 - low, 1 + high)
    return weight * tokens.advantage * tokens.log_prob, {"pg_clipfrac": weight != ratio}


@policy_loss("sapo", per_response=True)
def compute_policy_loss_sapo(tokens: Tokens, config: Any) -> Objective:
    """4 / τ * sigmoid(τ(ρ - 1)) A: a soft clip, whose τ depends on the sign of A. Gao et al., arXiv:2511.20347."""
    tau = torch.where(tokens.advantage > 0, config.tau_pos, config.tau_neg)
    return 4 / tau * torch.sigmoid(tau * (_ratio(tokens.log_ratio) - 1)) * tokens.advantage, {}


@policy_loss("geo_mean", per_response=True)
def compute_policy_loss_geo_mean(tokens: Tokens, config: Any) -> Objective:
    """A times the geometric mean of the ratios, each clipped in log space. Zhao et al., arXiv:2507.20673."""
    low, high = _clip_range(config)
    sign = tokens.advantage.sign()
    pessimistic = sign * torch.minimum(sign * tokens.log_ratio, sign * tokens.log_ratio.clamp(-low, high))
    return _ratio(tokens.mean_of_response(pessimistic)) * tokens.mean_of_response(tokens.advantage), {}


@policy_loss("gpg")
def compute_policy_loss_gpg(tokens: Tokens, config: Any) -> Objective:
    """A log π: the plain policy gradient. Chu et al., arXiv:2504.02546."""
    return tokens.advantage * tokens.log_prob, {}
