"""The fixture checkpoints, and the edits that turn one into a checkpoint with a twist."""

import array
import itertools
import json
import math
import random
import shutil
import struct
from pathlib import Path
from typing import Any

from rlconform.resources import FIXTURES

VISION_MODELS = ("qwen3_5", "qwen3_5_moe", "qwen2_5_vl")
MODELS = (*VISION_MODELS, "llama")
EXPERT = {"gate": [32, 64], "up": [32, 64], "down": [64, 32]}


def update(file: Path, **values: Any) -> None:
    file.write_text(json.dumps({**json.loads(file.read_bytes()), **values}))


def _add_code(folder: Path, module: str) -> None:
    shutil.copyfile(FIXTURES / "custom_code" / f"{module}.py", folder / f"{module}.py")


def custom_code(folder: Path) -> None:
    """A tokenizer of its own, and a processor of its own if it has one."""
    _add_code(folder, "tokenization_custom")
    auto_map = {"AutoTokenizer": [None, "tokenization_custom.CustomTokenizer"]}
    update(folder / "tokenizer_config.json", tokenizer_class="CustomTokenizer", auto_map=auto_map)
    if (folder / "preprocessor_config.json").exists():
        _add_code(folder, "processing_custom")
        name = json.loads((folder / "preprocessor_config.json").read_bytes())["processor_class"]
        update(folder / "preprocessor_config.json", auto_map={"AutoProcessor": f"processing_custom.{name}"})


def custom_config(folder: Path) -> None:
    _add_code(folder, "configuration_custom")
    auto_map = {"AutoConfig": "configuration_custom.CustomConfig"}
    update(folder / "config.json", model_type="rlconform_custom", auto_map=auto_map)


def custom_model(folder: Path) -> None:
    """Code of its own for a type that transformers has too, as DeepSeek's and Phi's checkpoints have."""
    _add_code(folder, "modeling_custom")
    _add_code(folder, "configuration_custom")
    auto_map = {"AutoModelForCausalLM": "modeling_custom.CustomForCausalLM"}
    update(folder / "config.json", architectures=["CustomForCausalLM"], auto_map=auto_map)


def new_architecture(folder: Path) -> None:
    custom_model(folder)
    auto_map = {
        "AutoConfig": "configuration_custom.CustomConfig",
        "AutoModelForCausalLM": "modeling_custom.NewForCausalLM",
    }
    update(folder / "config.json", model_type="rlconform_custom", architectures=["NewForCausalLM"], auto_map=auto_map)


def no_generation_config(folder: Path) -> None:
    (folder / "generation_config.json").unlink()


def as_qwen2(folder: Path) -> None:
    """A text model with Qwen2.5's template. Its weights no longer fit."""
    update(folder / "config.json", model_type="qwen2", architectures=["Qwen2ForCausalLM"])
    update(folder / "tokenizer_config.json", tokenizer_class="Qwen2Tokenizer")
    shutil.copyfile(FIXTURES / "templates" / "qwen2_5.jinja", folder / "chat_template.jinja")


def other_vocabulary(folder: Path) -> None:
    """Other ids for common words, and other pixel values."""
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["he"], vocabulary["ool"] = vocabulary["ool"], vocabulary["he"]
    update(folder / "tokenizer.json", model=tokenizer["model"])
    if (folder / "preprocessor_config.json").exists():
        update(folder / "preprocessor_config.json", image_mean=[0.4, 0.5, 0.6])


def other_config(folder: Path) -> None:
    update(folder / "config.json", initializer_range=0.125)
    update(folder / "generation_config.json", max_new_tokens=77)


def tokenizer_only(folder: Path) -> None:
    for file in folder.iterdir():
        if not file.name.startswith(("tokenizer", "chat_template")):
            file.unlink()


def broken_processor(folder: Path) -> None:
    update(folder / "preprocessor_config.json", image_processor_type="NoSuchImageProcessor")


def no_pad_token(folder: Path) -> None:
    update(folder / "tokenizer_config.json", pad_token=None)


def template_in_tokenizer(folder: Path) -> None:
    """The older layout, in which the processor finds no template."""
    update(folder / "tokenizer_config.json", chat_template=(folder / "chat_template.jinja").read_text("utf-8"))
    (folder / "chat_template.jinja").unlink()


def _read_weights(folder: Path) -> tuple[dict[str, Any], bytes]:
    """The suite's process has no safetensors. The format is a length, a JSON header and the values."""
    data = (folder / "model.safetensors").read_bytes()
    size = int.from_bytes(data[:8], "little")
    return json.loads(data[8 : 8 + size]), data[8 + size :]


def _write_weights(folder: Path, header: dict[str, Any], body: bytes) -> None:
    text = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + body)


def small_weights(folder: Path) -> None:
    """Each matrix at a quarter of its size, exactly. A layer then passes a rounding error on without magnifying it."""
    header, body = _read_weights(folder)
    words = array.array("H", body)
    for tensor in header.values():
        if len(tensor.get("shape", ())) >= 2:
            for place in range(tensor["data_offsets"][0] // 2, tensor["data_offsets"][1] // 2):
                if words[place] & 0x7FFF:
                    words[place] -= 2 << 7  # The exponent of a bfloat16 starts at its eighth bit.
    _write_weights(folder, header, words.tobytes())


def _add_weights(folder: Path, tensors: list[tuple[str, list[int], list[float]]]) -> None:
    header, body = _read_weights(folder)
    for name, shape, values in tensors:
        packed = b"".join(struct.pack("<f", value)[2:] for value in values)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [len(body), len(body) + len(packed)]}
        body += packed
    _write_weights(folder, header, body)


def _keep_weights(folder: Path, names: dict[str, str]) -> None:
    """`names` has each tensor's new name, and that of the one whose values it takes."""
    header, body = _read_weights(folder)
    kept, values = {"__metadata__": header["__metadata__"]}, b""
    for name, old in names.items():
        start, end = header[old]["data_offsets"]
        kept[name] = header[old] | {"data_offsets": [len(values), len(values) + end - start]}
        values += body[start:end]
    _write_weights(folder, kept, values)


def _names(folder: Path) -> list[str]:
    return [name for name in _read_weights(folder)[0] if name != "__metadata__"]


def tied(folder: Path) -> None:
    """The head is the embedding, and the file has only that."""
    _keep_weights(folder, {name: name for name in _names(folder) if name != "lm_head.weight"})
    update(folder / "config.json", tie_word_embeddings=True)


def _add_random_weights(folder: Path, shapes: dict[str, list[int]]) -> None:
    """A norm's are near 1."""
    gauss = random.Random(len(shapes)).gauss
    values = {name: [gauss(len(shape) == 1, 0.2) for _ in range(math.prod(shape))] for name, shape in shapes.items()}
    _add_weights(folder, [(name, shapes[name], values[name]) for name in shapes])


def _more_layers(folder: Path, count: int) -> None:
    header = _read_weights(folder)[0]
    parts = {name.partition(".0.")[2]: header[name]["shape"] for name in header if ".layers.0." in name}
    _add_random_weights(folder, {f"model.layers.{n}.{part}": parts[part] for n in range(2, count) for part in parts})
    update(folder / "config.json", num_hidden_layers=count)


def four_layers(folder: Path) -> None:
    _more_layers(folder, 4)


def sixteen_layers(folder: Path) -> None:
    """More than a megabyte, even in bfloat16."""
    _more_layers(folder, 16)


def wide_layers(folder: Path) -> None:
    """Each matrix of an MLP has more than a megabyte, even in bfloat16. Only every 66th of its units is not 0."""
    header, body = _read_weights(folder)
    for name, tensor in ((name, header[name]) for name in header if ".mlp." in name):
        start, end = tensor["data_offsets"]
        width = 2 if "down" in name else 2 * 64  # In bytes: one unit's values that lie together.
        wide = b"".join(body[place : place + width] + bytes(65 * width) for place in range(start, end, width))
        tensor["shape"] = [size * 66 if size == 128 else size for size in tensor["shape"]]
        tensor["data_offsets"], body = [len(body), len(body) + len(wide)], body + wide
    _write_weights(folder, header, body)
    _keep_weights(folder, {name: name for name in _names(folder)})
    update(folder / "config.json", intermediate_size=128 * 66)


def unlikely_placeholders(folder: Path) -> None:
    """As after training. Every token has one feature set, which the head holds against an image's and a video's."""
    header, body = _read_weights(folder)
    words = array.array("H", body)
    embedding, head = (header[f"{name}.weight"]["data_offsets"][0] // 2 for name in ("model.embed_tokens", "lm_head"))
    for token in range(304):
        words[embedding + 64 * token] = 0x3F80  # 1 in bfloat16.
        words[head + 64 * token] = 0xC100 if token in (296, 297) else 0  # -8.
    _write_weights(folder, header, words.tobytes())


def experts(folder: Path) -> None:
    """Llama as a Qwen3-MoE, which has norms on its queries and keys. Each token goes to two of four experts."""
    _keep_weights(folder, {name: name for name in _names(folder) if ".mlp." not in name})
    parts = {"self_attn.q_norm": [16], "self_attn.k_norm": [16], "mlp.gate": [4, 64]}
    for expert, (name, shape) in itertools.product(range(4), EXPERT.items()):
        parts[f"mlp.experts.{expert}.{name}_proj"] = shape
    _add_random_weights(folder, {f"model.layers.{n}.{part}.weight": parts[part] for n in range(2) for part in parts})
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True}
    update(folder / "config.json", model_type="qwen3_moe", architectures=["Qwen3MoeForCausalLM"], **sizes)


def _rename_weights(folder: Path, old: str, new: str) -> None:
    header, body = _read_weights(folder)
    _write_weights(folder, {name.replace(old, new, 1): header[name] for name in header}, body)


def doubled_prefix(folder: Path) -> None:
    _rename_weights(folder, "language_model.", "language_model.language_model.")


def compiled_layers(folder: Path) -> None:
    """As `torch.compile` names what it wraps."""
    _rename_weights(folder, "mlp.", "mlp._orig_mod.")


def soft_cap(folder: Path) -> None:
    """Llama as a Gemma 2, which has two more norms in each layer and bounds its logits."""
    names = [f"model.layers.{n}.{side}_feedforward_layernorm.weight" for n in range(2) for side in ("pre", "post")]
    _add_weights(folder, [(name, [64], [0.0] * 64) for name in names])
    caps = {"final_logit_softcapping": 2.0, "attn_logit_softcapping": None, "query_pre_attn_scalar": 16}
    update(folder / "config.json", model_type="gemma2", architectures=["Gemma2ForCausalLM"], **caps)


def scaled_logits(folder: Path) -> None:
    """Llama as a Granite, which divides its logits."""
    scales = {"logits_scaling": 4.0, "attention_multiplier": 0.25}
    update(folder / "config.json", model_type="granite", architectures=["GraniteForCausalLM"], **scales)


def value_head_without_bias(folder: Path) -> None:
    _add_weights(folder, [("score.weight", [1, 64], [(7 * i % 31 - 15) / 128 for i in range(64)])])
    update(folder / "config.json", id2label={"0": "value"})


def value_head(folder: Path) -> None:
    """A token classifier with one label, so that a critic has fixed weights too."""
    value_head_without_bias(folder)
    _add_weights(folder, [("score.bias", [1], [0.25])])
