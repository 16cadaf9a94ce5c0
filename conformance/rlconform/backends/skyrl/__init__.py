"""The adapter of SkyRL's trainer and its FSDP workers, which run in this process."""

from typing import Any

from rlconform.backends.skyrl.data import Data
from rlconform.backends.skyrl.maths import Maths
from rlconform.backends.skyrl.stack import ESTIMATORS, LOSSES, MODES
from rlconform.backends.skyrl.updates import Updates
from rlconform.protocol import NotAdapted
from rlconform.protocol.conventions import Conventions
from rlconform.protocol.offers import Description, Offers
from rlconform.standins.host import stand_in_for_the_host

NO_POLICY_LOSSES = ("cross_entropy", "regular")  # SFT's, and `dual_clip` without its second bound.


class SkyRLAdapter(Maths, Updates, Data):
    name = package = "skyrl"
    conventions = Conventions(
        groups="by id",
        rewards="by token",
        alignment="right",
        epsilon=1e-6,
        batch_whitening="biased",
        kl_mode="seq-mean-token-mean",
        entropy_mode="token-mean",
        value_bias=False,
    )

    def describe(self) -> Description:
        if self.device != "cpu":
            raise NotAdapted("the skyrl adapter runs only on the CPU")
        stand_in_for_the_host(self.device, self.package)
        return super().describe() | {"config": "translated"}

    def offers(self) -> Offers:
        from skyrl.backends.skyrl_train.utils.ppo_utils import AdvantageEstimatorRegistry, PolicyLossRegistry

        def named(registry: Any, ours: dict[str, str]) -> list[str]:
            back = {own: name for name, own in ours.items()}
            return [back.get(name, str(name)) for name in registry.list_available() if name not in NO_POLICY_LOSSES]

        clips = {"clip_ratio": 0.2, "clip_ratio_low": None, "clip_ratio_high": None, "clip_ratio_c": 3.0}
        of_estimators = {"gamma": 1.0, "lam": 1.0, "norm_adv_by_std_in_grpo": True, "whiten_advantages": False}
        return {
            "estimators": named(AdvantageEstimatorRegistry, ESTIMATORS),
            "losses": named(PolicyLossRegistry, LOSSES),
            "modes": list(MODES),
            "options": {**of_estimators, **clips, "tau_pos": 1.0, "tau_neg": 1.05, "loss_scale_factor": None},
            "tool_formats": [],
            "conventions": self.conventions,
            "lacks": ["v1"],
        }
