"""The keys of verl's config that the parameters of a case stand for."""

from typing import Any

from rlconform.protocol.request import Settings

ACTOR, ROLLOUT = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"
KEYS = {
    "estimator": "algorithm.adv_estimator",
    "loss": f"{ACTOR}.policy_loss.loss_mode",
    "mode": f"{ACTOR}.loss_agg_mode",
    "name": f"{ACTOR}.kl_loss_type",
    "kl": "algorithm.kl_penalty",
    "controller": "algorithm.kl_ctrl.type",
    "manager": "reward.reward_manager.name",
    "format": f"{ROLLOUT}.multi_turn.format",
    "engine": f"{ROLLOUT}.name",
}
# Those whose values are not the key's own.
SWITCHES: dict[tuple[str, str], tuple[str, Any]] = {
    ("entrypoint", "v0"): ("trainer.use_v1", False),
    ("entrypoint", "v1"): ("trainer.use_v1", True),
    ("layout", "packed"): ("actor_rollout_ref.model.use_remove_padding", True),
    ("layout", "padded"): ("actor_rollout_ref.model.use_remove_padding", False),
    ("option", "no-std"): ("algorithm.norm_adv_by_std_in_grpo", False),
}
WITH_OTHER_MEANINGS = ("update.distillation", "update.critic", "update.ranks", "update.sft", "loss.value")


def as_settings(rule: str, params: dict[str, list[str]]) -> Settings:
    """A list stands for any of its values. A parameter that is no setting is left out."""
    settings: Settings = {}
    for name, values in params.items():
        if name in KEYS and rule not in WITH_OTHER_MEANINGS:
            settings[KEYS[name]] = values if len(values) > 1 else values[0]
        elif len(values) == 1 and (name, values[0]) in SWITCHES:
            key, value = SWITCHES[name, values[0]]
            settings[key] = value
    return settings
