"""The keys of verl's config that the parameters of cases stand for. A rule names those that its own do."""

from rlconform.protocol.settings import ACTOR, MODEL, ROLLOUT
from rlconform.testing.catalog import Keys

ESTIMATOR: Keys = {
    "estimator": "algorithm.adv_estimator",
    "option": ("algorithm.norm_adv_by_std_in_grpo", {"no-std": False}),
}
LOSS: Keys = {
    "loss": f"{ACTOR}.policy_loss.loss_mode",
    "mode": f"{ACTOR}.loss_agg_mode",
    "layout": (f"{MODEL}.use_remove_padding", {"packed": True, "padded": False}),
}
KL_LOSS: Keys = {"name": f"{ACTOR}.kl_loss_type"}
KL_IN_REWARD: Keys = {"kl": "algorithm.kl_penalty", "controller": "algorithm.kl_ctrl.type"}
MANAGER: Keys = {"manager": "reward.reward_manager.name"}
TOOL_FORMAT: Keys = {"format": f"{ROLLOUT}.multi_turn.format"}
ENGINE: Keys = {"engine": f"{ROLLOUT}.name"}
