"""TransformerEngine's Adam. With torch's own, which counts steps for each parameter, Megatron cannot resume."""

from typing import Any

import torch

from rlconform.standins import StandIn

PASSES_BLAME = True

ADAM = StandIn("fused Adam", "plain torch, with its layout of the state")


class FusedAdam(torch.optim.Optimizer):
    def __init__(self, params: Any, lr: float, weight_decay: float, betas: Any, eps: float, **_: Any) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "betas": betas, "eps": eps})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in (group for group in self.param_groups if group["params"]):
            group["step"], (first, second) = group.get("step", 0) + 1, group["betas"]
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                state = self.state[weight]
                mean = state.setdefault("exp_avg", torch.zeros_like(weight)).lerp_(weight.grad, 1 - first)
                square = state.setdefault("exp_avg_sq", torch.zeros_like(weight)).lerp_(weight.grad**2, 1 - second)
                size = (square / (1 - second ** group["step"])).sqrt() + group["eps"]
                weight -= group["lr"] * (mean / (1 - first ** group["step"]) / size + group["weight_decay"] * weight)


def replace_fused_adam() -> None:
    from megatron.core import optimizer

    ADAM.install(optimizer, Adam=FusedAdam, USING_PYTORCH_OPTIMIZER=False)
    ADAM.install(optimizer.distrib_optimizer, Adam=FusedAdam, HAVE_APEX_OR_TE=True, USING_APEX_OPTIMIZER=True)
