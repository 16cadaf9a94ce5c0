"""As `faults.py`, for rewards, tool calls, weights, exports and metrics. Nothing here uses rlconform."""

import asyncio
import inspect
import re
import shutil
import tempfile
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from direct import (
    ACTOR,
    FIXTURES,
    LLAMA,
    compose,
    edited,
    fixture_tokenizer,
    get,
    raises,
    tensor,
)
from direct_jobs import (
    CRITIC,
    as_dataclass,
    budgets_of_the_critic,
    calls_in,
    causal_model,
    dispatched_loss,
    extras_in_a_batch,
    fused,
    one_rank,
    saved_as_hf_model,
    server_method,
    sft_text,
    sharded,
    v1_trainer,
    what_the_reward_function_gets,
    with_lora,
)
from registry import fault


@fault(r"config\.effect/\S+\.clip_ratio$")
def clip_ratio_alone_does_nothing():
    """`actor.clip_ratio` has no effect, since `clip_ratio_low` and `clip_ratio_high` have defaults of their own."""
    return (
        dispatched_loss(f"{ACTOR}.clip_ratio=5") == dispatched_loss() != dispatched_loss(f"{ACTOR}.clip_ratio_high=5")
    )


@fault(r"config\.effect/\S+\.grad_clip$")
def grad_clip_does_nothing():
    """The model engine clips at `optim.clip_grad`, and ignores the actor's and the critic's `grad_clip`."""
    config = compose(f"{ACTOR}.grad_clip=0.1", "critic.grad_clip=0.1", *CRITIC)
    return (
        as_dataclass(config.actor_rollout_ref.actor).optim.clip_grad == as_dataclass(config.critic).optim.clip_grad == 1
    )


@fault(r"config\.effect/\S+\.loss_type$")
def the_bypass_loss_never_reaches_the_worker():
    """In bypass mode the trainer chooses the loss after the workers have their config: `loss_type` is unused."""
    keys = ("algorithm.rollout_correction.bypass_mode=true", "algorithm.rollout_correction.loss_type=reinforce")
    return dispatched_loss(*keys) == dispatched_loss()


@fault(r"config\.unread")
def declared_keys_are_read_nowhere():
    """The config declares keys that no code reads, such as `rollout.over_sample_rate`."""
    files = Path(import_module("verl").__file__).parent.rglob("*.py")
    uses = [line for file in files for line in file.read_text().splitlines() if "over_sample_rate" in line]
    return "over_sample_rate" in compose().actor_rollout_ref.rollout and all(
        re.search(r"#|: float", line) for line in uses
    )


@fault(r"tokens\.sft/arguments-as-text")
def sft_encodes_arguments_twice():
    """SFT hands a call's arguments to the template as they are stored, so that JSON text is encoded twice."""
    return r'"{\"a\": 1}"' in sft_text('{"a": 1}')


@fault(r"update\.token-budget/\S+/critic")
def the_critic_ignores_its_token_budget():
    """The critic's passes take `ppo_infer_max_token_len_per_gpu`, which its config file lacks, as their budget."""
    return budgets_of_the_critic("critic.ppo_max_token_len_per_gpu=48").infer_max_token_len_per_gpu > 48


@fault(r"update\.speed-options/critic/\S*lora")
def a_critic_cannot_have_lora():
    """A critic with `lora_rank` is wrapped as a causal language model, which raises AttributeError."""
    critic = import_module("transformers").AutoModelForTokenClassification.from_pretrained(LLAMA, num_labels=1)
    return isinstance(raises(lambda: with_lora(critic)), AttributeError)


@fault(r"update\.speed-options/\S*fused-kernels\+fsdp2")
def fused_kernels_read_a_sharded_head():
    """Under FSDP2 the fused kernels read the weight of an untied head that was never gathered, and raise."""
    with one_rank(), fused(causal_model()) as model:
        sharded(model)
        return "DTensor" in str(raises(lambda: model(input_ids=tensor([[60, 61]]), return_dict=True)))


@fault(r"update\.logit-transforms/\S+/fused")
def fused_kernels_skip_what_follows_the_head():
    """The fused kernels apply the head themselves, and leave out Gemma's soft cap and Granite's scale."""
    model, ids = causal_model("Granite", logits_scaling=4.0), tensor([[60, 61]])
    right = model(input_ids=ids).logits[0, 0].log_softmax(-1)[61]
    with fused(model):
        return abs(model(input_ids=ids, return_dict=True).log_probs[0, 0] - right) > 0.1


@fault(r"update\.distillation/\S+/top-k/\S*fused-kernels")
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


@fault(r"reward\.arguments/\S+/source-key")
def reward_fn_key_is_ignored():
    """The reward managers read the column `data_source`, whatever `data.reward_fn_key` names."""
    return what_the_reward_function_gets("data.reward_fn_key=task")["data_source"] == "openai/gsm8k"


@fault(r"reward\.arguments/\S+/older-key")
def the_older_reward_key_is_ignored():
    """`custom_reward_function.path` is still accepted outside of `reward`, and the built-in scorer runs."""
    older = import_module("importlib.util").find_spec("verl.trainer.main_ppo_sync")
    source = inspect.getsource(import_module("verl.trainer.main_ppo_sync" if older else "verl.trainer.main_ppo"))
    return "migrate_legacy" not in source and not what_the_reward_function_gets(key="custom_reward_function.path")


@fault(r"reward\.placement/v1/\S+/numpy")
def v1_drops_a_numpy_score():
    """v1 cannot store a score of type `numpy.float32`, and loses each sample that has one."""
    loop = import_module("verl.experimental.agent_loop.agent_loop")
    output = loop.AgentLoopOutput(prompt_ids=[1], response_ids=[2], response_mask=[1], metrics={})
    output.reward_score = import_module("numpy").float32(0.5)
    return isinstance(raises(output.as_dict), TypeError)


@fault(r"reward\.extras/v0")
def the_first_row_decides_the_extra_keys():
    """v0 takes a reward's extra keys from the first row: others are lost, and a row without one raises KeyError."""
    lost = "format" not in extras_in_a_batch({}, {"format": 1})
    return lost and isinstance(raises(lambda: extras_in_a_batch({"format": 1}, {})), KeyError)


XML = "<tool_call>\n<function=f>\n<parameter=value>\n{}\n</parameter>\n</function>\n</tool_call>"
JSON = '<tool_call>{{"name": "{}", "arguments": {{}}}}</tool_call>'


@fault(r"rollout\.call-arguments/qwen3_coder")
def the_xml_parser_misreads_values():
    """The `qwen3_coder` parser reads the text `null` as None, and arrays and nullable types as Python."""
    values = [
        calls_in("qwen3_coder", XML.format(text), kind) for text, kind in (("null", "string"), ("[true]", "array"))
    ]
    return values == [[("f", {"value": None})], [("f", {"value": "[true]"})]]


@fault(r"rollout\.call-arguments/(glm|seed|minimax)")
def parsers_ignore_the_schema():
    """The GLM, Seed and MiniMax parsers strip each value and read it as JSON, even where the schema says text."""
    texts = {
        "glm": "<tool_call>f\n<arg_key>value</arg_key><arg_value>1.10</arg_value></tool_call>",
        "seed": "<seed:tool_call><function=f><parameter=value>1.10</parameter></function></seed:tool_call>",
        "minimax": '<minimax:tool_call><invoke name="f"><parameter name="value">1.10</parameter></invoke>'
        "</minimax:tool_call>",
    }
    return all(calls_in(name, text) == [("f", {"value": 1.1})] for name, text in texts.items())


@fault(r"rollout\.(call-arguments|calls)/gemma4")
def the_gemma_parser_reads_only_flat_values():
    """The Gemma 4 parser cuts arrays, objects and text of several lines short, and misses a name with a dash."""
    array, dashed = (f"<|tool_call>call:{call}<tool_call|>" for call in ("f{value:[1,2]}", "web-search{}"))
    return calls_in("gemma4", array, "array") == [("f", {"value": "[1"})] and not calls_in("gemma4", dashed)


@fault(r"rollout\.calls/kimi")
def the_kimi_parser_guesses_the_name():
    """The Kimi parser guesses the tool from `functions.NAME:0`, and fails for a dash or a name within another."""
    call = "<|tool_call_begin|>functions.f_2:0<|tool_call_argument_begin|>{}<|tool_call_end|>"
    return calls_in("kimi", f"<|tool_calls_section_begin|>{call}", names=("f", "f_2")) == [("functions.f_2:0", {})]


@fault(r"rollout\.thought")
def a_call_in_a_thought_is_run():
    """The parsers find calls inside a thought too, and the tool loop runs them."""
    return len(calls_in("hermes", f"<think>{JSON.format('draft')}</think>{JSON.format('f')}")) == 2


@fault(r"sync\.weights/\S+/apart/lora$")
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


@fault(r"sync\.engine-arguments/vllm/enable_chunked_prefill", raises="Frozen")
def chunked_prefill_cannot_be_turned_off():
    """With `enable_chunked_prefill=false`, the vLLM server writes to a frozen field of its config, and raises."""
    config = as_dataclass(compose("actor_rollout_ref.rollout.enable_chunked_prefill=false").actor_rollout_ref.rollout)
    validate = server_method("vllm", "_validate_configs", get_max_position_embeddings=lambda _: 32768)
    return "frozen" in str(raises(lambda: validate(mock.Mock(config=config))))


@fault(r"sync\.engine-request/\w+/ignore_eos")
def ignore_eos_does_not_reach_the_engine():
    """`rollout.ignore_eos` is not in the request to SGLang, nor before verl 0.9 in that to vLLM."""
    config = compose("actor_rollout_ref.rollout.ignore_eos=true", "actor_rollout_ref.rollout.max_model_len=64")
    request = mock.Mock(side_effect=InterruptedError)
    server = mock.Mock(config=as_dataclass(config.actor_rollout_ref.rollout))
    generate = server_method("sglang", "generate", GenerateReqInput=request)
    raises(lambda: asyncio.run(generate(server, prompt_ids=[1], sampling_params={}, request_id="0")))
    return "ignore_eos" not in request.call_args.kwargs["sampling_params"]


@fault(r"export\.policy/\S+/saver/lora")
def a_saved_lora_model_has_no_weight_that_loads():
    """With LoRA, `hf_model` is saved under peft's names, so that `from_pretrained` makes up every weight."""
    folder = saved_as_hf_model(with_lora(causal_model()), tempfile.mkdtemp(dir="."))
    _, about = import_module("transformers").AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    return "lm_head.weight" in about["missing_keys"]


@fault(r"metrics\.step/v1/clip-ratios")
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


@fault(r"metrics\.split/\S+/(actor/(ppo_kl|pg_clipfrac)|critic/vf_clipfrac)")
def diagnostics_are_means_of_means():
    """`ppo_kl` and the clip fractions are plain means over the micro-batches, however many tokens each has."""
    metric = get("utils.metric.Metric")
    source = inspect.getsource(get("workers.utils.losses.ppo_loss"))
    (ppo_kl,) = metric.from_dict({"ppo_kl": 1.0}, aggregation=get("utils.metric.AggregationType").MEAN).values()
    ppo_kl.append(0.0)
    return re.search(r"from_dict\(pg_metrics, aggregation=AggregationType.MEAN", source) and ppo_kl.aggregate() == 0.5


@fault(r"reward\.beside-a-model/v1/shared", raises="data_source")
def v1_scores_beside_a_model_without_the_row():
    """With a reward model on shared devices, v1 gives the reward managers only the prompt, and they raise KeyError."""
    torch, tensordict = map(import_module, ("torch", "tensordict"))
    ids = torch.nested.as_nested_tensor([tensor([60])], layout=torch.jagged)
    data = tensordict.TensorDict({"prompts": ids, "responses": ids, "raw_prompt": [[0]]}, 1)
    trainer = mock.MagicMock(**{"tokenizer.pad_token_id": 0, "_lengths_to_mask.return_value": tensor([[1]])})
    with mock.patch("transfer_queue.kv_batch_get", return_value=data) as fetch:
        raises(lambda: v1_trainer()._compute_reward_colocate(trainer, mock.MagicMock(__len__=lambda _: 1)))
    given = trainer.reward_loop_manager.compute_rm_score.call_args.args[0]
    return "data_source" not in [*fetch.call_args.kwargs["select_fields"], *given.non_tensor_batch]


@fault(r"reward\.group-filter/v0")
def v0_ignores_the_group_filter():
    """v0 accepts `algorithm.filter_groups`, and trains on every group."""
    config = compose("+algorithm.filter_groups={enable:true,metric:acc}")
    accepted = not raises(lambda: get("utils.config.validate_config")(config, False, False))
    return accepted and "filter_groups" not in inspect.getsource(import_module("verl.trainer.ppo.ray_trainer"))


@fault(r"rollout\.aborted/v0", raises="NoneType")
def an_aborted_sample_has_no_log_probs():
    """With `calculate_log_probs`, a sample without tokens has None for them, and v0 raises as it builds the batch."""
    return isinstance(raises(lambda: extras_in_a_batch({}, {}, log_probs=[tensor([[0.0]]), None])), TypeError)


@fault(r"run\.retention/\w+/resumed")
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


@fault(r"data\.image-form/sft/path")
def sft_takes_no_path_for_an_image():
    """SFT raises a TypeError about string indices for an image that is given as a path."""
    return isinstance(raises(lambda: get("utils.dataset.vision_utils.process_image")("bytes.png")), TypeError)


@fault(r"data\.sft-neighbours/other-arguments")
def sft_trains_on_its_neighbours_arguments():
    """A call in an SFT row gets the arguments of every other call in the file, as nulls that are trained on."""
    return '"b": null' in sft_text({"a": 1}, {"b": 2})


@fault(r"rollout\.agent-loop/v1/smallest")
def v1_needs_more_of_an_agent_loop():
    """v1 drops the fields that an agent loop left at their defaults, such as `num_turns`, and then raises for them."""
    loop = import_module("verl.experimental.agent_loop.agent_loop")
    output = loop.AgentLoopOutput(prompt_ids=[1], response_ids=[2], response_mask=[1], metrics={})
    needed = 'pop("num_turns")' in inspect.getsource(v1_trainer()._compute_metrics)
    return needed and raises(lambda: output.as_dict()["num_turns"])


@fault(r"export\.companions/\S+/custom-model")
def code_for_a_known_model_type_is_not_exported():
    """With a checkpoint's own code for a known model type, `hf_model` raises, and the merger drops the code."""
    folder = edited("llama", "config.json", auto_map={"AutoModelForCausalLM": "modeling_custom.CustomForCausalLM"})
    shutil.copytree(FIXTURES / "custom_code", folder, dirs_exist_ok=True)
    model = import_module("transformers").AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    return isinstance(raises(lambda: saved_as_hf_model(model, tempfile.mkdtemp(dir="."))), TypeError)
