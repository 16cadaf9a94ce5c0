"""Estimates of KL(π ‖ π_ref) from sampled tokens (Schulman, "Approximating KL Divergence", 2020), and their weight."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from rlref.algorithms.masked import check_shapes, live, masked_mean, widened
from rlref.registry import Registry

# Each takes log π - log π_ref.
KL_ESTIMATORS: Registry[Callable[[Tensor], Tensor]] = Registry("KL estimator")


@KL_ESTIMATORS.register("kl", "k1")
def k1(log_ratio: Tensor) -> Tensor:
    return log_ratio


@KL_ESTIMATORS.register("abs")
def absolute(log_ratio: Tensor) -> Tensor:
    return log_ratio.abs()


@KL_ESTIMATORS.register("mse", "k2")
def k2(log_ratio: Tensor) -> Tensor:
    return log_ratio.square() / 2


@KL_ESTIMATORS.register("low_var_kl", "k3")
def k3(log_ratio: Tensor) -> Tensor:
    """r - 1 - log r, with r = π_ref / π. As in verl it stops at 10, so that one rare token cannot own the batch."""
    log_r = (-log_ratio).clamp(max=20)
    return (log_r.expm1() - log_r).clamp(max=10)


def _with_gradient_of_k2(estimator: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """The `+` form. Of these, only k2's expected gradient is the gradient of the KL."""
    return lambda log_ratio: estimator(log_ratio).detach() + (k2(log_ratio) - k2(log_ratio).detach())


KL_ESTIMATORS.update({f"{name}+": _with_gradient_of_k2(estimator) for name, estimator in KL_ESTIMATORS.items()})


def kl_penalty(logprob: Tensor, ref_logprob: Tensor, kl_penalty: str) -> Tensor:
    return KL_ESTIMATORS[kl_penalty](widened(logprob) - widened(ref_logprob))


@dataclass
class FixedKLController:
    value: float

    def update(self, current_kl: float, n_steps: int) -> None:
        pass


@dataclass
class AdaptiveKLController(FixedKLController):
    """Steers the KL to `target`, over about `horizon` responses. Ziegler et al., arXiv:1909.08593."""

    target: float
    horizon: int

    def update(self, current_kl: float, n_steps: int) -> None:
        error = min(max(current_kl / self.target - 1, -0.2), 0.2)
        self.value *= 1 + error * n_steps / self.horizon


def get_kl_controller(kl_ctrl: Any) -> FixedKLController:
    if kl_ctrl.type == "adaptive":
        return AdaptiveKLController(kl_ctrl.kl_coef, kl_ctrl.target_kl, kl_ctrl.horizon)
    return FixedKLController(kl_ctrl.kl_coef)


def apply_kl_penalty(batch: dict[str, Any], kl_ctrl: FixedKLController, name: str = "kl") -> dict[str, float]:
    """Set the batch's rewards to its scores minus β KL, and then let the controller adapt β. Returns the metrics."""
    mask, scores, beta = batch["response_mask"], batch["token_level_scores"], kl_ctrl.value
    check_shapes(
        mask, token_level_scores=scores, old_log_probs=batch["old_log_probs"], ref_log_prob=batch["ref_log_prob"]
    )
    kl = kl_penalty(batch["old_log_probs"], batch["ref_log_prob"], name)
    batch["token_level_rewards"] = live(scores - beta * kl, mask)
    current_kl = masked_mean(kl, mask, -1).mean().item()
    kl_ctrl.update(current_kl, len(mask))
    return {"actor/reward_kl_penalty": current_kl, "actor/reward_kl_penalty_coeff": beta}
