"""From the keys of verl's config, in which requests are written, to the settings of a record."""

from collections.abc import Callable
from typing import Any, cast

from rlconform.protocol.record import JobSettings
from rlconform.protocol.request import Settings

ACTOR, ROLLOUT, MODEL = (f"actor_rollout_ref.{name}" for name in ("actor", "rollout", "model"))
LOSS_KEYS = ["policy_loss.loss_mode", "loss_agg_mode", "loss_scale_factor", "entropy_coeff", "tau_pos", "tau_neg"]
LOSS_KEYS += ["use_kl_loss", "kl_loss_coef", "kl_loss_type"]


def job_settings(value_of: Callable[[str], Any]) -> JobSettings:
    """`value_of` gives None for a key that the job does not have. No clip is read: a first update is on-policy."""

    def present(section: str, *names: str) -> Settings:
        return {name: value for name in names if (value := value_of(f"{section}.{name}")) is not None}

    correction = present("algorithm.rollout_correction", "rollout_is", "rollout_rs", "bypass_mode")
    warm_up = present(f"{ACTOR}.optim", "lr_warmup_steps", "lr_warmup_steps_ratio")
    loss = present(ROLLOUT, "temperature") | present(ACTOR, *LOSS_KEYS)
    size = value_of(f"{ROLLOUT}.n") or 1
    settings: Any = present(ROLLOUT, "temperature") | {
        "lora": bool(value_of(f"{MODEL}.lora_rank") or value_of(f"{MODEL}.lora.rank")),
        "old_policy": "sampler" if correction.get("bypass_mode") else "trainer",
        "rejects_tokens": bool(correction.get("rollout_rs")),
        "group_size": size,
        "estimator": value_of("algorithm.adv_estimator"),
        "estimator_options": present("algorithm", "gamma", "lam", "norm_adv_by_std_in_grpo"),
        "loss": None if any(correction.values()) else loss,
        "mini_batch_size": value_of(f"{ACTOR}.ppo_mini_batch_size") * size,
        "micro_batch_size": value_of(f"{ACTOR}.ppo_micro_batch_size_per_gpu"),
        "max_grad_norm": value_of(f"{ACTOR}.optim.clip_grad"),
        "learning_rate": None if any(value > 0 for value in warm_up.values()) else value_of(f"{ACTOR}.optim.lr"),
    }
    return cast(JobSettings, {key: value for key, value in settings.items() if value is not None})
