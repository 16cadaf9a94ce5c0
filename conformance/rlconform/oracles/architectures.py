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
SHARED = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "head_dim")
THREE_AXES = {"rope_type": "default", "mrope_section": [4, 2, 2], "mrope_interleaved": True}


def _config(fixture: dict[str, Any], model_type: str) -> Any:
    text = {name: fixture.get("text_config", fixture)[name] for name in (*SHARED, "eos_token_id")} | SIZES
    if model_type == "qwen3_next":
        text["layer_types"] = ["linear_attention", "full_attention"]
    if "vision_config" not in fixture:
        return transformers.AutoConfig.for_model(model_type, **text, tie_word_embeddings=False)
    parts = {name: value for name, value in fixture.items() if name.endswith("_token_id")}
    parts["text_config"] = text | {"rope_scaling": THREE_AXES}
    parts["vision_config"] = fixture["vision_config"] | {"deepstack_visual_indexes": [0]}
    return transformers.AutoConfig.for_model(model_type, **parts, tie_word_embeddings=False)


@torch.no_grad()
def rebuild(folder: str, model_type: str) -> None:
    """In a copy of a fixture. The weights are large, as the fixtures' are, so that no fault is lost in rounding."""
    if model_type not in transformers.CONFIG_MAPPING:
        raise Unsupported(f"the stack has no {model_type} architecture")
    config = _config(json.loads(Path(folder, "config.json").read_bytes()), model_type)
    vision = hasattr(config, "vision_config")
    model = (transformers.AutoModelForImageTextToText if vision else transformers.AutoModelForCausalLM).from_config(
        config
    )
    generator = torch.Generator().manual_seed(0)
    for _, weight in sorted(model.named_parameters()):
        start = weight.mean().round() if weight.dim() == 1 and not weight.std() else 0  # A norm's is 0 or 1.
        weight.copy_((start + 0.2 * torch.randn(weight.shape, generator=generator)).bfloat16())
    model.save_pretrained(folder)
