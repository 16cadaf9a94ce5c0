"""The adapter of OpenRLHF. Its own actors, trainers and datasets run in this process, on a stand-in for DeepSpeed."""

from rlconform.backends.openrlhf.data import Data
from rlconform.backends.openrlhf.maths import ESTIMATORS, Maths
from rlconform.backends.openrlhf.stack import LOSSES
from rlconform.backends.openrlhf.updates import Updates
from rlconform.protocol import NotAdapted
from rlconform.protocol.conventions import Conventions
from rlconform.protocol.offers import Description, Offers
from rlconform.standins import StandIn, imports
from rlconform.standins.host import stand_in_for_the_host
from rlconform.standins.isolation import hide_packages

DEEPSPEED = StandIn("DeepSpeed", "an engine that accumulates, averages and clips gradients")


class OpenRLHFAdapter(Maths, Updates, Data):
    name = package = "openrlhf"
    conventions = Conventions(
        groups="by position",
        rewards="by response",
        epsilon=1e-9,
        whitening="biased",
        score_clamp=10.0,
        kl_in_reward="after the baseline",
        kl_clamps=dict.fromkeys(("k1", "k2", "k3"), 10.0),
        gspo_gradient="by sequence",
        kl_mode="token-mean",
        entropy_mode="token-mean",
        value_bias=False,
    )

    def describe(self) -> Description:
        if self.device != "cpu":
            raise NotAdapted("the openrlhf adapter runs only on the CPU")
        from rlconform.backends.openrlhf import deepspeed

        hide_packages(["deepspeed"])
        imports.MODULES["deepspeed"] = deepspeed.MODULE
        DEEPSPEED.use()
        stand_in_for_the_host(self.device, self.package)
        return super().describe() | {"config": "translated"}

    def offers(self) -> Offers:
        clips = {"clip_ratio": 0.2, "clip_ratio_low": None, "clip_ratio_high": None, "clip_ratio_c": 3.0}
        own = [name for name in self.choices("algo.advantage.estimator") if name not in ESTIMATORS.values()]
        return {
            "estimators": [name for name in (*ESTIMATORS, *own) if name != "dr_grpo"],
            "losses": [
                *LOSSES,
                *(name for name in self.choices("actor.policy_loss_type") if name not in LOSSES.values()),
            ],
            "modes": self.choices("actor.loss_agg_mode"),
            "options": {"gamma": 1.0, "lam": 1.0, "norm_adv_by_std_in_grpo": True, **clips},
            "tool_formats": [],
            "conventions": self.conventions,
            "lacks": ["v1"],
        }
