"""On-policy distillation, through the real engine, from a teacher whose answers are scripted."""

from dataclasses import replace
from typing import Any

from rlconform.rules.shared.offered import BOTH, default_trainer, with_feature
from rlconform.rules.update.experiment import Experiment, Setup, check_gradient
from rlconform.rules.update.speed import OPTIONS, is_refused, with_options
from rlconform.testing import Backend, Oracle, Workspace, cases, rule

# Each has every key that decides the loss.
PLAIN = {
    "loss_mode": "k3",
    "topk": 3,
    "use_task_rewards": False,
    "use_policy_gradient": False,
    "distillation_loss_coef": 0.5,
}
LOSSES: dict[str, dict[str, Any]] = {
    "k3": PLAIN,
    "k3-with-rewards": PLAIN | {"use_task_rewards": True},
    "k1-by-policy-gradient": PLAIN | {"loss_mode": "k1", "use_policy_gradient": True},
    "top-k": PLAIN | {"loss_mode": "forward_kl_topk"},
    "top-k-with-rewards": PLAIN | {"loss_mode": "forward_kl_topk", "use_task_rewards": True},
}
DISTILS = with_feature("distillation")


@rule("update.distillation", source="Agarwal et al., arXiv:2306.13649, and a plain forward and backward pass")
@cases(DISTILS, entrypoint=default_trainer, loss=["top-k-with-rewards"], speedup=["packing"])
@cases(DISTILS, entrypoint=BOTH, loss=LOSSES, speedup=("none", "packing"), tier="full")
@cases(
    DISTILS, entrypoint=["v1"], loss=("k3", "top-k"), speedup=("fused-kernels", "token-budget", "fsdp2"), tier="full"
)
@cases(
    DISTILS,
    entrypoint=["v1"],
    loss=["top-k"],
    speedup=["packing+fused-kernels", "packing+bucketed-lengths"],
    tier="full",
)
def distillation(backend: Backend, oracle: Oracle, files: Workspace, entrypoint: str, loss: str, speedup: str) -> None:
    """A distillation loss and its gradient are the formula's on the whole mini-batch, with each token's own teacher.

    The teacher's answers cover the prompt too, and are shifted by one. An option for speed may refuse the loss.
    """
    names = [] if speedup == "none" else speedup.split("+")
    plain = Setup(entrypoint=entrypoint, terms="policy")
    experiment = Experiment(backend, oracle, files, with_options(replace(plain, distillation=LOSSES[loss]), names))
    if not names or not is_refused(experiment, plain, "|".join(OPTIONS[name][1] for name in names)):
        check_gradient(experiment)
