"""As `faults.py`, for what whole jobs meet in releases before 0.9.1. Nothing here uses rlconform."""

import asyncio
import inspect
import json
import shutil
import tempfile
from importlib import import_module
from pathlib import Path
from unittest import mock

from direct import (
    ACTOR,
    FIXTURES,
    LLAMA,
    after_one_v0_step,
    compose,
    edited,
    fixture_tokenizer,
    get,
    legacy_gradient_norm,
    raises,
    tensor,
)
from direct_jobs import (
    CRITIC,
    as_dataclass,
    calls_in,
    causal_model,
    fused,
    launch_arguments_of_sglang,
    one_rank,
    resumed_request,
    server_function,
    sharded,
    v1_trainer,
    with_lora,
)
from registry import fault


@fault(r"", raises="'set' object is not subscriptable")
def fsdp2_does_not_start_under_transformers_5():
    """`apply_fsdp2` indexes the model's `_no_split_modules`, which has become a set."""
    return "not subscriptable" in str(raises(lambda: get("utils.fsdp_utils.apply_fsdp2")(causal_model(), {}, {})))


@fault(r"", raises="'FSDPCriticConfig' object has no attribute 'model_config'")
def v1_crashes_with_a_critic():
    """v1 reads a `model_config` that the critic's config does not have, so that PPO does not start."""
    pools = mock.Mock(resource_pool_dict={"all": "pool"}, get_resource_pool=lambda _: "pool")
    trainer = mock.MagicMock(config=compose(*CRITIC), resource_pool_manager=pools)
    return "model_config" in str(raises(lambda: v1_trainer().init_workers(trainer)))


@fault(r"\S+/v1/\S*lora", raises="KeyError: 'actor_rollout_ref'")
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


@fault(r"config\.effect/v1/\S+\.bypass_mode", "verl-0.8")
def v1_crashes_in_bypass_mode():
    """In bypass mode, v1's step for the old log-probabilities returns None in place of the batch."""
    trainer = mock.Mock(config=compose("algorithm.rollout_correction.bypass_mode=true"))
    with mock.patch(f"{v1_trainer().__module__}.tq"):
        return v1_trainer()._compute_old_log_prob(trainer, mock.Mock(), {}) is None


@fault(r"reward\.extras/v1", raises="NoneType")
def v1_averages_a_missing_extra_number():
    """v1 fills in None for a row without one of a reward's extra numbers, and then takes the mean."""
    fills = "append(None)" in inspect.getsource(v1_trainer()._validate)
    average = get("trainer.ppo.metric_utils.process_validation_metrics")
    return fills and isinstance(raises(lambda: average(["s", "s"], ["a", "b"], {"format": [1, None]})), TypeError)


@fault(r"config\.effect/v0/\S+\.loss_scale_factor", "verl-0.7")
def the_legacy_actor_ignores_the_scale_factor():
    """The legacy actor never passes `loss_scale_factor` to its loss."""
    mode = f"{ACTOR}.loss_agg_mode=seq-mean-token-sum-norm"
    scaled = legacy_gradient_norm("actor", 2, mode, f"{ACTOR}.loss_scale_factor=1000")
    return scaled == legacy_gradient_norm("actor", 2, mode) > 0


@fault(r"update\.speed-options/\S*fused-kernels", raises=r"sparse tensor layout|AssertionError: $")
def fused_kernels_need_packing():
    """Without packing, the fused kernels give a padded tensor, where the loss needs a ragged one."""
    ids, engine = tensor([[60, 61]]), get("workers.engine.fsdp.transformer_impl.FSDPEngineWithLMHead")
    settings = {"use_remove_padding": False, "use_fused_kernels": True}
    batch = get("utils.tensordict_utils.get_tensordict")({"input_ids": ids, "loss_mask": ids * 0 + 1}, settings)
    with fused(causal_model()) as model:
        output = engine.prepare_model_outputs
        arguments = [mock.Mock(), model(input_ids=ids, return_dict=True), {}, batch, None]
        return not output(*arguments[: len(inspect.signature(output).parameters)])["log_probs"].is_nested


@fault(r"update\.speed-options/critic/\S*lora", raises="modules_to_save")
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


@fault(r"reward\.overlong/\S+/off-with-a-longer-buffer")
def a_buffer_that_is_off_is_still_checked():
    """DAPO's manager checks the buffer's length whether or not it is enabled."""
    config = compose("+reward.reward_kwargs={overlong_buffer_cfg:{enable:false,len:4096},max_resp_len:8}")
    manager = get("experimental.reward_loop.reward_manager.dapo.DAPORewardManager")
    return "max_resp_len must be larger" in str(raises(lambda: manager(config, fixture_tokenizer(), None)))


@fault(r"reward\.beside-a-model", raises="equal chunk")
def the_reward_workers_need_equal_shares():
    """The reward loop cuts a batch into one chunk for each worker, without padding it."""
    batch = get("protocol.DataProto").from_dict({"responses": tensor([[1]] * 6)})
    score = get("experimental.reward_loop.reward_loop.RewardLoopManager").compute_rm_score
    return "equal chunk" in str(raises(lambda: score(mock.Mock(reward_loop_workers=[None] * 4), batch)))


@fault(r"reward\.beside-a-model/v1", raises="missing 1 required positional argument")
def v1_cannot_score_beside_a_model():
    """v1 calls its method for a reward model on shared devices without one of that method's arguments."""
    trainer = v1_trainer()
    called = "self._compute_reward_colocate(batch)" in inspect.getsource(trainer._validate)
    return called and "metrics" in str(raises(lambda: trainer._compute_reward_colocate(mock.Mock(), mock.Mock())))


CALL_IN_XML = "<tool_call>\n<function=f>\n<parameter=value>\n{}\n</parameter>\n</function>\n</tool_call>"


@fault(r"rollout\.no-evaluation/qwen3_coder")
def the_xml_parser_evaluates_arguments():
    """The `qwen3_coder` parser passes an array's text to `eval`."""
    return calls_in("qwen3_coder", CALL_IN_XML.format("len('abc')"), "array") == [("f", {"value": 3})]


@fault(r"rollout\.broken-call/qwen3_coder")
def a_broken_call_costs_the_others():
    """The `qwen3_coder` parser gives up on the whole turn when one call has no `>` after its name."""
    whole = CALL_IN_XML.format("a")
    return calls_in("qwen3_coder", whole) and not calls_in("qwen3_coder", f"{whole}<tool_call>\n<function=f")


@fault(r"rollout\.routing/tool-call/spent")
def routing_is_not_cut_with_the_response():
    """The tool loop cuts an episode's tokens to the budget and not its experts, which then do not fit."""
    loop = import_module("verl.experimental.agent_loop.agent_loop")
    tool_loop = inspect.getsource(get("experimental.agent_loop.tool_agent_loop.ToolAgentLoop").run)
    experts = import_module("numpy").zeros((9, 1, 1))
    output = loop.AgentLoopOutput(
        prompt_ids=[1, 2], response_ids=[3, 4], response_mask=[1, 1], metrics={}, routed_experts=experts
    )
    worker = mock.Mock(tokenizer=fixture_tokenizer(), rollout_config=mock.Mock(prompt_length=2, response_length=2))
    error = raises(lambda: asyncio.run(loop.AgentLoopWorker._agent_loop_postprocess(worker, output, raw_prompt=[])))
    return "routed_experts=agent_data.routed_experts," in tool_loop and "expanded size" in str(error)


@fault(r"sync\.engine-arguments/vllm/enable_(prefix_caching|chunked_prefill)")
def prefix_caching_cannot_be_turned_off():
    """A switch that is false is left off vLLM's command line."""
    build = server_function("vllm_rollout/utils.py", "build_cli_args_from_config", json=json)
    return build({"enable_prefix_caching": False, "enable_chunked_prefill": False}) == []


@fault(r"sync\.engine-lora/sglang/rank")
def sglang_is_started_without_lora():
    """The arguments of the SGLang server have no `enable_lora`."""
    return "enable_lora" not in launch_arguments_of_sglang("actor_rollout_ref.model.lora_rank=8")


@fault(r"sync\.engine-lora/sglang/merged")
def sglang_expects_an_adapter_that_is_merged():
    """The SGLang server gets `enable_lora` whenever there is a rank, also if it will be sent merged weights."""
    keys = ("actor_rollout_ref.model.lora_rank=8", "actor_rollout_ref.model.lora.merge=true")
    return launch_arguments_of_sglang(*keys).get("enable_lora")


@fault(r"sync\.weights/\S+/lora-merged-fsdp2")
def a_merged_adapter_is_undone_before_it_is_sent():
    """The engine takes views of the merged weights, and restores the base before it reads them."""
    engine_class, name = get("workers.engine.fsdp.transformer_impl.FSDPEngine"), "model.layers.0.mlp.up_proj.weight"
    model = with_lora(causal_model())
    for key, weight in model.named_parameters():
        weight.data += "lora_B" in key
    with (
        one_rank(),
        mock.patch.multiple(
            engine_class.__module__,
            log_gpu_memory_usage=mock.DEFAULT,
            load_fsdp_model_to_gpu=mock.DEFAULT,
            get_device_id=lambda: "cpu",
        ),
    ):
        engine = mock.MagicMock(module=sharded(model), _qat_enabled=False, _is_offload_param=False)
        engine.model_config.lora = {"merge": True}
        sent = dict(engine_class.get_per_tensor_param(engine)[0])
    return sent[name].equal(causal_model().state_dict()[name].bfloat16())


@fault(r"sync\.weights/\S+/lora-by-layer")
def the_adapter_is_lost_layer_by_layer():
    """Gathered layer by layer under FSDP2, the adapter has none of its tensors under the installed peft."""
    collect = get("utils.fsdp_utils.collect_lora_params")
    with one_rank():
        model = sharded(with_lora(causal_model()))
        return collect(model, False, True).keys() - collect(model, True, True).keys()


@fault(r"export\.policy/\S+/merger/lora")
def the_merger_loses_lora_alpha():
    """The PPO trainer does not record `lora_alpha`, and the merger then writes 0."""
    folder, merger = tempfile.mkdtemp(dir="."), get("model_merger.fsdp_model_merger.FSDPModelMerger")
    instance = object.__new__(merger)
    instance.config = mock.Mock(target_dir=folder, local_dir=folder, hf_model_config_path=folder)
    instance.save_lora_adapter(with_lora(causal_model()).state_dict())
    recorded = "lora_train_meta" in inspect.getsource(import_module("verl.workers.fsdp_workers"))
    return not recorded and json.loads(Path(folder, "lora_adapter/adapter_config.json").read_text())["lora_alpha"] == 0


@fault(r"export\.companions/\S+/new-architecture-with-lora")
def custom_code_cannot_be_saved_with_lora():
    """The saver copies the code of peft's wrapper, in place of that of the model inside, and raises."""
    folder = edited("llama", "config.json", auto_map={"AutoModelForCausalLM": "modeling_custom.CustomForCausalLM"})
    shutil.copytree(FIXTURES / "custom_code", folder, dirs_exist_ok=True)
    model = with_lora(
        import_module("transformers").AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    )
    contents = import_module("omegaconf").OmegaConf.create({"save_contents": []})
    with one_rank():
        manager = get("utils.checkpoint.fsdp_checkpoint_manager.FSDPCheckpointManager")(
            model, processing_class=fixture_tokenizer(), checkpoint_config=contents
        )
        return "peft" in str(raises(lambda: manager.save_checkpoint(tempfile.mkdtemp(dir="."))))


@fault(r"metrics\.dumps", raises="not JSON serializable")
def dumps_do_not_take_numpy_values():
    """A reward's extra numbers come in NumPy arrays, whose integers the dump cannot write."""
    dump = get("trainer.ppo.ray_trainer.RayPPOTrainer")._dump_generations
    extras = {"letters": import_module("numpy").array([1])}
    error = raises(lambda: dump(mock.Mock(global_steps=1), ["q"], ["a"], ["1"], [0], extras, tempfile.mkdtemp(dir=".")))
    return "not JSON serializable" in str(error)


@fault(r"sync\.occasions/v0/critic-warmup")
def the_sampler_sleeps_through_the_warm_up():
    """While only the critic is trained, v0 puts the sampler to sleep after a rollout, and does not wake it."""
    manager = after_one_v0_step("trainer.critic_warmup=5").checkpoint_manager
    return [call[0] for call in manager.method_calls][-1] == "sleep_replicas"


@fault(r"rollout\.interrupted", raises="numpy.ndarray")
def a_resume_cannot_join_the_routing():
    """The client joins the experts of a resumed rollout with `torch.cat`, and vLLM gives them as NumPy arrays."""
    experts = import_module("numpy").zeros((2, 1, 1))
    return "numpy.ndarray" in str(raises(lambda: resumed_request(routed_experts=experts)))


@fault(r"rollout\.resumed-budget")
def a_resume_has_a_whole_budget():
    """The agent loops give a request no `max_tokens`, and the client then gives its resumes none either."""
    loop = inspect.getsource(get("experimental.agent_loop.agent_loop.AgentLoopWorker").generate_sequences)
    return "max_tokens" not in loop and resumed_request() == {}
