"""From the keys of verl's config, in which requests are written, to the settings of a record."""

from collections.abc import Callable
from typing import Any, cast

from rlconform.protocol.record import JobSettings
from rlconform.protocol.request import Settings

ACTOR, ROLLOUT, MODEL = (f"actor_rollout_ref.{name}" for name in ("actor", "rollout", "model"))
MEGATRON_SECTIONS = (f"{ACTOR}.megatron", "actor_rollout_ref.ref.megatron", "critic.megatron")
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
        "loss": None if any(correction.values()) or value_of("distillation.enabled") else loss,
        "mini_batch_size": (value_of(f"{ACTOR}.ppo_mini_batch_size") or 0) * size or None,
        "micro_batch_size": value_of(f"{ACTOR}.ppo_micro_batch_size_per_gpu"),
        "max_grad_norm": value_of(f"{ACTOR}.optim.clip_grad"),
        "learning_rate": None if any(value > 0 for value in warm_up.values()) else value_of(f"{ACTOR}.optim.lr"),
    }
    return _known(settings)


def run_settings(value_of: Callable[[str], Any]) -> JobSettings:
    """Of a real run. Where a key does not prove a wider type than bfloat16, that is taken."""

    def narrow(*keys: str) -> str:
        return "float16" if "float16" in map(value_of, keys) else "bfloat16"

    settings, mode = job_settings(value_of), value_of(f"{ROLLOUT}.logprobs_mode") or "raw"
    may_be_stale = value_of("actor_rollout_ref.hybrid_engine") is False or bool(
        value_of("async_training.require_batches")
    )
    may_be_stale |= bool(value_of("trainer.use_v1")) and value_of("trainer.v1.trainer_mode") not in (None, "sync")
    batch, epochs = value_of("data.train_batch_size"), value_of(f"{ACTOR}.ppo_epochs")
    reference = value_of("actor_rollout_ref.ref.model.path") not in (None, value_of(f"{MODEL}.path"))
    penalises = value_of(f"{ROLLOUT}.repetition_penalty") not in (None, 1)
    trains_quantised = any(
        value_of(f"{of}.qat.enable") for of in (ROLLOUT, f"{ACTOR}.fsdp_config", f"{ACTOR}.megatron")
    )
    more = {
        "real_run": True,
        "real_sampler": True,
        "dtype": narrow(f"{ACTOR}.fsdp_config.dtype", f"{ACTOR}.megatron.dtype"),
        "sampler_dtype": narrow(f"{ROLLOUT}.dtype"),
        "raw_log_probs": value_of(f"{ROLLOUT}.name") == "vllm" and mode.startswith("raw"),
        "inexact_sampler": bool(value_of(f"{ROLLOUT}.quantization")) or penalises or trains_quantised,
        "inexact_trainer": trains_quantised,
        "may_be_stale": may_be_stale,
        "other_reference": reference or bool(value_of(f"{MODEL}.lora_adapter_path")),
        "one_update": batch and epochs == 1 and batch == value_of(f"{ACTOR}.ppo_mini_batch_size") and not may_be_stale,
        "global_mean": value_of("trainer.use_v1") is not None,  # It came with that trainer.
        "max_prompt_length": value_of("data.max_prompt_length"),
        "max_response_length": value_of(f"{ROLLOUT}.response_length") or value_of("data.max_response_length"),
    }
    return settings | _known(more | {name: value_of(f"{ROLLOUT}.{name}") for name in ("top_p", "top_k")})


def _known(settings: Settings) -> JobSettings:
    return cast(JobSettings, {key: value for key, value in settings.items() if value is not None})
