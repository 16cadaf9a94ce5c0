"""The confirmed faults of verl's updates, runs and metrics."""

import inspect
import re
import tempfile
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from faults.direct import (
    ACTOR,
    LLAMA,
    MODEL,
    after_one_v0_step,
    compose,
    engine_value_loss,
    fixture_tokenizer,
    get,
    legacy_gradient_norm,
    packed_logits,
    patched,
    raises,
    resumed_v0,
    sft_steps,
    tensor,
)
from faults.direct_jobs import (
    CRITIC,
    as_dataclass,
    budgets_of_the_critic,
    causal_model,
    fused,
    one_rank,
    server_function,
    sharded,
    v1_trainer,
    with_lora,
)
from faults.mistakes import DROPOUT, RANDOM, is_random, renamed, varies, verls_engine, with_dropout
from faults.registry import fault

JSON = '<tool_call>{{"name": "{}", "arguments": {{}}}}</tool_call>'


@fault(
    "The critic ignores `ppo_max_token_len_per_gpu`",
    effect="Its passes are larger than you allowed, and may run out of memory.",
    harm="misleads",
    trigger={"algorithm.adv_estimator": "gae", "critic.use_dynamic_bsz": True},
    workaround="Add +critic.ppo_infer_max_token_len_per_gpu, with the same value.",
    check="warning",
    cases=r"update\.token-budget/\S+/critic",
)
def the_critic_ignores_its_token_budget():
    """The critic's passes take `ppo_infer_max_token_len_per_gpu`, which its config file lacks, as their budget."""
    return budgets_of_the_critic("critic.ppo_max_token_len_per_gpu=48").infer_max_token_len_per_gpu > 48


@fault(
    "A critic with LoRA does not start",
    effect="The job fails as it builds the critic.",
    harm="ruins",
    trigger={"algorithm.adv_estimator": "gae", "critic.model.lora_rank": "*"},
    workaround="Set critic.model.lora_rank=0.",
    check="error",
    job={"fsdp": True},
    cases=r"update\.speed-options/critic/\S*lora",
    jobs=r"\S*critic.model.lora_rank",
)
def a_critic_cannot_have_lora():
    """A critic with `lora_rank` is wrapped as a causal language model, which raises AttributeError."""
    critic = import_module("transformers").AutoModelForTokenClassification.from_pretrained(LLAMA, num_labels=1)
    return isinstance(raises(lambda: with_lora(critic)), AttributeError)


@fault(
    "The fused kernels crash under FSDP2 if the model's head is not tied",
    effect="The job fails in its first pass.",
    harm="ruins",
    reach="common",
    trigger={f"{MODEL}.use_fused_kernels": True, f"{ACTOR}.strategy": "fsdp2"},
    workaround="Set actor_rollout_ref.model.use_fused_kernels=false, or actor_rollout_ref.actor.strategy=fsdp.",
    check="warning",
    cases=r"update\.speed-options/\S*fused-kernels\+fsdp2",
)
def fused_kernels_read_a_sharded_head():
    """Under FSDP2 the fused kernels read the weight of an untied head that was never gathered, and raise."""
    with one_rank(), fused(causal_model()) as model:
        sharded(model)
        return "DTensor" in str(raises(lambda: model(input_ids=tensor([[60, 61]]), return_dict=True)))


@fault(
    "The fused kernels leave out a model's soft cap or scale on its logits",
    effect="Another distribution is trained than the one that was sampled.",
    harm="biases",
    trigger={f"{MODEL}.use_fused_kernels": True},
    when="the model is a Gemma or a Granite",
    workaround="Set actor_rollout_ref.model.use_fused_kernels=false.",
    source="forward_with_torch_backend",
    check="error",
    job={"model_type": ["gemma2", "granite", "granitemoe"], "fsdp": True},
    cases=r"update\.logit-transforms/\S+/fused",
)
def fused_kernels_skip_what_follows_the_head():
    """The fused kernels apply the head themselves, and leave out Gemma's soft cap and Granite's scale."""
    model, ids = causal_model("Granite", logits_scaling=4.0), tensor([[60, 61]])
    right = model(input_ids=ids).logits[0, 0].log_softmax(-1)[61]
    with fused(model):
        return abs(model(input_ids=ids, return_dict=True).log_probs[0, 0] - right) > 0.1


@fault(
    "Top-k distillation crashes with the fused kernels",
    effect="The job fails at its first update.",
    harm="ruins",
    trigger={
        "distillation.enabled": True,
        "distillation.distillation_loss.loss_mode": "forward_kl_topk",
        f"{MODEL}.use_fused_kernels": True,
    },
    workaround="Set actor_rollout_ref.model.use_fused_kernels=false.",
    check="error",
    job={"fsdp": True},
    cases=r"update\.distillation/\S+/top-k/\S*fused-kernels",
)
def fused_kernels_have_no_top_k_loss():
    """With the fused kernels no top-k distillation loss is computed, and the update raises KeyError."""
    config = compose(
        "distillation.distillation_loss.loss_mode=forward_kl_topk", "actor_rollout_ref.model.use_fused_kernels=true"
    )
    with fused(causal_model()) as model:
        output = vars(model(input_ids=tensor([[60, 61]]), return_dict=True))
    loss = get("trainer.distillation.losses.get_distillation_loss_fn")("forward_kl_topk")
    accepted = not raises(lambda: get("utils.config.validate_config")(config, False, False))
    return (
        accepted and output["logits"] is None and isinstance(raises(lambda: loss(None, None, output, None)), KeyError)
    )


@fault(
    "The v1 trainer's `clip_ratio` metrics count the longest row as cut off",
    effect="The logs report truncated prompts and responses where there are none. The training is not changed.",
    harm="misleads",
    reach="default",
    trigger={"trainer.use_v1": True},
    when="no row of a batch reaches the length limit",
    workaround="Compare `response_length/max` with data.max_response_length instead.",
    source="compute_data_metrics",
    check="warning",
    sign="count as cut off",
    cases=r"metrics\.step/v1/clip-ratios",
)
def v1_takes_the_longest_row_for_the_limit():
    """v1 computes `clip_ratio` against the longest prompt and response of the batch, and not against their limits."""
    torch, tensordict = map(import_module, ("torch", "tensordict"))

    def ragged(dtype):
        return torch.nested.as_nested_tensor([torch.ones(n, dtype=dtype) for n in (1, 2)], layout=torch.jagged)

    columns = {key: ragged(torch.long) for key in ("prompts", "responses", "response_mask")}
    columns |= {key: ragged(torch.float32) for key in ("advantages", "returns", "rm_scores")}
    data = tensordict.TensorDict(columns | {"num_turns": tensor([2, 2])}, 2)
    trainer, metrics = mock.MagicMock(config=compose(), use_critic=False), {}
    batch = SimpleNamespace(keys=[], partition_id="", tags=[{"min_global_steps": 0, "max_global_steps": 0}] * 2)
    with mock.patch("transfer_queue.kv_batch_get", return_value=data):
        raises(lambda: v1_trainer()._compute_metrics(trainer, batch, metrics, {"step": 1.0}, 1, 0))
    return metrics["response_length/clip_ratio"] == 0.5


@fault(
    "`ppo_kl` and the clip fractions depend on the micro-batch size",
    effect="They cannot be compared between runs. The training is not changed.",
    harm="misleads",
    reach="default",
    cases=r"metrics\.split/\S+/(actor/(ppo_kl|pg_clipfrac)|critic/vf_clipfrac)",
)
def diagnostics_are_means_of_means():
    """`ppo_kl` and the clip fractions are plain means over the micro-batches, however many tokens each has."""
    metric = get("utils.metric.Metric")
    source = inspect.getsource(get("workers.utils.losses.ppo_loss"))
    (ppo_kl,) = metric.from_dict({"ppo_kl": 1.0}, aggregation=get("utils.metric.AggregationType").MEAN).values()
    ppo_kl.append(0.0)
    return re.search(r"from_dict\(pg_metrics, aggregation=AggregationType.MEAN", source) and ppo_kl.aggregate() == 0.5


@fault(
    "`max_actor_ckpt_to_keep` forgets the checkpoints from before a restart",
    effect="They stay, and the disk fills.",
    harm="misleads",
    reach="common",
    trigger={"trainer.max_actor_ckpt_to_keep": "*"},
    workaround="Delete them when you resume.",
    cases=r"run\.retention/\w+/resumed",
)
def old_checkpoints_are_forgotten_at_a_restart():
    """`max_actor_ckpt_to_keep` counts only the checkpoints of the current process, so that earlier ones stay."""
    folder, model = Path(tempfile.mkdtemp(dir=".")), causal_model()
    contents = import_module("omegaconf").OmegaConf.create({"save_contents": [], "load_contents": []})
    with one_rank():
        for step in (1, 2):
            manager = get("utils.checkpoint.fsdp_checkpoint_manager.FSDPCheckpointManager")(
                model, processing_class=fixture_tokenizer(), checkpoint_config=contents
            )
            manager.load_checkpoint(str(folder / "1") if step == 2 else None)
            manager.save_checkpoint(str(folder / str(step)), global_step=step, max_ckpt_to_keep=1)
    return (folder / "1").exists()


@fault(
    "Weights that the checkpoint lacks start as random numbers",
    effect="The job trains a model that is partly random, and only transformers' log says so.",
    harm="ruins",
    when="the checkpoint's tensors have other names, such as a doubled prefix",
    workaround="Rename the tensors.",
    cases=RANDOM,
)
def missing_weights_are_random():
    """The engine builds its model from a checkpoint that lacks some of its tensors."""
    return is_random(verls_engine(renamed()).module)


@fault(
    "A checkpoint's dropout is on in the update, and off in the old log-probabilities",
    effect="The first ratio is noise, and clipping starts at once.",
    harm="biases",
    when="the model's config has dropout",
    workaround="Set its dropout to 0.",
    cases=DROPOUT,
)
def the_update_has_dropout():
    """The engine's training mode turns a checkpoint's dropout on."""
    engine, module = verls_engine(with_dropout()), import_module("verl.workers.engine.fsdp.transformer_impl")
    engine.ulysses_parallel_group = engine.ulysses_device_mesh = None
    module.EngineTrainModeCtx(engine, disable_auto_offload=True).__enter__()
    return varies(engine.module)


@fault(
    "Weights in bfloat16 round most updates away",
    effect="At a rate of 1e-6, nine weights in ten never move.",
    harm="ruins",
    when="actor_rollout_ref.actor.fsdp_config.model_dtype is bfloat16",
    workaround="Leave the weights in float32.",
    cases=r"run\.kept-updates",
)
def bfloat16_weights_lose_their_updates():
    """With `model_dtype=bf16`, a step at the default rate leaves nine weights in ten as they were."""
    model, config = verls_engine(LLAMA, "bf16").module, as_dataclass(compose().actor_rollout_ref.actor.optim)
    before = (weights := model.lm_head.weight).clone()
    model(tensor([[60, 61]]), labels=tensor([[60, 61]])).loss.backward()
    get("workers.config.optimizer.build_optimizer")(model.parameters(), config).step()
    return (weights == before).float().mean() > 0.9


@fault(
    "FSDP2 does not start under transformers 5",
    effect="The job fails as it builds its model.",
    harm="ruins",
    reach="common",
    trigger={f"{ACTOR}.strategy": "fsdp2"},
    workaround="Install transformers 4, or set actor_rollout_ref.actor.strategy=fsdp.",
    check="error",
    cases=r"",
    raises="'set' object is not subscriptable",
)
def fsdp2_does_not_start_under_transformers_5():
    """`apply_fsdp2` indexes the model's `_no_split_modules`, which has become a set."""
    return "not subscriptable" in str(raises(lambda: get("utils.fsdp_utils.apply_fsdp2")(causal_model(), {}, {})))


@fault(
    "LoRA with a KL term does not start on the v1 trainer",
    effect="The job fails as it creates its workers.",
    harm="ruins",
    reach="common",
    trigger={f"{MODEL}.lora_rank": "*", f"{ACTOR}.use_kl_loss": True, "trainer.use_v1": True},
    workaround="Launch verl.trainer.main_ppo.",
    check="error",
    cases=r"\S+/v1/\S*lora",
    raises="KeyError: 'actor_rollout_ref'",
)
def v1_crashes_with_lora_and_a_kl():
    """With LoRA, v1 creates no worker for the reference policy, and then looks for one."""
    config = compose("actor_rollout_ref.model.lora_rank=4", f"{ACTOR}.use_kl_loss=true")
    runner = mock.Mock(role_worker_mapping={}, mapping={})
    get("trainer.main_ppo_sync.TaskRunner").add_actor_rollout_worker(runner, config)
    pools = mock.Mock(resource_pool_dict={"all": "pool"}, get_resource_pool=lambda _: "pool")
    trainer = mock.MagicMock(config=config, resource_pool_manager=pools, use_critic=False)
    trainer.role_worker_mapping = runner.role_worker_mapping
    group = mock.Mock(**{"return_value.spawn": lambda prefix_set: dict.fromkeys(prefix_set, mock.Mock())})
    with mock.patch.multiple(v1_trainer().__module__, RayWorkerGroup=group, create_colocated_worker_cls=mock.DEFAULT):
        return repr(raises(lambda: v1_trainer().init_workers(trainer))) == "KeyError('actor_rollout_ref')"


@fault(
    "The model engine's fused kernels crash without packing",
    effect="The job fails at its first update.",
    harm="ruins",
    when="use_fused_kernels is on, and use_remove_padding is off",
    workaround="Turn use_remove_padding on.",
    cases=r"update\.speed-options/\S*fused-kernels",
    raises=r"sparse tensor layout|AssertionError: $",
)
def fused_kernels_need_packing():
    """Without packing, the fused kernels give a padded tensor, where the loss needs a ragged one."""
    ids, engine = tensor([[60, 61]]), get("workers.engine.fsdp.transformer_impl.FSDPEngineWithLMHead")
    settings = {"use_remove_padding": False, "use_fused_kernels": True}
    batch = get("utils.tensordict_utils.get_tensordict")({"input_ids": ids, "loss_mask": ids * 0 + 1}, settings)
    with fused(causal_model()) as model:
        output = engine.prepare_model_outputs
        arguments = [mock.Mock(), model(input_ids=ids, return_dict=True), {}, batch, None]
        return not output(*arguments[: len(inspect.signature(output).parameters)])["log_probs"].is_nested


@fault(
    "The legacy critic does not start with LoRA on all linear layers",
    effect="The job fails as it builds the critic.",
    harm="ruins",
    trigger={
        "algorithm.adv_estimator": "gae",
        "critic.model.lora_rank": "*",
        "critic.model.target_modules": "all-linear",
    },
    check="error",
    cases=r"update\.speed-options/critic/\S*lora",
    raises="modules_to_save",
)
def the_legacy_critic_cannot_have_lora():
    """With the default `all-linear`, the legacy critic gives its value head an adapter, which peft refuses."""
    config = compose(
        *CRITIC, "critic.model.lora_rank=4", "+critic.model.override_config.attn_implementation=eager"
    ).critic
    worker = mock.MagicMock(config=as_dataclass(config), _is_lora=True, ulysses_sequence_parallel_size=1)
    build = get("workers.fsdp_workers.CriticWorker")._build_critic_model_optimizer
    loaded = import_module("transformers").AutoModelForTokenClassification.from_pretrained(LLAMA, num_labels=1)
    with one_rank(), mock.patch("verl.utils.model.load_valuehead_model", return_value=loaded):
        return "modules_to_save" in str(raises(lambda: build(worker, worker.config)))


@fault(
    "Dumping samples crashes if a reward has extra numbers",
    effect="The job fails at its first dump.",
    harm="ruins",
    reach="common",
    trigger={"trainer.rollout_data_dir": "*"},
    workaround="Return the extra numbers as floats.",
    check="warning",
    cases=r"metrics\.dumps",
    raises="not JSON serializable",
)
def dumps_do_not_take_numpy_values():
    """A reward's extra numbers come in NumPy arrays, whose integers the dump cannot write."""
    dump = get("trainer.ppo.ray_trainer.RayPPOTrainer")._dump_generations
    extras = {"letters": import_module("numpy").array([1])}
    error = raises(lambda: dump(mock.Mock(global_steps=1), ["q"], ["a"], ["1"], [0], extras, tempfile.mkdtemp(dir=".")))
    return "not JSON serializable" in str(error)


@fault(
    "Packed Qwen3.5 samples leak into each other",
    effect="A sample's log-probabilities and gradient depend on the sample that was packed before it.",
    harm="biases",
    reach="rare",
    trigger={f"{MODEL}.use_remove_padding": True},
    when="the model is Qwen3.5, and the fla and causal-conv1d kernels are not installed",
    workaround="Install both kernels, or set actor_rollout_ref.model.use_remove_padding=false.",
    check="warning",
    job={"model_type": ["qwen3_5", "qwen3_5_moe"], "fsdp": True},
    cured_by=["fla", "causal_conv1d"],
    cases=r"update\.\S+/qwen3_5/\S+/packed|device\.kernels/\S+/packed-linear-attention",
    jobs=r"\S*use_remove_padding=true,model=qwen3_(5|next)",
)
def packed_qwen3_5_samples_mix():
    """Without the linear-attention kernels, as on a CPU, a packed Qwen3.5 sample depends on the one before it."""
    return (packed_logits([60, 61, 62]) - packed_logits([70, 71, 72])).abs().max() > 0.01


@fault(
    "Qwen2.5-VL crashes on a micro-batch without an image, under transformers 5",
    effect="The job fails in its first pass over such rows.",
    harm="ruins",
    reach="default",
    workaround="Install transformers 4.",
    check="warning",
    job={"model_type": "qwen2_5_vl", "fsdp": True},
    cases=r"(update|rollout|vllm|device)\.\S+/qwen2_5_vl(/|$)",
    jobs=r"\w+/(\S+,)?model=qwen2_5_vl(-some-images)?$",
)
def qwen2_5_vl_crashes_under_transformers_5():
    """verl's forward pass for Qwen2.5-VL takes the vision tower's output for a tensor, at least on rows of text."""
    model = patched("qwen2_5_vl")
    positions = tensor([0, 1]).expand(4, 1, 2)
    return "BaseModelOutput" in str(raises(lambda: model(input_ids=tensor([[60, 61]]), position_ids=positions)))


@fault(
    "The legacy actor's gradient depends on the micro-batch size",
    effect="It averages the means of its micro-batches, so that a token of a short response counts for more.",
    harm="biases",
    reach="default",
    trigger={f"{ACTOR}.loss_agg_mode": "token-mean"},
    when="a mini-batch has several micro-batches",
    workaround="Set actor_rollout_ref.actor.loss_agg_mode=seq-mean-token-mean, which does not depend on the split.",
    source="DataParallelPPOActor.update_policy",
    check="warning",
    job={"micro_batches": True, "fsdp": True},
    cases=(
        r"update\.(actor/v0/llama|policy-term|split|speed-options/actor)|run\.plain-loop/v0"
        r"|metrics\.split/v0/(actor|critic/vf_clipfrac$)"
    ),
    only="verl-0.7",
)
def the_legacy_actor_depends_on_the_split():
    """The legacy actor averages the means of its micro-batches, so that `token-mean` favours short responses."""
    return abs(legacy_gradient_norm("actor", size=1) / legacy_gradient_norm("actor", size=2) - 1) > 0.01


@fault(
    "The critic's gradient depends on how the batch is split",
    effect=(
        "The value loss is a mean over its own micro-batch, so that the critic's step changes with the number of "
        "devices."
    ),
    harm="biases",
    reach="default",
    trigger={"algorithm.adv_estimator": "gae"},
    source="value_loss",
    check="warning",
    cases=r"update\.(ranks/|speed-options/|sequence-parallel/)?critic/",
    only="verl-0.8",
)
def the_value_loss_ignores_the_whole_batch():
    """The engine's value loss is a mean over its own micro-batch, whatever the size of the whole batch."""
    return engine_value_loss(batch_num_tokens=2) == engine_value_loss(batch_num_tokens=8)


@fault(
    "Resumed at an epoch's end, the v0 trainer repeats the first epoch's order",
    effect="A restarted run sees other batches than one that went through.",
    harm="biases",
    reach="common",
    trigger={"trainer.use_v1": False},
    cases=r"run\.resume/v0/shuffled",
)
def v0_repeats_an_order_after_resuming():
    """By design, v0 does not restore its sampler at an epoch's end. It then repeats the first epoch's order."""
    return not resumed_v0(step=2, steps_per_epoch=2).train_dataloader.load_state_dict.called


@fault(
    "An adaptive KL coefficient starts again at every resume",
    effect="A restarted run has another penalty than one that went through.",
    harm="biases",
    trigger={"algorithm.use_kl_in_reward": True, "algorithm.kl_ctrl.type": "adaptive"},
    workaround="When you resume, set algorithm.kl_ctrl.kl_coef to the last value in the logs.",
    check="warning",
    cases=r"run\.resume/\S+/adaptive-kl",
)
def the_kl_coefficient_is_not_saved():
    """An adaptive KL controller's coefficient is not in the checkpoint, and starts again after resuming."""
    return not hasattr(resumed_v0(step=1, steps_per_epoch=2).kl_ctrl_in_reward, "value")


@fault(
    "SFT skips a whole epoch when it resumes from the end of one",
    effect="The run ends early, with steps missing and the learning rate's schedule unfinished.",
    harm="ruins",
    reach="default",
    when="the checkpoint is from an epoch's last step, as with trainer.save_freq=after_each_epoch",
    workaround="Choose a trainer.save_freq whose multiples miss the ends of the epochs.",
    source="SFTTrainer.fit",
    check="warning",
    job={"trainer": "sft", "saves": True},
    cases=r"run\.resume/sft",
    jobs=r"sft/(on=\S+,)?resumed$",
)
def sft_skips_an_epoch_after_resuming():
    """Resumed at an epoch's end, SFT finds its data loader exhausted and skips an epoch."""
    return sft_steps(resumed_after=2) == 0


@fault(
    "SFT crashes with `test_freq=0`, or with a `test_freq` and no validation files",
    effect="The job fails when it would validate.",
    harm="ruins",
    trigger={"trainer.test_freq": "*"},
    workaround="Set trainer.test_freq=-1.",
    check="error",
    job={"trainer": "sft", "validates": False},
    cases=r"run\.no-validation",
    jobs=r"sft/trainer.test_freq=2$",
)
def sft_crashes_without_validation():
    """SFT crashes after a step with `test_freq=0`, or with a `test_freq` and no validation files."""
    return raises(lambda: sft_steps(test_freq=0)) and raises(lambda: sft_steps(test_freq=2))


@fault(
    "The v0 trainer saves no checkpoint while only the critic is trained",
    effect="A job that is stopped during the warm-up starts again from nothing.",
    harm="misleads",
    trigger={"trainer.critic_warmup": "*", "trainer.use_v1": False},
    source="RayPPOTrainer.fit",
    cases=r"run\.critic-warmup",
)
def v0_does_not_save_during_warm_up():
    """v0 saves no checkpoint while only the critic is trained, whatever `save_freq` says."""
    warming, usual = after_one_v0_step("trainer.critic_warmup=5"), after_one_v0_step()
    return usual._save_checkpoint.called and not warming._save_checkpoint.called


@fault(
    "On an NPU and under transformers 5, Qwen3-MoE and Qwen3-Next crash",
    effect="The job fails in its first forward pass.",
    harm="ruins",
    trigger={"trainer.device": "npu"},
    when="the model is Qwen3-MoE or Qwen3-Next, under transformers 5",
    workaround="Use transformers 4, or verl 0.9.",
    source="_qwen3_sparse_moe_routed_forward_npu",
    cases=r"device\.npu-code/qwen3_(moe|next)$",
)
def the_npu_patch_takes_the_router_for_a_linear_layer():
    """The router now gives a tuple. That raises before any operator of torch-npu is reached."""
    torch, modeling = import_module("torch"), import_module("transformers.models.qwen3_moe.modeling_qwen3_moe")
    block = modeling.Qwen3MoeSparseMoeBlock(modeling.Qwen3MoeConfig(hidden_size=8, moe_intermediate_size=8))
    name = "_qwen3_sparse_moe_routed_forward_npu"
    forward = server_function("../../models/transformers/npu_patch.py", name, torch=torch, F=torch.nn.functional)
    return isinstance(raises(lambda: forward(block, torch.ones(1, 2, 8))), AttributeError)
