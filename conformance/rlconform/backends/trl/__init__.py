"""The adapter of TRL's GRPO, RLOO and SFT trainers. They have no critic, and one reward for each response.

Its other trainers get only generated jobs.
"""

from rlconform.backends.trl.arguments import Arguments
from rlconform.backends.trl.jobs import Jobs
from rlconform.backends.trl.kinds import Kind, trainer_classes
from rlconform.backends.trl.maths import Maths
from rlconform.backends.trl.settings import LOSS_TYPES
from rlconform.backends.trl.startup import Startup
from rlconform.backends.trl.tokens import RESPONSE_TEMPLATES, Tokens
from rlconform.backends.trl.updates import Updates
from rlconform.protocol import NotAdapted
from rlconform.protocol.conventions import Conventions
from rlconform.protocol.offers import Description, Offers
from rlconform.standins.speedups import load_a_model


class TRLAdapter(Maths, Updates, Tokens, Jobs, Startup, Arguments):
    name, package = "trl", "trl"
    is_stateless = True
    conventions = Conventions(
        groups="by position",
        rewards="by response",
        advantages="by response",
        epsilon=1e-4,
        batch_whitening="unbiased by response",
        kl_clamps={},
        cispo_clip="above",
        gspo_gradient="by sequence",
        kl_mode=None,
        entropy_mode="token-mean",
        rloo_mode="seq-mean-token-sum",
        weight_decay="matrices",
    )

    def describe(self) -> Description:
        return super().describe() | {"config": "translated"}

    def warm_up(self) -> None:
        load_a_model()
        for name in trainer_classes():
            Kind.named(name)

    def offers(self) -> Offers:
        if self.device != "cpu":
            raise NotAdapted("the trl adapter runs only on the CPU")
        clips = {"clip_ratio": 0.2, "clip_ratio_low": None, "clip_ratio_high": None, "clip_ratio_c": 3.0}
        others = {"tau_pos": 1.0, "tau_neg": 1.05, "loss_scale_factor": None, "top_entropy_quantile": 1.0}
        return {
            "estimators": ["rloo", "grpo"],
            "losses": ["vanilla", "gspo", "sapo", "cispo", "vespo"],
            "modes": list(LOSS_TYPES),
            "options": {"norm_adv_by_std_in_grpo": True, "whiten_advantages": False, **clips, **others},
            "tool_formats": list(RESPONSE_TEMPLATES),
            "sync_routes": ["colocated"],
            "inference_engines": [],
            "data_sources": [],
            "features": ["own sampler", "synced reference", "sampling in parts"],
            "conventions": self.conventions,
            "lacks": ["v1"],
            "trainers": list(trainer_classes()),
        }
