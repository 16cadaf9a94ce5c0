"""Each real engine alone, without a stack. If that fails, a stack's failure on it says nothing."""


def vllm(model: str, device: str) -> None:
    from vllm import LLM, SamplingParams

    engine = LLM(model, max_model_len=64, enforce_eager=True, gpu_memory_utilization=0.2)
    engine.generate([{"prompt_token_ids": [48, 49]}], SamplingParams(max_tokens=2, top_k=2, logprobs=0))


def megatron(model: str, device: str) -> None:
    import torch
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.models.gpt import GPTModel, gpt_layer_specs
    from megatron.core.transformer import TransformerConfig

    torch.distributed.init_process_group({"cuda": "nccl", "npu": "hccl"}.get(device))
    parallel_state.initialize_model_parallel()
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    config = TransformerConfig(num_layers=1, hidden_size=64, num_attention_heads=4, normalization="RMSNorm")
    layer = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec()
    ids = torch.arange(8, device=device)[None]
    GPTModel(config, layer, 128, 8).to(device)(ids, ids, None, labels=ids).sum().backward()
