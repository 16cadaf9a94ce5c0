"""Untrained models of about 100,000 parameters, whose vocabulary is the few words of the toy tasks."""

from pathlib import Path
from typing import Any

import torch
import transformers

CALL = '<tool_call>{"name": "roll", "arguments": {}}</tool_call>'  # One token, so that chance can find it.
NAMES = ("endoftext", "im_start", "im_end", "vision_start", "vision_end", "image_pad", "video_pad")
SPECIAL = [f"<|{name}|>" for name in NAMES]
WORDS = [*"0123456789?", "user", "assistant", "tool", CALL, *SPECIAL]
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }}{% endfor %}{% endif %}"
    "<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant{% endif %}"
)


def _tokenizer() -> Any:
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    tokenizer = transformers.Qwen2Tokenizer(vocab=vocabulary, merges=[], eos_token="<|im_end|>", chat_template=TEMPLATE)
    tokenizer.add_tokens(SPECIAL, special_tokens=True)
    tokenizer.add_tokens([word for word in WORDS if len(word) > 1 and word not in SPECIAL])
    return tokenizer


def write_model(folder: Path, model_type: str) -> None:
    """`qwen3`, or `qwen3_5` or `qwen3_5_moe` with a vision tower."""
    tokenizer, ids = _tokenizer(), {name: WORDS.index(f"<|{name}|>") for name in NAMES}
    text: dict[str, Any] = {"vocab_size": len(WORDS), "hidden_size": 64, "num_hidden_layers": 2, "head_dim": 16}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "eos_token_id": ids["im_end"], "bos_token_id": None}
    experts = {"num_experts": 4, "num_experts_per_tok": 2}
    widths = {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
    text |= experts | widths if model_type.endswith("moe") else {"intermediate_size": 128}
    torch.manual_seed(0)
    if model_type == "qwen3":
        config = transformers.AutoConfig.for_model(model_type, **text)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        return

    linear = {"num_key_heads": 2, "num_value_heads": 4, "key_head_dim": 16, "value_head_dim": 16}
    rope = {"rope_type": "default", "rope_theta": 10000.0, "partial_rotary_factor": 0.75, "mrope_section": [2, 2, 2]}
    text |= {f"linear_{name}": size for name, size in linear.items()}
    text |= {"layer_types": ["linear_attention", "full_attention"], "rope_parameters": rope}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 64}
    config = transformers.AutoConfig.for_model(
        model_type,
        text_config=text,
        vision_config=vision | {"patch_size": 4, "num_position_embeddings": 16},
        **{f"{name}_token_id": ids[f"{name}_pad"] for name in ("image", "video")},
        **{f"{name}_token_id": ids[name] for name in ("vision_start", "vision_end")},
    )
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    pixels = {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 4096}}
    transformers.Qwen3VLProcessor(
        image_processor=transformers.Qwen2VLImageProcessor(**pixels),
        video_processor=transformers.Qwen3VLVideoProcessor(**pixels),
        tokenizer=tokenizer,
        chat_template=TEMPLATE,
    ).save_pretrained(folder)
