"""Requests are in verl's terms. This translates them into a stack's own, and into a record's."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, cast

from rlconform.protocol import Unsupported
from rlconform.protocol.maths import Setting
from rlconform.protocol.record import JobSettings
from rlconform.protocol.request import Rows, Settings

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
        "lora": bool(value_of(f"{MODEL}.lora_rank")),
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


def under(section: str, values: Mapping[str, Any]) -> Settings:
    return {f"{section}.{key}": value for key, value in values.items()}


def translated(settings: Mapping[str, Any], names: Mapping[str, str | None]) -> Settings:
    """Under the stack's `names`. One that is None needs no setting there. A key that is not in them gets no verdict."""
    for key in settings:
        if key not in names:
            raise Unsupported(f"the stack has nothing like `{key}`")
    return {name: value for key, value in settings.items() if (name := names[key])}


def chosen(name: str, choices: Mapping[str, Any]) -> Any:
    if name not in choices:
        raise Unsupported(f"the stack has no {name}")
    return choices[name]


def off_default(settings: Settings, default_of: Callable[[str], Any]) -> dict[str, Setting]:
    pairs = {key: Setting(value=value, default=default_of(key)) for key, value in settings.items() if value is not None}
    return {key: pair for key, pair in pairs.items() if pair["value"] != pair["default"]}


def has_vision(model: str) -> bool:
    return Path(model, "preprocessor_config.json").exists()


def require_first_trainer(entrypoint: str) -> None:
    """For a stack with one RL trainer, which then `lacks` v1."""
    if entrypoint not in ("v0", "sft"):
        raise Unsupported(f"the stack has one RL trainer, which is judged as v0, and no {entrypoint}")


def require_well_formed(rewards: Rows, lengths: list[int], groups: list[Any]) -> None:
    """For a stack that builds its batch from its samples."""
    if len(groups) != len(lengths) or any(len(row) < length for row, length in zip(rewards, lengths, strict=True)):
        raise Unsupported("the stack builds its own batch, which cannot have a wrong shape")
