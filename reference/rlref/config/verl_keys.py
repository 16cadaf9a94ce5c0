"""The keys of verl 0.9.1 that the schema lacks, so that a command line written for verl runs, or is refused by name."""

import logging
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

from omegaconf import DictConfig, OmegaConf, open_dict

from rlref.errors import ConfigError, suggest

logger = logging.getLogger(__name__)

ACTOR, ROLLOUT, REF, MODEL = (f"actor_rollout_ref.{name}" for name in ("actor", "rollout", "ref", "model"))


def dotted_keys(sections: str, names: str) -> list[str]:
    return [f"{section}.{name}" for section in sections.split() for name in names.split()]


# They tune verl's own engines, or what it logs. No result depends on them.
NO_EFFECT = [
    *dotted_keys(
        f"{ACTOR} {REF} critic",
        "strategy ppo_micro_batch_size use_torch_compile use_fused_kernels use_remove_padding use_prefix_grouper "
        "ulysses_sequence_parallel_size entropy_from_logits_with_chunking entropy_from_logits_chunk_size "
        "entropy_checkpointing calculate_entropy calculate_sum_pi_squared pad_to_length forward_micro_batch_size "
        "forward_micro_batch_size_per_gpu forward_max_token_len_per_gpu megatron.* veomni.* profiler.* checkpoint.*",
    ),
    *dotted_keys(
        f"{ACTOR}.fsdp_config {REF}.fsdp_config critic.fsdp critic.model.fsdp_config engine",
        "param_offload optimizer_offload offload_policy reshard_after_forward fsdp_size forward_prefetch strategy seed "
        "use_orig_params full_determinism ulysses_sequence_parallel_size use_torch_compile wrap_policy.* entropy_* "
        "use_no_sync_for_gradient_accumulation pad_to_length pad_to_length_bucket turbo_config.*",
    ),
    *dotted_keys(f"{REF}.fsdp_config", "dtype model_dtype"),
    *dotted_keys(
        f"{ROLLOUT} {REF}",
        "log_prob_micro_batch_size log_prob_micro_batch_size_per_gpu log_prob_use_dynamic_bsz "
        "log_prob_max_token_len_per_gpu",
    ),
    *dotted_keys(
        ROLLOUT,
        "name mode dtype nnodes n_gpus_per_node gpu_memory_utilization enforce_eager cudagraph_capture_sizes "
        "free_cache_engine tensor_model_parallel_size data_parallel_size expert_parallel_size max_model_len "
        "pipeline_model_parallel_size max_num_batched_tokens enable_chunked_prefill enable_prefix_caching load_format "
        "scheduling_policy layered_summon disable_log_stats multi_stage_wake_up calculate_log_probs logprobs_mode "
        "skip_tokenizer_init full_determinism limit_images agent.num_workers agent.default_agent_loop engine_kwargs.* "
        "checkpoint_engine.* trace.* profiler.* prometheus.* disaggregation.* update_weights_bucket_megabytes "
        "multi_turn.tokenization_sanity_check_mode",
    ),
    *dotted_keys(
        f"{MODEL} critic.model model",
        "use_remove_padding use_liger use_fused_kernels enable_activation_offload fused_kernel_options.* tiled_mlp.* "
        "lora_alpha target_modules exclude_modules",
    ),
    *dotted_keys("actor_rollout_ref", "hybrid_engine nccl_timeout"),
    *dotted_keys(
        "data",
        "use_shm val_batch_size return_raw_chat return_raw_input_ids return_full_prompt return_multi_modal_inputs "
        "dataloader_num_workers num_workers filter_overlong_prompts_workers validation_shuffle image_patch_size "
        "pad_mode balance_dp_token ignore_input_ids_mismatch",
    ),
    *dotted_keys(
        "trainer",
        "balance_batch log_val_generations esi_redundant_time del_local_ckpt_after_load max_critic_ckpt_to_keep "
        "ray_wait_register_center_timeout profile_interval use_legacy_worker_impl",
    ),
    *["reward.num_workers", "model_engine"],
    *[f"{section}.*" for section in ("global_profiler", "profiler", "checkpoint", "ray_kwargs", "transfer_queue")],
    # The options of features that `ALLOWED_VALUES` keeps off, and of losses that the reference lacks.
    *dotted_keys("*.lora *.mtp *.qat distillation reward_model reward.reward_model skip", "*"),
    *dotted_keys("algorithm", "filter_groups.* pf_ppo.* rollout_correction.rollout_rs_threshold"),
    *dotted_keys(f"{ACTOR}.policy_loss", "clip_cov_* kl_cov_ratio ppo_kl_coef dro_beta"),
]

# Any other value would change the result, in a way that the reference does not implement.
OFF = (None, False)
ALLOWED_VALUES: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(
        dotted_keys(f"{MODEL} critic.model model", "lora_rank lora.rank lora_adapter_path lora.adapter_path"), OFF
    ),
    **dict.fromkeys(dotted_keys("*.mtp *.qat", "enable"), OFF),
    **dict.fromkeys(dotted_keys(f"{ACTOR}.optim critic.optim optim", "warmup_style override_optimizer_config*"), OFF),
    **dict.fromkeys(dotted_keys(f"{ACTOR}.optim critic.optim optim", "optimizer"), ("AdamW",)),
    **dict.fromkeys(dotted_keys(f"{ACTOR}.optim critic.optim optim", "total_training_steps"), (-1,)),
    **dict.fromkeys(dotted_keys(f"{ACTOR}.optim critic.optim optim", "optimizer_impl"), ("torch.optim",)),
    **dict.fromkeys(dotted_keys(f"{ACTOR}.optim critic.optim optim", "zero_indexed_step"), (True,)),
    **dict.fromkeys(dotted_keys(ACTOR, "fsdp_config.mixed_precision*"), OFF),
    **dict.fromkeys(dotted_keys(ROLLOUT, "over_sample_rate quantization enable_rollout_routing_replay"), OFF),
    **dict.fromkeys(dotted_keys(ROLLOUT, "prompt_length response_length agent.agent_loop_config_path"), OFF),
    **dict.fromkeys(dotted_keys(f"{ROLLOUT}.multi_turn", "tool_config_path interaction_config_path"), OFF),
    **dict.fromkeys(dotted_keys("algorithm", "use_pf_ppo filter_groups.enable"), OFF),
    **dict.fromkeys(
        dotted_keys("algorithm.rollout_correction", "rollout_rs bypass_mode rollout_is_batch_normalize"), OFF
    ),
    **dict.fromkeys(dotted_keys("data", "tokenizer gen_batch_size tool_config_path"), OFF),
    **dict.fromkeys(dotted_keys("trainer", "default_hdfs_dir checkpoint_callback_class"), OFF),
    **dict.fromkeys(
        ["reward.reward_model.enable", "reward_model.enable", "distillation.enabled", "skip.*.enable"], OFF
    ),
    **dict.fromkeys(dotted_keys("reward reward_model", "sandbox_fusion.url reward_kwargs.*"), OFF),
    "reward.reward_manager.name": ("naive",),
    "reward_model.reward_manager": (None, "naive"),
    "trainer.v1.trainer_mode": ("sync",),
}

# Other spellings of keys that we have.
ALIASES = {
    f"{ACTOR}.grad_clip": f"{ACTOR}.optim.clip_grad",
    "critic.grad_clip": "critic.optim.clip_grad",
    "trainer.max_actor_ckpt_to_keep": "trainer.max_ckpt_to_keep",
    "custom_reward_function.path": "reward.custom_reward_function.path",
    "custom_reward_function.name": "reward.custom_reward_function.name",
}


def unknown_keys(values: Mapping[str, Any], known: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The leaves that the schema lacks. A mapping without `_target_`, such as `override_config`, takes any key."""
    for name, value in values.items():
        inner = known.get(name, {"_target_": None})
        if isinstance(value, Mapping) and isinstance(inner, Mapping) and "_target_" in inner:
            yield from unknown_keys(value, inner, f"{prefix}{name}.")
        elif name not in known:
            yield f"{prefix}{name}", value


def _leaves(known: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for name, value in known.items():
        yield from _leaves(value, f"{prefix}{name}.") if isinstance(value, Mapping) and value else [f"{prefix}{name}"]


def settle_verl_keys(config: DictConfig, known: Mapping[str, Any]) -> list[str]:
    """Take verl's other keys out of `config`, or refuse them. Returns those that have no effect."""
    ignored, values = [], OmegaConf.to_container(config)
    assert isinstance(values, dict)
    for key, value in unknown_keys({str(name): item for name, item in values.items()}, known):
        section = key.rpartition(".")[0]
        allowed = next((values for pattern, values in ALLOWED_VALUES.items() if fnmatchcase(key, pattern)), None)
        if key in ALIASES:
            OmegaConf.update(config, ALIASES[key], value, force_add=True)
        elif allowed is not None and value not in allowed:
            raise ConfigError(key, f"the reference lacks this, and {value!r} would change the result. Remove the key.")
        elif allowed is not None or any(fnmatchcase(key, pattern) for pattern in NO_EFFECT):
            ignored.append(key)
        elif section and OmegaConf.select(config, f"{section}._target_", default="rlref.").partition(".")[0] != "rlref":
            continue  # A user's subclass may have keys of its own.
        else:
            keys = [name for name in (*_leaves(known), *NO_EFFECT, *ALLOWED_VALUES, *ALIASES) if "*" not in name]
            raise ConfigError(key, f"the reference has no such key. {suggest(key, keys, list_all=False)}")
        _remove(config, key.split("."), known)
    if ignored:
        logger.warning("These keys have no effect in the reference: %s", ", ".join(ignored))
    return ignored


def _remove(node: Any, path: list[str], known: Mapping[str, Any]) -> None:
    """The outermost part of `path` that the schema lacks."""
    if path[0] in known:
        _remove(node[path[0]], path[1:], known[path[0]])
    else:
        with open_dict(node):
            node.pop(path[0], None)
