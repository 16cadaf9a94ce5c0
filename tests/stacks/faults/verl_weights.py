"""The confirmed faults of verl's weight sync and exports."""

import asyncio
import inspect
import json
import shutil
import tempfile
from importlib import import_module
from pathlib import Path
from unittest import mock

from faults.direct import (
    ACTOR,
    FIXTURES,
    MODEL,
    ROLLOUT,
    after_one_v0_step,
    batches_after_resuming,
    compose,
    edited,
    fixture_tokenizer,
    get,
    raises,
)
from faults.direct_jobs import (
    as_dataclass,
    causal_model,
    launch_arguments_of_sglang,
    one_rank,
    saved_as_hf_model,
    server_function,
    server_method,
    sharded,
    with_lora,
)
from faults.registry import fault


@fault(
    "A sampler on other devices never gets the LoRA adapter",
    effect="Only the base weights are sent, so that every rollout of the run comes from the untrained model.",
    harm="ruins",
    reach="common",
    trigger={f"{MODEL}.lora_rank": "*", f"{ROLLOUT}.checkpoint_engine.backend": "*", f"{MODEL}.lora.merge": False},
    workaround="Set actor_rollout_ref.model.lora.merge=true.",
    source="ActorRolloutRefWorker.update_weights",
    check="error",
    job={"fsdp": True},
    sign="The sampler lacks the LoRA adapter",
    cases=r"sync\.weights/\S+/apart/lora$",
    jobs=r"\w+/\S*lora\S*sampler=apart",
)
def the_adapter_never_reaches_a_sampler_apart():
    """With LoRA and a sampler on other devices, only the base weights are sent, so that it never sees an update."""
    engine_class, sent = get("workers.engine.fsdp.transformer_impl.FSDPEngine"), []
    with one_rank():
        engine = mock.MagicMock(module=with_lora(causal_model()), _qat_enabled=False, _is_offload_param=False)
        engine.model_config.lora = {}
        sharded(engine.module)
        engine.get_per_tensor_param = lambda **keys: engine_class.get_per_tensor_param(engine, **keys)
        worker = mock.MagicMock(**{"config.rollout.checkpoint_engine.backend": "nccl", "actor.engine": engine})
        worker.checkpoint_engine.send_weights = mock.AsyncMock(
            side_effect=lambda weights, **_: sent.extend(dict(weights))
        )
        no_device = dict.fromkeys(("log_gpu_memory_usage", "load_fsdp_model_to_gpu"), mock.DEFAULT)
        with mock.patch.multiple(engine_class.__module__, **no_device, get_device_id=lambda: "cpu"):
            asyncio.run(inspect.unwrap(get("workers.engine_workers.ActorRolloutRefWorker").update_weights)(worker))
    return sent and not any("lora_" in name for name in sent)


@fault(
    "`enable_chunked_prefill=false` crashes the vLLM server",
    effect="The job fails as it starts its sampler.",
    harm="ruins",
    trigger={f"{ROLLOUT}.enable_chunked_prefill": False, f"{ROLLOUT}.name": "vllm"},
    when="max_num_batched_tokens is less than the model's context",
    workaround="Set actor_rollout_ref.rollout.enable_chunked_prefill=true.",
    check="warning",
    cases=r"sync\.engine-arguments/vllm/enable_chunked_prefill",
    raises="Frozen",
    jobs=r"\S*enable_chunked_prefill=false",
)
def chunked_prefill_cannot_be_turned_off():
    """With `enable_chunked_prefill=false`, the vLLM server writes to a frozen field of its config, and raises."""
    config = as_dataclass(compose("actor_rollout_ref.rollout.enable_chunked_prefill=false").actor_rollout_ref.rollout)
    validate = server_method("vllm", "_validate_configs", get_max_position_embeddings=lambda _: 32768)
    return "frozen" in str(raises(lambda: validate(mock.Mock(config=config))))


@fault(
    "`rollout.ignore_eos` does not reach the engine",
    effect="Samples end at their stop token, so that a benchmark at a fixed length measures less.",
    harm="misleads",
    trigger={f"{ROLLOUT}.ignore_eos": True},
    check="error",
    cases=r"sync\.engine-request/\w+/ignore_eos",
)
def ignore_eos_does_not_reach_the_engine():
    """`rollout.ignore_eos` is not in the request to SGLang, nor before verl 0.9 in that to vLLM."""
    config = compose("actor_rollout_ref.rollout.ignore_eos=true", "actor_rollout_ref.rollout.max_model_len=64")
    request = mock.Mock(side_effect=InterruptedError)
    server = mock.Mock(config=as_dataclass(config.actor_rollout_ref.rollout))
    generate = server_method("sglang", "generate", GenerateReqInput=request)
    raises(lambda: asyncio.run(generate(server, prompt_ids=[1], sampling_params={}, request_id="0")))
    return "ignore_eos" not in request.call_args.kwargs["sampling_params"]


@fault(
    "With LoRA, the saved `hf_model` has no weight that loads",
    effect="It is saved under peft's names, so that `from_pretrained` fills the whole model with noise.",
    harm="ruins",
    reach="common",
    trigger={f"{MODEL}.lora_rank": "*"},
    when="checkpoint.save_contents has hf_model",
    workaround="Export with `python -m verl.model_merger`.",
    source="FSDPCheckpointManager.save_checkpoint",
    check="error",
    job={"saves_hf_model": True, "fsdp": True},
    cases=r"export\.policy/\S+/saver/lora",
    jobs=r"\w+/\S*(lora_rank=\S*exported=saver|exported=saver,lora)",
)
def a_saved_lora_model_has_no_weight_that_loads():
    """With LoRA, `hf_model` is saved under peft's names, so that `from_pretrained` makes up every weight."""
    folder = saved_as_hf_model(with_lora(causal_model()), tempfile.mkdtemp(dir="."))
    _, about = import_module("transformers").AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    return "lm_head.weight" in about["missing_keys"]


@fault(
    "A checkpoint's own model code is not exported if transformers knows its model type",
    effect="The saver raises, and the merger writes a model that loads as the stock class.",
    harm="ruins",
    trigger={f"{MODEL}.trust_remote_code": True},
    workaround="Export with the merger, and copy the checkpoint's Python files beside the weights.",
    cases=r"export\.companions/\S+/custom-model",
)
def code_for_a_known_model_type_is_not_exported():
    """With a checkpoint's own code for a known model type, `hf_model` raises, and the merger drops the code."""
    folder = edited("llama", "config.json", auto_map={"AutoModelForCausalLM": "modeling_custom.CustomForCausalLM"})
    shutil.copytree(FIXTURES / "custom_code", folder, dirs_exist_ok=True)
    model = import_module("transformers").AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    return isinstance(raises(lambda: saved_as_hf_model(model, tempfile.mkdtemp(dir="."))), TypeError)


@fault(
    "`enable_prefix_caching=false` and `enable_chunked_prefill=false` do not reach vLLM",
    effect="The engine keeps its own default.",
    harm="misleads",
    trigger={f"{ROLLOUT}.enable_prefix_caching": False, f"{ROLLOUT}.name": "vllm"},
    source="build_cli_args_from_config",
    check="warning",
    cases=r"sync\.engine-arguments/vllm/enable_(prefix_caching|chunked_prefill)",
)
def prefix_caching_cannot_be_turned_off():
    """A switch that is false is left off vLLM's command line."""
    build = server_function("vllm_rollout/utils.py", "build_cli_args_from_config", json=json)
    return build({"enable_prefix_caching": False, "enable_chunked_prefill": False}) == []


@fault(
    "`data_parallel_size` reaches vLLM only with expert parallelism",
    effect="Each replica is given the devices of several engines, and starts one.",
    harm="misleads",
    trigger={f"{ROLLOUT}.data_parallel_size": "*", f"{ROLLOUT}.expert_parallel_size": 1, f"{ROLLOUT}.name": "vllm"},
    workaround="Set actor_rollout_ref.rollout.data_parallel_size=1.",
    source="vLLMHttpServer.launch_server",
    check="warning",
    cases=r"sync\.engine-arguments/vllm/data_parallel_size",
)
def vllm_is_started_without_data_parallelism():
    """Its command line has no such argument."""
    config = compose(f"{ROLLOUT}.name=vllm", f"{ROLLOUT}.data_parallel_size=4").actor_rollout_ref
    server = mock.MagicMock(config=as_dataclass(config.rollout), model_config=as_dataclass(config.model), nnodes=1)
    arguments, server.node_rank = mock.Mock(side_effect=InterruptedError), 0
    names = {"json": json, "os": import_module("os"), "build_cli_args_from_config": arguments}
    names |= {"version": (version := import_module("packaging.version")), "_VLLM_VERSION": version.parse("0.12")}
    launch = server_method("vllm", "launch_server", **names, build_vllm_profiler_args=lambda *_: {})
    stopped = raises(lambda: asyncio.run(launch(server)))
    assert isinstance(stopped, InterruptedError), stopped
    return "data_parallel_size" not in arguments.call_args.args[0]


@fault(
    "SGLang is started without room for a LoRA adapter",
    effect="The engine cannot take the adapter that is trained.",
    harm="ruins",
    reach="common",
    trigger={f"{MODEL}.lora_rank": "*", f"{ROLLOUT}.name": "sglang"},
    workaround="Set actor_rollout_ref.rollout.name=vllm.",
    check="warning",
    cases=r"sync\.engine-lora/sglang/rank",
)
def sglang_is_started_without_lora():
    """The arguments of the SGLang server have no `enable_lora`."""
    return "enable_lora" not in launch_arguments_of_sglang("actor_rollout_ref.model.lora_rank=8")


@fault(
    "SGLang is started with LoRA layers though it is sent merged weights",
    effect="The weights' names are not those of the engine's layers.",
    harm="ruins",
    trigger={f"{MODEL}.lora_rank": "*", f"{MODEL}.lora.merge": True, f"{ROLLOUT}.name": "sglang"},
    check="warning",
    cases=r"sync\.engine-lora/sglang/merged",
)
def sglang_expects_an_adapter_that_is_merged():
    """The SGLang server gets `enable_lora` whenever there is a rank, also if it will be sent merged weights."""
    keys = ("actor_rollout_ref.model.lora_rank=8", "actor_rollout_ref.model.lora.merge=true")
    return launch_arguments_of_sglang(*keys).get("enable_lora")


@fault(
    "Under FSDP2, a sampler gets the base weights in place of the merged LoRA model",
    effect="Every rollout of the run comes from the untrained model.",
    harm="ruins",
    trigger={f"{MODEL}.lora_rank": "*", f"{MODEL}.lora.merge": True, f"{ACTOR}.strategy": "fsdp2"},
    workaround="Set actor_rollout_ref.actor.strategy=fsdp.",
    source="FSDPEngine.get_per_tensor_param",
    check="error",
    sign="The sampler lacks the LoRA adapter",
    cases=r"sync\.weights/\S+/lora-merged-fsdp2",
)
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


@fault(
    "Under peft 0.21 and FSDP, the sampler gets an empty LoRA adapter",
    effect="Every rollout of the run comes from the untrained model.",
    harm="ruins",
    reach="common",
    trigger={f"{MODEL}.lora_rank": "*", f"{MODEL}.lora.merge": False, f"{ACTOR}.strategy": "fsdp"},
    under={"peft": "0.21.*"},
    workaround="Install peft 0.22 or later.",
    source="collect_lora_params",
    check="error",
    sign="The sampler lacks the LoRA adapter",
    cases=r"sync\.weights/\S+/colocated/lora(-preloaded|-of-some-layers)?$",
)
def the_adapter_is_empty_under_peft_0_21():
    """That peft looks for an adapter's tensors under names that have FSDP's wrappers in them, and finds none."""
    model, fsdp = with_lora(causal_model()), import_module("torch.distributed.fsdp").FullyShardedDataParallel
    policy = get("utils.fsdp_utils.get_fsdp_wrap_policy")(model, {}, is_lora=True)
    with one_rank():
        model = fsdp(model, auto_wrap_policy=policy, device_id=import_module("torch").device("cpu"))
        return not get("utils.fsdp_utils.collect_lora_params")(model, False, True)


@fault(
    "With `layered_summon` under FSDP2, the sampler does not get the LoRA adapter",
    effect="Every rollout of the run comes from the untrained model.",
    harm="ruins",
    trigger={f"{MODEL}.lora_rank": "*", f"{ROLLOUT}.layered_summon": True, f"{ACTOR}.strategy": "fsdp2"},
    workaround="Set actor_rollout_ref.rollout.layered_summon=false.",
    source="layered_summon_lora_params",
    check="error",
    sign="The sampler lacks the LoRA adapter",
    cases=r"sync\.weights/\S+/lora-by-layer",
)
def the_adapter_is_lost_layer_by_layer():
    """Gathered layer by layer under FSDP2, the adapter has none of its tensors under the installed peft."""
    collect = get("utils.fsdp_utils.collect_lora_params")
    with one_rank():
        model = sharded(with_lora(causal_model()))
        return collect(model, False, True).keys() - collect(model, True, True).keys()


@fault(
    "The merger exports a LoRA adapter with `lora_alpha` 0",
    effect="The exported adapter changes nothing, so that the served model is the untrained one.",
    harm="ruins",
    reach="common",
    trigger={f"{MODEL}.lora_rank": "*"},
    workaround="Write the run's lora_alpha into lora_adapter/adapter_config.json.",
    source="BaseModelMerger.save_lora_adapter",
    check="warning",
    job={"saves": True, "fsdp": True},
    cases=r"export\.(policy|companions)/\S+/merger/lora",
)
def the_merger_loses_lora_alpha():
    """The PPO trainer does not record `lora_alpha`, and the merger then writes 0."""
    folder, merger = tempfile.mkdtemp(dir="."), get("model_merger.fsdp_model_merger.FSDPModelMerger")
    instance = object.__new__(merger)
    instance.config = mock.Mock(target_dir=folder, local_dir=folder, hf_model_config_path=folder)
    instance.save_lora_adapter(with_lora(causal_model()).state_dict())
    recorded = "lora_train_meta" in inspect.getsource(import_module("verl.workers.fsdp_workers"))
    return not recorded and json.loads(Path(folder, "lora_adapter/adapter_config.json").read_text())["lora_alpha"] == 0


@fault(
    "A model with its own code cannot be saved with LoRA",
    effect="The job fails at its first checkpoint.",
    harm="ruins",
    trigger={f"{MODEL}.trust_remote_code": True, f"{MODEL}.lora_rank": "*"},
    check="warning",
    cases=r"export\.companions/\S+/new-architecture-with-lora",
)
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


@fault(
    "During the critic's warm-up, the v0 trainer samples from an engine that is asleep",
    effect="The engine has given up its weights, so that the second step's rollouts fail or are noise.",
    harm="ruins",
    trigger={"trainer.critic_warmup": "*", "trainer.use_v1": False, f"{ROLLOUT}.free_cache_engine": True},
    workaround="Set actor_rollout_ref.rollout.free_cache_engine=false.",
    source="RayPPOTrainer.fit",
    check="warning",
    cases=r"sync\.occasions/v0/critic-warmup",
)
def the_sampler_sleeps_through_the_warm_up():
    """While only the critic is trained, v0 puts the sampler to sleep after a rollout, and does not wake it."""
    manager = after_one_v0_step("trainer.critic_warmup=5").checkpoint_manager
    return [call[0] for call in manager.method_calls][-1] == "sleep_replicas"


@fault(
    "The v0 trainer skips a whole epoch when it resumes from the end of one",
    effect="The run ends early, with steps missing.",
    harm="ruins",
    reach="default",
    trigger={"trainer.use_v1": False},
    when="the checkpoint is from an epoch's last step",
    workaround="Choose a trainer.save_freq whose multiples miss the ends of the epochs.",
    source="RayPPOTrainer._load_checkpoint",
    cases=r"run\.resume/v0/\w+/epoch-end|run\.resumed-reference/v0|sync\.occasions/v0/resume",
    only="verl-0.7",
)
def v0_skips_an_epoch_after_resuming():
    """Resumed at an epoch's end, v0 finds its data loader exhausted and skips an epoch."""
    return batches_after_resuming("trainer.ppo.ray_trainer.RayPPOTrainer") == []


@fault(
    "The v1 trainer skips a whole epoch when it resumes from the end of one",
    effect="The run ends early, with steps missing.",
    harm="ruins",
    reach="default",
    trigger={"trainer.use_v1": True},
    when="the checkpoint is from an epoch's last step",
    workaround="Choose a trainer.save_freq whose multiples miss the ends of the epochs.",
    source="PPOTrainer._load_checkpoint",
    cases=r"run\.resume/v1/\w+/epoch-end|run\.resumed-reference/v1|sync\.occasions/v1/resume",
    only="verl-0.8",
)
def v1_skips_an_epoch_after_resuming():
    """Resumed at an epoch's end, v1 finds its data loader exhausted and skips an epoch."""
    return batches_after_resuming("trainer.main_ppo_sync.PPOTrainer") == []
