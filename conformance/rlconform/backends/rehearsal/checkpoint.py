"""The job's checkpoint: whether its tensors are those of its architecture, and a tiny model in its likeness."""

import json
import re
from pathlib import Path
from typing import Any

from rlconform.backends.rehearsal.job import UserJob
from rlconform.backends.verl_like.checkout import model_keys

WEIGHTS = re.compile(r".*\.(safetensors|bin|pt|pth|gguf|index\.json)|config\.json|adapter_config\.json")
# The most that a key of a model's config keeps.
CAPS = {
    r"(out_|mm_)?hidden_size|d_model|n_embd|embed_dim|projection_dim": 16,
    r".*(intermediate|ffn_hidden|hidden_dim)\w*|n_inner|ffn_dim": 32,
    r".*_heads|n_head": 2,
    r".*head_dim|kv_channels|\w+_lora_rank": 8,
    r"(num|n)_(local_|routed_)?experts": 4,
    r"num_experts_per_tok|experts_per_token|depth|hidden_size_per_layer_input": 2,
    r"n_group|topk_group|first_k_dense_replace|n_shared_experts": 1,
    r".*(dropout|pdrop|jitter_noise)|num_nextn_predict_layers|mtp_num_hidden_layers": 0,
}
LAYERS = ("num_hidden_layers", "n_layer", "num_layers")
BESIDE_THE_VOCABULARY = 3_000_000  # The most weights.


def folder_of(path: str) -> Path | None:
    """Also for a Hub id that is in the cache."""
    from huggingface_hub import try_to_load_from_cache

    if Path(path).expanduser().exists():
        return Path(path).expanduser().absolute()
    cached = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*\w", path) and try_to_load_from_cache(path, "config.json")
    return Path(cached).parent if isinstance(cached, str) else None


def stop_ids(folder: Path, tokenizer: Any) -> list[int]:
    from transformers import GenerationConfig

    own = GenerationConfig.from_pretrained(folder).eos_token_id if (folder / "generation_config.json").exists() else []
    ids = [tokenizer.eos_token_id, *(own if isinstance(own, list) else [own])]
    return [token for token in dict.fromkeys(ids) if token is not None]


def _config(job: UserJob, folder: Path) -> Any:
    from transformers import AutoConfig

    (key,) = model_keys(job.entrypoint, {"trust_remote_code": None})
    return AutoConfig.from_pretrained(folder, trust_remote_code=bool(job[key]))


def _model(config: Any) -> Any:
    """With random weights. Its config has been loaded with the job's own trust."""
    import transformers

    has_images = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    auto = transformers.AutoModelForImageTextToText if has_images else transformers.AutoModelForCausalLM
    return auto.from_config(config, trust_remote_code=type(config).__module__.startswith("transformers_modules"))


def read_architecture(job: UserJob, folder: Path) -> None:
    from transformers import PretrainedConfig

    config, _ = PretrainedConfig.get_config_dict(folder.as_posix())
    text = config.get("text_config") or config
    experts = next((text[key] for key in ("num_experts", "num_local_experts", "n_routed_experts") if key in text), None)
    job.answer["model"] = {
        "model_type": config.get("model_type", ""),
        "attention_heads": text.get("num_attention_heads"),
    }
    job.answer["facts"] |= {"layers": text.get("num_hidden_layers"), "experts": experts}


def check_tensors(job: UserJob, folder: Path) -> None:
    """transformers matches the headers' names and shapes as it would the weights'."""
    import torch
    from safetensors import safe_open

    files, stored = sorted(folder.glob("model*.safetensors")), dict[str, Any]()
    if (index := folder / "model.safetensors.index.json").exists():
        files = sorted({folder / name for name in json.loads(index.read_bytes())["weight_map"].values()})
    if not files or not all(map(Path.exists, files)):
        return job.skip(f"The checkpoint's tensors: {folder} has {'not all its' if files else 'no'} safetensors files.")
    for file in files:
        with job.trying("file", str(file), lambda _: True), safe_open(file, "pt") as header:
            stored |= {name: torch.empty(header.get_slice(name).get_shape(), device="meta") for name in header.keys()}  # noqa: SIM118
    if job.answer["setbacks"] and job.answer["setbacks"][-1]["subject"] in map(str, files):
        return None
    try:
        if getattr(config := _config(job, folder), "quantization_config", None):
            return job.skip("The checkpoint's tensors: they are quantised.")
        with torch.device("meta"):
            kind = type(_model(config))
        options = {"device_map": "meta", "output_loading_info": True, "ignore_mismatched_sizes": True}
        _, about = kind.from_pretrained(None, config=config, state_dict=stored, **options)
    except Exception as error:
        return job.skip(f"The checkpoint's tensors: {type(error).__name__}: {error}")
    sure = job.fsdp and not job[job.model_key.replace(".path", ".hf_config_path")]  # Other engines have other loaders.
    if missing := sorted(about["missing_keys"]):
        title = f"{job[job.model_key]} lacks {len(missing)} of its model's tensors, such as {missing[0]}"
        unused = f" It has {min(about['unexpected_keys'])}, which nothing loads." if about["unexpected_keys"] else ""
        job.report(sure, title, f"Those weights start at random.{unused}", "Save the tensors under the model's names.")
    if misshapen := sorted(each if isinstance(each, str) else each[0] for each in about["mismatched_keys"]):
        title = f"In {job[job.model_key]}, {misshapen[0]} has another shape than config.json gives it"
        job.report(sure, title, "The job fails as it loads its weights.", "Use the config that they were saved with.")
    return None


def _shrunk(config: dict[str, Any]) -> dict[str, Any]:
    """It keeps a layer of each type."""
    small = {key: _shrunk(value) if isinstance(value, dict) else value for key, value in config.items()}
    for key, value in config.items():
        caps = (cap for pattern, cap in CAPS.items() if re.fullmatch(pattern, str(key)))
        if type(value) in (int, float):
            small[key] = min(value, type(value)(next(caps, value)))
    if name := next((name for name in LAYERS if type(config.get(name)) is int), None):
        types = config.get("layer_types") or [None] * config[name]
        kept = sorted({*range(min(2, len(types))), *map(types.index, types)})
        lists = {key: each for key, each in config.items() if isinstance(each, list) and len(each) == config[name]}
        small |= {key: [each[place] for place in kept] for key, each in lists.items() if "layer" in key}
        small[name] = len(kept)
    if "mrope_section" in config:
        pairs = int(4 * config.get("partial_rotary_factor", 1))
        small["mrope_section"] = [(pairs + 2 - axis) // 3 for axis in range(3)]
    small |= {key: [0] for key in ("deepstack_visual_indexes", "fullatt_block_indexes") if config.get(key)}
    small |= {"qk_head_dim": 16} if "qk_head_dim" in config else {}
    small |= {key: "float32" for key in ("dtype", "torch_dtype") if key in config}
    return {key: value for key, value in small.items() if key != "quantization_config"}


def _llama(tokenizer: Any) -> Any:
    from transformers import LlamaConfig

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2}
    ends = {"eos_token_id": tokenizer.eos_token_id, "bos_token_id": None, "max_position_embeddings": 32768}
    return _model(LlamaConfig(vocab_size=len(tokenizer), **sizes, **ends))


def _likeness(job: UserJob, folder: Path, files: dict[str, Path]) -> Any:
    """Raises if the architecture does not take the small sizes."""
    import torch

    (draft := job.scratch / "draft").mkdir()
    (draft / "config.json").write_text(json.dumps(_shrunk(_config(job, folder).to_dict()), default=str))
    _link(files, draft)
    config = _config(job, draft)
    with torch.device("meta"):
        size = _model(config).num_parameters()
    if size > 32 * config.get_text_config().vocab_size + BESIDE_THE_VOCABULARY:
        raise ValueError(f"it keeps {size:,} weights")
    (model := _model(config).float())(torch.tensor([[1, 2, 3]]), use_cache=False)
    return model


def _link(files: dict[str, Path], folder: Path) -> None:
    for name, file in files.items():
        (folder / name).unlink(missing_ok=True)
        (folder / name).symlink_to(file)


def tiny_model(job: UserJob, folder: Path, tokenizer: Any, role: str = "actor") -> Path:
    """With the checkpoint's vocabulary, other files and name, by which some projects go. A critic is a Llama."""
    import torch

    (key,) = model_keys(job.entrypoint, {"tokenizer_path": None})
    sources = filter(None, (folder, folder_of(job[key]) if job.has(key) else None))
    files = {file.name: file for source in sources for file in source.iterdir() if not WEIGHTS.fullmatch(file.name)}
    torch.manual_seed(0)
    try:
        model = _likeness(job, folder, files) if role == "actor" else _llama(tokenizer)
    except Exception as error:
        job.replace(
            f"Its architecture, which does not shrink, so that a Llama stands in: {type(error).__name__}: {error}"
        )
        model = _llama(tokenizer)
    model.save_pretrained(tiny := job.scratch / role / Path(job[job.model_key]).name)
    _link(files, tiny)
    return tiny
