"""Advantage estimators, under verl's names and signatures.

Rewards, values and masks are [rows, tokens]. Each estimator returns the advantages and the returns, both zero where
the mask is. Observations, such as tool results, are masked: they earn no reward and take no step of the discount.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from rlref.algorithms.groups import Groups
from rlref.algorithms.inputs import named_inputs
from rlref.algorithms.masked import check_finite, check_shapes, discounted_sums, live, masked_whiten, widened
from rlref.errors import UsageError
from rlref.registry import Registry

Estimate = tuple[Tensor, Tensor]

ADV_ESTIMATOR_REGISTRY: Registry[Callable[..., Estimate]] = Registry("advantage estimator")
register_adv_est = ADV_ESTIMATOR_REGISTRY.register
get_adv_estimator_fn = ADV_ESTIMATOR_REGISTRY.__getitem__

EPSILON = 1e-6
ROWS_AT_ONCE = 128


@torch.no_grad()
def compute_advantage(batch: Mapping[str, Any], config: Any) -> Estimate:
    """Call `config.adv_estimator` with whatever it names among the batch's fields and the config's keys."""
    estimator = get_adv_estimator_fn(config.adv_estimator)
    return estimator(**named_inputs(estimator, {**vars(config), **config.custom, **batch, "config": config}))


class Outcomes:
    """Responses that are judged as a whole: the score of each, and its group."""

    @torch.no_grad()
    def __init__(self, token_level_rewards: Tensor, response_mask: Tensor, index: Any) -> None:
        check_shapes(response_mask, token_level_rewards=token_level_rewards)
        rewards = widened(token_level_rewards)
        # Allocating a batch costs more than a pass over it. So the products are small, and the mask becomes the result.
        self._mask = torch.empty_like(rewards)
        blocks = zip(*(tensor.split(ROWS_AT_ONCE) for tensor in (rewards, response_mask, self._mask)), strict=True)
        self.scores = torch.cat([(block * copy.copy_(mask)).sum(-1) for block, mask, copy in blocks])
        if not self.scores.isfinite().all():
            self.scores = _checked(rewards, response_mask).sum(-1)
        self.groups = Groups(index, self.scores)

    def on_tokens(self, advantages: Tensor) -> Estimate:
        spread = self._mask.mul_(advantages[:, None])
        return spread, spread


@torch.no_grad()
def _checked(values: Tensor, mask: Tensor, name: str = "token_level_rewards") -> Tensor:
    check_shapes(mask, **{name: values})
    values = live(values, mask)
    check_finite(name, values.sum(-1))
    return values


@register_adv_est("rloo", "rloo_vectorized")
def compute_rloo_outcome_advantage(
    token_level_rewards: Tensor,
    response_mask: Tensor,
    index: Any,
    epsilon: float = EPSILON,
    config: Any = None,
    **_: Any,
) -> Estimate:
    """A = r - the mean of the n - 1 other rewards = n / (n - 1) * (r - mean). Ahmadian et al., arXiv:2402.14740."""
    outcomes = Outcomes(token_level_rewards, response_mask, index)
    n = outcomes.groups.size
    return outcomes.on_tokens(n / (n - 1).clamp(min=1) * outcomes.groups.centred(outcomes.scores))


@register_adv_est("grpo", "grpo_vectorized")
def compute_grpo_outcome_advantage(
    token_level_rewards: Tensor,
    response_mask: Tensor,
    index: Any,
    epsilon: float = EPSILON,
    norm_adv_by_std_in_grpo: bool = True,
    config: Any = None,
) -> Estimate:
    """A = (r - mean) / std. Shao et al., arXiv:2402.03300. Without the division it is Dr. GRPO, arXiv:2503.20783."""
    outcomes = Outcomes(token_level_rewards, response_mask, index)
    scale = outcomes.groups.std(outcomes.scores) + epsilon if norm_adv_by_std_in_grpo else 1.0
    return outcomes.on_tokens(outcomes.groups.centred(outcomes.scores) / scale)


@register_adv_est("grpo_passk")
def compute_grpo_passk_outcome_advantage(
    token_level_rewards: Tensor,
    response_mask: Tensor,
    index: Any,
    epsilon: float = EPSILON,
    norm_adv_by_std_in_grpo: bool = True,
    config: Any = None,
    **_: Any,
) -> Estimate:
    """A = the group's best reward - the best without this response. Tang et al., arXiv:2503.19595."""
    outcomes = Outcomes(token_level_rewards, response_mask, index)
    groups, scores = outcomes.groups, outcomes.scores
    best = groups.max(scores)
    is_best = scores == best
    only_best = is_best & (groups.sum(is_best.to(scores.dtype)) == 1)
    runner_up = torch.where(groups.alone, 0.0, groups.max(torch.where(is_best, -torch.inf, scores)))
    normalise = norm_adv_by_std_in_grpo if config is None else config.norm_adv_by_std_in_grpo
    scale = groups.std(scores) + epsilon if normalise else 1.0
    return outcomes.on_tokens(torch.where(only_best, best - runner_up, 0.0) / scale)


@register_adv_est("opo")
def compute_opo_outcome_advantage(
    token_level_rewards: Tensor,
    response_mask: Tensor,
    index: Any,
    epsilon: float = EPSILON,
    config: Any = None,
    **_: Any,
) -> Estimate:
    """A = r - the group's mean reward, weighted by length. Hao et al., arXiv:2505.23585."""
    outcomes = Outcomes(token_level_rewards, response_mask, index)
    lengths = response_mask.bool().sum(-1).to(outcomes.scores.dtype)
    return outcomes.on_tokens(outcomes.groups.centred(outcomes.scores, weights=lengths))


@register_adv_est("gpg")
def compute_gpg_outcome_advantage(
    token_level_rewards: Tensor,
    response_mask: Tensor,
    index: Any,
    epsilon: float = EPSILON,
    f_norm: float = 1.0,
    alpha: float = 1.0,
    config: Any = None,
    **_: Any,
) -> Estimate:
    """A = B / (B - M) * (r - mean) / F, where M of the B responses lie in groups of equal rewards.

    Chu et al., arXiv:2504.02546. verl takes for M the responses whose reward is zero. Both ignore `alpha`.
    """
    outcomes = Outcomes(token_level_rewards, response_mask, index)
    centred = outcomes.groups.centred(outcomes.scores)
    informative = outcomes.groups.sum(centred.abs()) != 0
    return outcomes.on_tokens(len(centred) / informative.sum().clamp(min=1) * centred / f_norm)


@register_adv_est("reinforce_plus_plus_baseline")
def compute_reinforce_plus_plus_baseline_outcome_advantage(
    token_level_rewards: Tensor,
    response_mask: Tensor,
    index: Any,
    epsilon: float = EPSILON,
    config: Any = None,
    **_: Any,
) -> Estimate:
    """A = r - mean, whitened over all tokens of the batch. Hu et al., arXiv:2501.03262."""
    outcomes = Outcomes(token_level_rewards, response_mask, index)
    centred, _returns = outcomes.on_tokens(outcomes.groups.centred(outcomes.scores))
    advantages = masked_whiten(centred, response_mask)
    return advantages, advantages


@register_adv_est("reinforce_plus_plus")
def compute_reinforce_plus_plus_outcome_advantage(
    token_level_rewards: Tensor, response_mask: Tensor, config: Any = None, **_: Any
) -> Estimate:
    """A = the discounted return, whitened over all tokens of the batch. Hu et al., arXiv:2501.03262."""
    rewards = _checked(token_level_rewards, response_mask)
    returns = live(discounted_sums(rewards, response_mask, 1.0 if config is None else config.gamma), response_mask)
    return masked_whiten(returns, response_mask), returns


@register_adv_est("remax")
def compute_remax_outcome_advantage(
    token_level_rewards: Tensor, reward_baselines: Tensor, response_mask: Tensor, config: Any = None, **_: Any
) -> Estimate:
    """A = the return - the reward of the greedy response to the same prompt. Li et al., arXiv:2310.10505."""
    rewards = _checked(token_level_rewards, response_mask)
    if reward_baselines.shape != rewards.shape[:1]:
        raise UsageError(f"reward_baselines has shape {list(reward_baselines.shape)}. Give one value for each row.")
    check_finite("reward_baselines", reward_baselines)
    returns = live(discounted_sums(rewards, response_mask, 1.0), response_mask)
    return live(returns - reward_baselines[:, None], response_mask), returns


@register_adv_est("gae")
def compute_gae_advantage_return(
    token_level_rewards: Tensor, values: Tensor, response_mask: Tensor, gamma: float, lam: float
) -> Estimate:
    """A[t] = δ[t] + γλ A[t+1], with δ[t] = r[t] + γ V[t+1] - V[t], then whitened. Schulman et al., arXiv:1506.02438."""
    mask = response_mask.bool()
    rewards, values = _checked(token_level_rewards, mask), _checked(values, mask, "values")
    value_from_here = discounted_sums(values, mask, 0.0)  # At a masked token, that of the next live one.
    next_values = torch.nn.functional.pad(value_from_here[:, 1:], (0, 1))
    delta = rewards.add_(next_values, alpha=gamma).sub_(values)
    advantages = discounted_sums(delta, mask, gamma * lam).masked_fill_(~mask, 0.0)
    return masked_whiten(advantages, mask), advantages + values
