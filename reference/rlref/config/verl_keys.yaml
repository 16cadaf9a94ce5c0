# The keys of verl 0.9.1 that the schema lacks. In a name, `~` stands for `actor_rollout_ref`.

# Other spellings of keys, or of whole sections, that the schema has.
aliases:
  ~.actor.grad_clip: ~.actor.optim.clip_grad
  ~.actor.optim.grad_clip: ~.actor.optim.clip_grad
  ~.actor.optim.warmup_style: ~.actor.optim.lr_scheduler_type
  ~.actor.policy_loss.tau_neg: ~.actor.tau_neg
  ~.actor.policy_loss.tau_pos: ~.actor.tau_pos
  critic.grad_clip: critic.optim.clip_grad
  critic.optim.grad_clip: critic.optim.clip_grad
  critic.optim.warmup_style: critic.optim.lr_scheduler_type
  custom_reward_function: reward.custom_reward_function
  optim.grad_clip: optim.clip_grad
  optim.warmup_style: optim.lr_scheduler_type
  reward_model.overlong_buffer: reward.reward_kwargs.overlong_buffer_cfg
  reward_model.reward_kwargs: reward.reward_kwargs
  reward_model.reward_manager: reward.reward_manager.name
  trainer.max_actor_ckpt_to_keep: trainer.max_ckpt_to_keep

# Any other value would change the result, in a way that the reference does not implement. Without `values`, it is off.
restricted:
  - { in: "*", keys: lora.rank lora.adapter_path mtp.enable qat.enable }
  - { in: "*mixed_precision", keys: buffer_dtype, values: [float32, fp32] }
  - { in: "*", keys: router_replay.mode, values: [disabled] }
  - { in: "*optim", keys: override_optimizer_config override_optimizer_config.* }
  - { in: "*optim", keys: optimizer, values: [AdamW] }
  - { in: "*optim", keys: optimizer_impl, values: [torch.optim] }
  - { in: "*optim", keys: total_training_steps, values: [-1] }
  - { in: "*optim", keys: zero_indexed_step, values: [true] }
  - { in: ~.actor.fsdp_config critic.fsdp engine, keys: forward_only }
  - in: ~.rollout
    keys: over_sample_rate quantization quantization_config_file enable_rollout_routing_replay router_config_path
      agent.agent_loop_config_path agent.custom_async_server.path agent.custom_async_server.name
      multi_turn.interaction_config_path multi_turn.num_repeat_rollouts
  - in: ~.rollout.engine_kwargs.*
    keys: generation_config override_generation_config* preferred_sampling_params* logits_processors hf_overrides*
      quantization max_model_len context_length
  - { in: ~.rollout, keys: logprobs_mode, values: [processed_logprobs] }
  - { in: algorithm, keys: use_pf_ppo gdpo_reward_keys gdpo_reward_weights }
  - { in: data, keys: tokenizer }
  - { in: data, keys: audio_key, values: [audios] }
  - { in: data, keys: enable_thinking_default, values: [null, none] }
  - { in: distillation, keys: enabled }
  - { in: reward.reward_model reward_model skip.rollout skip.rollout_tq skip.async_rollout, keys: enable }
  - { in: reward.reward_manager, keys: source, values: [register] }
  - { in: reward_model, keys: reward_loop_source, values: [null, register] }
  - { in: "*sandbox_fusion", keys: url }
  - { in: trainer, keys: default_hdfs_dir checkpoint_callback_class v1.sampler.custom_sampler.path }
  - { in: trainer.v1, keys: trainer_mode, values: [sync] }

# They tune verl's own engines, or what it logs, or a feature that is kept off above. A `*` stands only where verl, too,
# hands any key on to another program.
no_effect:
  - in: ~.actor ~.ref critic
    keys: strategy rollout_n ppo_micro_batch_size use_torch_compile use_fused_kernels use_remove_padding
      use_prefix_grouper ulysses_sequence_parallel_size entropy_from_logits_with_chunking entropy_from_logits_chunk_size
      entropy_checkpointing calculate_entropy calculate_sum_pi_squared pad_to_length forward_micro_batch_size
      forward_micro_batch_size_per_gpu forward_max_token_len_per_gpu megatron.override_transformer_config.*
      megatron.override_ddp_config.* megatron.override_mcore_model_config.*
  - in: ~.actor.checkpoint critic.checkpoint checkpoint
    keys: async_save strict mbridge_config mbridge_config.*
  - in: ~.actor.fsdp_config ~.ref.fsdp_config critic.fsdp critic.model.fsdp_config engine
    keys: param_offload optimizer_offload offload_policy reshard_after_forward fsdp_size forward_prefetch strategy seed
      use_orig_params full_determinism ulysses_sequence_parallel_size use_torch_compile forward_only entropy_checkpointing
      entropy_from_logits_with_chunking entropy_from_logits_chunk_size use_no_sync_for_gradient_accumulation
      pad_to_length pad_to_length_bucket wrap_policy.min_num_params wrap_policy.transformer_layer_cls_to_wrap
      wrap_policy.disable turbo_config.*.apply_modules.*
  - in: ~.rollout ~.ref
    keys: log_prob_micro_batch_size log_prob_micro_batch_size_per_gpu log_prob_use_dynamic_bsz
      log_prob_max_token_len_per_gpu
  - in: ~.rollout
    keys: mode dtype nnodes n_gpus_per_node cudagraph_capture_sizes
      tensor_model_parallel_size data_parallel_size expert_parallel_size pipeline_model_parallel_size
      max_num_batched_tokens enable_chunked_prefill enable_prefix_caching load_format scheduling_policy layered_summon
      disable_log_stats multi_stage_wake_up skip_tokenizer_init full_determinism limit_images agent.num_workers
      update_weights_bucket_megabytes moe_load_balance_metrics_interval multi_turn.tokenization_sanity_check_mode
      multi_turn.use_inference_chat_template engine_kwargs.vllm engine_kwargs.vllm.* engine_kwargs.sglang
      engine_kwargs.sglang.* engine_kwargs.trtllm engine_kwargs.trtllm.* checkpoint_engine.engine_kwargs.*
  - in: ~.model critic.model model
    keys: use_remove_padding use_liger use_fused_kernels enable_activation_offload fused_kernel_options.impl_backend
      tiled_mlp.enabled tiled_mlp.num_shards
  - { in: "~", keys: hybrid_engine }
  - { in: ~.actor.policy_loss, keys: clip_cov_ratio clip_cov_lb clip_cov_ub kl_cov_ratio ppo_kl_coef dro_beta }
  - in: algorithm
    keys: filter_groups.max_inflight_gen_batches pf_ppo.reweight_method pf_ppo.weight_pow
  - in: data
    keys: use_shm val_batch_size return_raw_chat return_raw_input_ids return_full_prompt return_multi_modal_inputs
      dataloader_num_workers num_workers filter_overlong_prompts_workers validation_shuffle image_patch_size pad_mode
      balance_dp_token ignore_input_ids_mismatch
  - { in: reward, keys: num_workers reward_manager.module.path reward_manager.module.name }
  - { in: "*sandbox_fusion", keys: max_concurrent memory_limit_mb }
  - in: trainer
    keys: balance_batch log_val_generations esi_redundant_time del_local_ckpt_after_load max_critic_ckpt_to_keep
      ray_wait_register_center_timeout profile_interval use_legacy_worker_impl
  - { in: ray_kwargs, keys: timeline_json_file ray_init.* }
  - { in: distillation, keys: teacher_models.* }
  - { in: "*reward_model.rollout", keys: engine_kwargs.* }
  - { in: global_profiler.global_tool_config, keys: "*_nsight_options.* torch_memory.kw_args.*" }
  - { keys: model_engine }

# The same for whole sections, wherever they stand, with the names that may occur in each at any depth.
idle_sections:
  checkpoint_engine: backend update_weights_bucket_megabytes engine_kwargs custom_backend_module
  disaggregation: enabled prefill_replicas decode_replicas decode_tensor_model_parallel_size transfer_backend
    bootstrap_port ib_device
  distillation: distillation_loss loss_mode topk use_task_rewards distillation_loss_coef loss_max_clamp
    log_prob_min_clamp use_policy_gradient policy_loss_mode clip_ratio clip_ratio_low clip_ratio_high n_gpus_per_node
    nnodes teacher_key
  global_profiler: &profiler name tool enable all_ranks ranks steps profile_continuous_steps save_path relocate_results
    finish_hook_cmd finish_hook_all_ranks finish_hook_ranks tool_config global_tool_config nsys discrete npu contents
    level analysis torch schedule skip_first wait warmup active repeat step_start step_end torch_memory
    trace_alloc_max_entries stack_depth memory_snapshot_num_steps context stacks kw_args precision_debugger config_path
    stages strict profile_token_start profile_token_end
  profiler: *profiler
  lora: type merge alpha dropout target_modules exclude_modules dropout_position lora_A_init_method lora_B_init_method
    a2a_experimental dtype freeze_vision_model freeze_vision_projection freeze_language_model
  megatron: param_offload grad_offload optimizer_offload tensor_model_parallel_size expert_model_parallel_size
    expert_tensor_parallel_size pipeline_model_parallel_size virtual_pipeline_model_parallel_size context_parallel_size
    sequence_parallel use_distributed_optimizer use_dist_checkpointing dist_checkpointing_path dist_checkpointing_prefix
    dynamic_context_parallel max_seqlen_per_dp_cp_rank dist_ckpt_optim_fully_reshardable
    distrib_optim_fully_reshardable_mem_efficient entropy_from_logits_with_chunking entropy_from_logits_chunk_size seed
    override_ddp_config override_mcore_model_config use_mbridge vanilla_mbridge use_remove_padding
    pad_bshd_to_minibatch_max pad_to_length pad_to_length_bucket use_megatron_fsdp forward_only dtype
  mtp: enable_train enable_rollout detach_encoder mtp_loss_scaling_factor speculative_algorithm speculative_num_steps
    speculative_eagle_topk speculative_num_draft_tokens method num_speculative_tokens
  prometheus: enable port file served_model_name
  qat: mode group_size ignore_patterns activation_observer quantization_config_path
  reward_model: num_workers enable_resource_pool n_gpus_per_node nnodes reward_loop_module_path reward_loop_class_name
    model path model_path external_lib trust_remote_code micro_batch_size_per_gpu launch_reward_fn_async rollout name
    dtype gpu_memory_utilization enforce_eager cudagraph_capture_sizes free_cache_engine data_parallel_size
    expert_parallel_size tensor_model_parallel_size pipeline_model_parallel_size max_num_batched_tokens max_model_len
    max_num_seqs load_format engine_kwargs limit_images enable_chunked_prefill enable_prefix_caching disable_log_stats
    skip_tokenizer_init prompt_length response_length layered_summon scheduling_policy full_determinism seed
    multi_stage_wake_up ignore_eos temperature top_k top_p do_sample n quantization quantization_config_file
  router_replay: record_file replay_file
  skip: rollout rollout_tq async_rollout dump_dir steps action
  trace: project_name experiment_name backend token2text max_samples_per_step_per_worker
  transfer_queue: enable metrics enabled port backend storage_backend SimpleStorage total_storage_size
    num_data_storage_units MooncakeStore auto_init metadata_server master_server_address local_hostname protocol
    global_segment_size local_buffer_size device_name
  turbo_config: distributed fully_shard_parallel_size tensor_parallel_size expert_parallel_size
    expert_fully_shard_parallel_size ulysses_parallel_size fsdp_plan ep_plan apply_modules hook_modules dispatcher
    param_dtype reduce_dtype output_dtype fsdp_implementation num_to_forward_prefetch num_to_backward_prefetch memory
    recompute recompute_plan
  v1: sync colocate_async separate_async num_warmup_batches parameter_sync_step hybrid_rollout enable_switch
    switch_threshold_ratio adaptive_switch_threshold switch_threshold_step_up switch_threshold_step_down
    switch_threshold_release_steps switch_cost_window_size sampler max_off_policy_threshold max_off_policy_strategy
    sync_refill_failed_groups custom_sampler name sampler_kwargs
  veomni: param_offload optimizer_offload fsdp_size ulysses_parallel_size expert_parallel_size mixed_precision seed
    full_determinism init_device enable_full_shard ckpt_manager forward_prefetch strategy use_torch_compile
    entropy_from_logits_with_chunking entropy_checkpointing forward_only enable_fsdp_offload enable_reentrant
    attn_implementation moe_implementation cross_entropy_loss_implementation rms_norm_implementation
    swiglu_mlp_implementation rotary_pos_emb_implementation rms_norm_gated_implementation causal_conv1d_implementation
    chunk_gated_delta_rule_implementation load_balancing_loss_implementation dsa_indexer_implementation
    dsa_attention_implementation mhc_implementation force_use_huggingface enable_async_activation_offload
    activation_offload_modules activation_offload_host_cache_limit_gb activation_gpu_limit basic_modules pad_to_length
    pad_to_length_bucket
