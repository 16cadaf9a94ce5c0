"""The confirmed faults of verl on vLLM and Megatron. Showing one needs that engine, and none of its kernels."""

import asyncio
from contextlib import contextmanager
from importlib import import_module
from types import SimpleNamespace
from unittest import mock

from faults.direct import ACTOR, MODEL, ROLLOUT, get, raises
from faults.direct_jobs import causal_model, one_rank, server_method, sharded, with_lora
from faults.registry import fault

MEGATRON = {f"{ACTOR}.strategy": "megatron"}


@contextmanager
def megatron_on_one_rank():
    state = import_module("megatron.core.parallel_state")
    with one_rank(), mock.patch("torch.cuda.current_device", return_value="cpu"):
        state.initialize_model_parallel(create_gloo_process_groups=False)
        try:
            yield
        finally:
            state.destroy_model_parallel()


@fault(
    "Without the distributed optimizer, a job on Megatron crashes as it syncs its weights",
    effect="The job fails before its first step.",
    harm="ruins",
    trigger=MEGATRON | {f"{ACTOR}.megatron.use_distributed_optimizer": False},
    workaround=f"Set {ACTOR}.megatron.use_distributed_optimizer=true.",
    source="load_megatron_model_to_gpu",
    check="error",
    cases=r"megatron\.\S+whole-optimizer",
    engine="megatron",
    jobs=r"\S*use_distributed_optimizer=false",
)
def megatron_needs_its_distributed_optimizer():
    """Megatron then keeps no buffer of the parameters, and verl reads that buffer's size."""
    torch, distributed = import_module("torch"), import_module("megatron.core.distributed")
    config = import_module("megatron.core.transformer").TransformerConfig(
        num_layers=1, num_attention_heads=1, hidden_size=4
    )

    def error_with(sharded_optimizer):
        settings = distributed.DistributedDataParallelConfig(use_distributed_optimizer=sharded_optimizer)
        model = distributed.DistributedDataParallel(config, settings, torch.nn.Linear(4, 4))
        return raises(lambda: get("utils.megatron_utils.load_megatron_model_to_gpu")([model], False, False))

    with megatron_on_one_rank():
        return not error_with(True) and "storage" in str(error_with(False))


@fault(
    "Entropy in chunks crashes Megatron's backward pass",
    effect="The job fails at the first update whose pass has more tokens than a chunk, which by default is 2,048.",
    harm="ruins",
    trigger=MEGATRON | {f"{ACTOR}.megatron.entropy_from_logits_with_chunking": True, f"{ACTOR}.entropy_coeff": "*"},
    workaround=f"Set {ACTOR}.megatron.entropy_from_logits_with_chunking=false.",
    source="vocab_parallel_entropy_with_chunking",
    check="warning",
    cases=r"megatron\.\S+chunked-entropy",
    engine="megatron",
)
def chunked_entropy_has_no_backward_pass():
    """The chunks are views of one tensor, which each chunk's backward pass changes in place."""
    torch, entropy = import_module("torch"), get("utils.megatron.tensor_parallel.vocab_parallel_entropy_with_chunking")

    def error_at(tokens):
        return raises(lambda: entropy(torch.zeros(1, tokens, 4, requires_grad=True) + 1).sum().backward())

    with megatron_on_one_rank():
        return not error_at(2048) and "inplace operation" in str(error_at(2049))


@fault(
    "On Megatron, `optim.betas` is ignored",
    effect="Adam runs with 0.9 and 0.999, whatever the config says.",
    harm="biases",
    trigger=MEGATRON | {f"{ACTOR}.optim.betas": "*"},
    workaround=f"Set adam_beta1 and adam_beta2 in +{ACTOR}.optim.override_optimizer_config.",
    source="init_megatron_optim_config",
    check="warning",
    cases=r"megatron\.plain-loop/own-betas",
    engine="megatron",
)
def megatron_ignores_the_betas():
    """The config that Megatron's optimizer gets has its own defaults."""
    ours = get("workers.config.McoreOptimizerConfig")(lr=1e-3, betas=(0.8, 0.9))
    theirs = get("utils.megatron.optimizer.init_megatron_optim_config")(ours)
    return (theirs.adam_beta1, theirs.adam_beta2) == (0.9, 0.999)


@fault(
    "A single request to vLLM cannot be aborted",
    effect="It samples on to its end. No trainer of verl's own aborts a single request.",
    harm="misleads",
    trigger={f"{ROLLOUT}.name": "vllm"},
    source="vLLMHttpServer.abort_request",
    cases=r"vllm\.server/abort-one",
    engine="vllm",
)
def a_single_request_is_not_found():
    """vLLM files a request under an id of its own, and verl looks for the caller's."""
    request = SimpleNamespace(request_id="1", external_req_id=None)
    import_module("vllm.v1.engine.input_processor").InputProcessor.assign_request_id(request)
    server = mock.MagicMock(node_rank=0)
    server.engine.output_processor.request_states = {request.request_id: mock.Mock()}
    return "not found" in asyncio.run(server_method("vllm", "abort_request")(server, "1")).get("error", "")


def sent_by_fsdp(model):
    """In the first sync."""
    engine_class = get("workers.engine.fsdp.transformer_impl.FSDPEngine")
    with one_rank():
        engine = mock.MagicMock(module=model, _qat_enabled=False, _is_offload_param=False)
        engine.model_config.lora = {}
        sharded(model)
        no_device = dict.fromkeys(("log_gpu_memory_usage", "load_fsdp_model_to_gpu"), mock.DEFAULT)
        with mock.patch.multiple(engine_class.__module__, **no_device, get_device_id=lambda: "cpu"):
            return list(engine_class.get_per_tensor_param(engine, base_sync_done=False)[0])


def vllm_model_with(name):
    """As far as vLLM's loaders look at one. It has only the weight of that name."""
    weight = mock.Mock()
    return mock.Mock(quant_config=None, named_parameters=lambda **_: [(name, weight)], named_modules=list), weight


@fault(
    "With LoRA on a Llama, the first weight sync to vLLM hangs",
    effect="vLLM raises on the embedding's name, and the trainer waits for it without end.",
    harm="ruins",
    reach="common",
    trigger={f"{MODEL}.lora_rank": "*", f"{ROLLOUT}.name": "vllm", f"{ROLLOUT}.load_format": "dummy"},
    when="vLLM can put an adapter on the model's embedding, as on a Llama's",
    workaround=f"Set {ROLLOUT}.load_format=safetensors.",
    source="replace_lora_wrapper",
    cases=r"vllm\.sync/\S+lora",
    only="verl-0.8.0",
    engine="vllm",
)
def the_base_weights_do_not_fit_vllm_under_lora():
    """vLLM wraps the embedding too, and verl renames only the weights that peft wraps."""
    llama = import_module("vllm.model_executor.models.llama")
    sent = [
        (name[len("model.") :], tensor) for name, tensor in sent_by_fsdp(with_lora(causal_model())) if "embed" in name
    ]
    model, _ = vllm_model_with("embed_tokens.base_layer.weight")
    error = raises(lambda: llama.LlamaModel.load_weights(model, sent))
    return "embed_tokens" in llama.LlamaForCausalLM.embedding_modules and isinstance(error, KeyError)


@fault(
    "Under transformers 5, vLLM never gets a Qwen3-MoE's experts",
    effect="The sampler's experts keep their dummy weights, and nothing raises.",
    harm="ruins",
    reach="common",
    trigger={f"{ROLLOUT}.name": "vllm"},
    when="the model is a Qwen3-MoE on FSDP, and transformers has a version from 5 on",
    workaround="Install transformers 4, or upgrade verl.",
    source="FSDPEngine.get_per_tensor_param",
    cases=r"vllm\.sync/\S+/moe",
    only="verl-0.8.0",
    engine="vllm",
)
def fused_experts_are_dropped_by_vllm():
    """transformers 5 keeps all experts in one tensor, under a name that vLLM's loader skips."""
    qwen, policy = import_module("vllm.model_executor.models.qwen3_moe"), causal_model("Qwen3Moe", num_experts=2)
    sent = [(name[len("model.") :], tensor) for name, tensor in sent_by_fsdp(policy) if ".0.mlp.experts" in name]
    model, weight = vllm_model_with("layers.0.mlp.experts.w13_weight")
    model.config.num_experts, model.num_redundant_experts = 2, 0
    model.get_expert_mapping = lambda: qwen.Qwen3MoeModel.get_expert_mapping(model)
    qwen.Qwen3MoeModel.load_weights(model, sent)
    dropped = bool(sent) and not weight.weight_loader.called
    qwen.Qwen3MoeModel.load_weights(model, [("layers.0.mlp.experts.0.up_proj.weight", None)])
    return dropped and weight.weight_loader.called
