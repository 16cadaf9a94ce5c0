"""Tiny checkpoints of further architectures, each with the tokenizer and the processor of a fixture."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers

from rlconform.protocol import Unsupported

SIZES = {"intermediate_size": 128, "moe_intermediate_size": 48, "shared_expert_intermediate_size": 32}
SIZES |= {"num_experts": 4, "num_experts_per_tok": 2, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
SIZES |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
# For those that have them.
OTHERS: dict[str, Any] = dict.fromkeys(("num_local_experts", "n_routed_experts"), 4) | {
    "pad_token_id": None,
    "bos_token_id": None,
}
OTHERS |= dict.fromkeys(("n_group", "topk_group", "n_shared_experts", "first_k_dense_replace"), 1)
OTHERS |= dict.fromkeys(("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"), 16)
OTHERS |= {"norm_topk_prob": True}
OTHERS |= {"ffn_dim": 128, "word_embed_proj_dim": 64, "vocab_size_per_layer_input": 304, "global_head_dim": 16}
SHARED = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "head_dim")
THREE_AXES = {"rope_type": "default", "mrope_section": [4, 2, 2], "mrope_interleaved": True}
MOST_WEIGHTS = 5e6


def _config(fixture: dict[str, Any], model_type: str) -> Any:
    text = {name: fixture.get("text_config", fixture).get(name, 16) for name in (*SHARED, "eos_token_id")} | SIZES
    if model_type in ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"):
        text["layer_types"] = ["linear_attention", "full_attention"]
    if "vision_config" not in fixture:
        usual = transformers.AutoConfig.for_model(model_type)
        text |= {name: value for name, value in OTHERS.items() if hasattr(usual, name)}
        text |= {name: 0.0 for name in vars(usual) if name.endswith(("dropout", "pdrop"))}
        text |= {"num_key_value_heads": text["num_attention_heads"]} if "kv_lora_rank" in text else {}
        return transformers.AutoConfig.for_model(model_type, **text, tie_word_embeddings=False)
    parts = {name: value for name, value in fixture.items() if name.endswith("_token_id")}
    parts["text_config"] = text | {"rope_scaling": THREE_AXES}
    parts["vision_config"] = fixture["vision_config"] | {"deepstack_visual_indexes": [0]}
    if model_type == "qwen2_vl":
        parts["vision_config"] |= {
            "embed_dim": parts["vision_config"]["hidden_size"],
            "hidden_size": text["hidden_size"],
        }
    return transformers.AutoConfig.for_model(model_type, **parts, tie_word_embeddings=False)


def _built(folder: str, model_type: str) -> Any:
    config = _config(json.loads(Path(folder, "config.json").read_bytes()), model_type)
    vision = hasattr(config, "vision_config")
    kind = transformers.AutoModelForImageTextToText if vision else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        if kind.from_config(config).num_parameters() > MOST_WEIGHTS:
            raise ValueError("it has sizes of its own")
    (model := kind.from_config(config))(torch.tensor([[1, 2, 3]]))
    return model


@torch.no_grad()
def rebuild(folder: str, model_type: str, scale: float = 0.2) -> None:
    """In a copy of a fixture. Weights of the fixtures' own `scale` lose no fault in rounding."""
    if model_type not in transformers.CONFIG_MAPPING:
        raise Unsupported(f"the stack has no {model_type} architecture")
    model, generator = _built(folder, model_type), torch.Generator().manual_seed(0)
    for _, weight in sorted(model.named_parameters()):
        start = weight.mean().round() if weight.dim() == 1 and not weight.std() else 0  # A norm's is 0 or 1.
        weight.copy_((start + scale * torch.randn(weight.shape, generator=generator)).bfloat16())
    model.save_pretrained(folder)
