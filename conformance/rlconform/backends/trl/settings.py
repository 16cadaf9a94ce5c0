"""The requests' settings, as the arguments of TRL's configs."""

from dataclasses import dataclass
from typing import Any

from rlconform.backends.keys import chosen, translated
from rlconform.backends.trl.kinds import Kind
from rlconform.protocol import Unsupported
from rlconform.protocol.request import Settings
from rlconform.protocol.settings import ACTOR, MODEL, ROLLOUT

OWN = "args"  # The section in which a generated job has the arguments under their own names.
LOSS_TYPES = {
    "token-mean": "dapo",
    "seq-mean-token-mean": "grpo",
    "seq-mean-token-sum": "luspo",
    "seq-mean-token-sum-norm": "dr_grpo",
}
ONE_MODE = {"sapo": "seq-mean-token-mean", "cispo": "token-mean", "vespo": "token-mean"}
SCHEDULES = {"constant": "constant_with_warmup", "cosine": "cosine_with_min_lr"}
OPTIMIZER = {"lr": "learning_rate", "weight_decay": "weight_decay", "clip_grad": "max_grad_norm"}
SAMPLER = {"n": "num_generations", "temperature": "temperature", "top_p": "top_p", "top_k": "top_k"}
FEW_SAMPLES = {"num_generations": 2, "max_completion_length": 8, "max_new_tokens": 8}
LORA = {"lora_rank": "r", "lora_alpha": "lora_alpha", "target_modules": "target_modules"}
LOSS_KEYS = ("clip_ratio", "clip_ratio_low", "clip_ratio_high", "clip_ratio_c", "tau_pos", "tau_neg")
PLAIN: dict[str, str | None] = {
    **{f"{ROLLOUT}.{key}": name for key, name in SAMPLER.items()},
    f"{ROLLOUT}.calculate_log_probs": None,
    f"{ROLLOUT}.multi_turn.max_user_turns": "max_tool_calling_iterations",
    f"{MODEL}.trust_remote_code": "trust_remote_code",
    f"{MODEL}.enable_gradient_checkpointing": "gradient_checkpointing",
    "actor_rollout_ref.ref.sync_steps": "ref_model_sync_steps",
    "algorithm.rollout_correction.rollout_is_threshold": "vllm_importance_sampling_clip_max",
    "data.max_prompt_length": None,
    "data.max_response_length": "max_completion_length",
    "data.apply_chat_template_kwargs": "chat_template_kwargs",
    "data.shuffle": "shuffle_dataset",
    "data.seed": "seed",
    "trainer.logger": None,
    "trainer.total_epochs": "num_train_epochs",
    "trainer.val_before_train": "eval_on_start",
    "trainer.max_ckpt_to_keep": "save_total_limit",
    "trainer.max_actor_ckpt_to_keep": "save_total_limit",
}


def section(keys: Settings, prefix: str, names: Any = None) -> Settings:
    """Take those under `prefix` out of `keys`, or only those of `names`."""
    found = [key.removeprefix(f"{prefix}.") for key in keys if key.startswith(f"{prefix}.")]
    return {name: keys.pop(f"{prefix}.{name}") for name in found if names is None or name in names}


def loss_arguments(name: str, mode: str, options: Settings) -> Settings:
    if ONE_MODE.get(name, mode) != mode:
        raise Unsupported(f"TRL's {name} has one way to aggregate")
    level = chosen(name, {"gspo": "sequence", "vanilla": "token", **dict.fromkeys(ONE_MODE, "token")})
    clip = options.get("clip_ratio", 0.2)
    high = options.get("clip_ratio_high") or clip
    return {
        "loss_type": name if name in ONE_MODE else chosen(mode, LOSS_TYPES),
        "importance_sampling_level": level,
        "epsilon": options.get("clip_ratio_low") or clip,
        "epsilon_high": 1 + high if name == "cispo" else high,
        "delta": options.get("clip_ratio_c", 3.0) if name == "vanilla" else None,
        "sapo_temperature_pos": options.get("tau_pos", 1.0),
        "sapo_temperature_neg": options.get("tau_neg", 1.05),
        "top_entropy_quantile": options.get("top_entropy_quantile", 1.0),
        "use_bias_correction_kl": False,
        "router_aux_loss_coef": 0.0,
        "vllm_importance_sampling_mode": "token_truncate",
    }


def lora_config(settings: Settings) -> Any:
    import peft

    if not settings:
        return None
    return peft.LoraConfig(**{"task_type": "CAUSAL_LM", "target_modules": "all-linear"} | translated(settings, LORA))


def _optimizer_arguments(optim: Settings) -> Settings:
    arguments = {"lr_scheduler_type": chosen(optim.pop("lr_scheduler_type", "constant"), SCHEDULES)}
    floor, warmup = optim.pop("min_lr_ratio", 0.0), optim.pop("lr_warmup_steps", -1)
    share = optim.pop("lr_warmup_steps_ratio", 0)
    if arguments["lr_scheduler_type"] == SCHEDULES["cosine"]:
        arguments["lr_scheduler_kwargs"] = {"min_lr_rate": floor}
    arguments["warmup_steps"] = warmup if warmup > 0 else min(share, 0.999)  # Below 1, it is a share.
    arguments["adam_beta1"], arguments["adam_beta2"] = optim.pop("betas", (0.9, 0.999))
    return arguments | translated(optim, OPTIMIZER)


def _schedule_arguments(keys: Settings, updates: int) -> Settings:
    """TRL counts updates, of which a step has so many."""
    arguments: Settings = {"report_to": ["tensorboard"]} if "tensorboard" in keys.get("trainer.logger", ()) else {}
    if steps := keys.pop("trainer.total_training_steps", None):
        arguments["max_steps"] = steps * updates
    for key, name in (("save_freq", "save"), ("test_freq", "eval")):
        if (every := keys.pop(f"trainer.{key}", -1)) >= 0:
            arguments |= {f"{name}_strategy": "steps", f"{name}_steps": every * updates}
    return arguments


def _algorithm_arguments(kind: str, keys: Settings) -> Settings:
    """GRPO has its KL in the loss, and RLOO in the reward."""
    in_reward, in_loss = keys.pop("algorithm.use_kl_in_reward", False), keys.pop(f"{ACTOR}.use_kl_loss", False)
    of_reward, of_loss = keys.pop("algorithm.kl_ctrl.kl_coef", 0.001), keys.pop(f"{ACTOR}.kl_loss_coef", 0.001)
    entropy = keys.pop(f"{ACTOR}.entropy_coeff", 0.0)
    arguments: Settings = {"sync_ref_model": "actor_rollout_ref.ref.sync_steps" in keys}
    if kind == "RLOO":
        if in_loss or entropy:
            raise Unsupported("TRL's RLOO has no KL term and no entropy bonus in its loss")
        return arguments | {"beta": of_reward if in_reward else 0.0}
    if in_reward:
        raise Unsupported("TRL's GRPO has no KL in its reward")
    name, mode = keys.pop(f"{ACTOR}.policy_loss.loss_mode", "vanilla"), keys.pop(f"{ACTOR}.loss_agg_mode", None)
    arguments |= loss_arguments(name, mode or ONE_MODE.get(name, "token-mean"), section(keys, ACTOR, LOSS_KEYS))
    return arguments | {
        "beta": of_loss if in_loss else 0.0,
        "entropy_coef": entropy,
        "scale_rewards": "group" if keys.pop("algorithm.norm_adv_by_std_in_grpo", True) else "none",
        "vllm_importance_sampling_correction": keys.pop("algorithm.rollout_correction.rollout_is", None) == "token",
    }


@dataclass(frozen=True)
class Run:
    kind: str
    arguments: Settings
    updates: int = 1  # In each step.
    lora: Any = None


def _own_arguments(kind: str, keys: Settings) -> Settings:
    own = section(keys, OWN)
    if lacking := own.keys() - Kind.named(kind).arguments:
        raise Unsupported(f"the stack has no `{min(lacking)}` in its {Kind.named(kind).config.__name__}")
    return own


def run_of(kind: str, config: Settings, ranks: int = 1) -> Run:
    """Of any trainer, from the keys of SFT."""
    own = _own_arguments(kind, keys := dict(config))
    arguments = _optimizer_arguments(section(keys, "optim")) | _schedule_arguments(keys, 1)
    size, parts = keys.pop("data.train_batch_size") // ranks, own.get("gradient_accumulation_steps", 1)
    # An epoch of one batch accumulates nothing. Some trainers need two rows in each part.
    arguments["per_device_train_batch_size"] = size // parts if 1 < parts <= size // 2 else size
    arguments |= {name: value for name, value in FEW_SAMPLES.items() if name in Kind.named(kind).arguments}
    return Run(kind, arguments | translated(keys, PLAIN) | own)


def rl_run(config: Settings) -> Run:
    keys = {key: value for key, value in config.items() if not key.startswith("critic.")}
    kind = chosen(keys.pop("algorithm.adv_estimator"), {"grpo": "GRPO", "rloo": "RLOO"})
    own, group = _own_arguments(kind, keys), keys[f"{ROLLOUT}.n"]
    sampled, trained = (keys.pop(key) * group for key in ("data.train_batch_size", f"{ACTOR}.ppo_mini_batch_size"))
    size, epochs = keys.pop(f"{ACTOR}.ppo_micro_batch_size_per_gpu", trained), keys.pop(f"{ACTOR}.ppo_epochs", 1)
    updates, lora = sampled // trained * epochs, lora_config(section(keys, MODEL, LORA))
    arguments = {
        "per_device_train_batch_size": size,
        "per_device_eval_batch_size": group,
        "gradient_accumulation_steps": trained // size,
        "steps_per_generation": sampled // size,
        "num_iterations": epochs,
        "max_completion_length": 8,
    }
    arguments |= _optimizer_arguments(section(keys, f"{ACTOR}.optim")) | _schedule_arguments(keys, updates)
    arguments |= _algorithm_arguments(kind, keys)
    return Run(kind, arguments | translated(keys, PLAIN) | own, updates, lora)
