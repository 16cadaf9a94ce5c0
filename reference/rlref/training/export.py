"""The trained policy, as `from_pretrained` loads it."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import load_file, save_file

from rlref.training.engine import Engine, whole
from rlref.training.model import load_model, weight_files


def export(engine: Engine, folder: Path) -> None:
    """To `huggingface`. With LoRA that is the merged model, and `lora_adapter` has the adapter alone."""
    model, adapter, config = engine.scorer.model, engine.scorer.adapter, engine.model_config
    weights = None
    if engine.ranks.size > 1:  # Every rank takes part in gathering, and only the first keeps the result.
        gathered = ((name, whole(tensor)) for name, tensor in (adapter or model).state_dict().items())
        weights = {name: tensor.cpu() for name, tensor in gathered if engine.ranks.leads}
    if not engine.ranks.leads:
        return
    if adapter:
        adapter.active_peft_config.base_model_name_or_path = config.path
        adapter.save_pretrained(folder / "lora_adapter", state_dict=weights, save_embedding_layers=False)
        # Into a copy: taking a merge back would leave its rounding in the weights that go on training.
        base = load_model(config, model.dtype)
        copy = type(adapter).from_pretrained(base, folder / "lora_adapter", torch_device="cpu")
        model, weights = copy.merge_and_unload(), None
    folder /= "huggingface"
    model.save_pretrained(folder, state_dict=weights)
    config.get_processor().save_pretrained(folder)
    if config.hf_config_path != config.path:  # Its stop ids ended the samples. `save_pretrained` would refuse some.
        config.generation_config.to_json_file(folder / "generation_config.json")
    _carry_over(model, weight_files(config), folder)
    if config.trust_remote_code and hasattr(config.hf_config, "auto_map"):
        # transformers saves a checkpoint's own code only if it has none for that model type.
        for file in weight_files(config)[0].parent.glob("*.py"):
            shutil.copyfile(file, folder / file.name)
    # FSDP renames the class, and transformers would record that name.
    settings = json.loads((folder / "config.json").read_bytes())
    settings["architectures"] = [type(model).__name__.removeprefix("FSDP")]
    (folder / "config.json").write_text(json.dumps(settings, indent=2))


def _carry_over(model: Any, sources: list[Path], folder: Path) -> None:
    """The tensors that transformers does not load, such as a multi-token head that an inference engine will want."""
    unused, patterns = {}, [r"\bmtp\.", *(model._keys_to_ignore_on_load_unexpected or ())]
    for file in (file for file in sources if file.suffix == ".safetensors"):
        with safe_open(file, "pt") as tensors:
            for key in tensors.keys():  # noqa: SIM118 - It is no mapping.
                if key in model.unexpected_keys or any(re.search(pattern, key) for pattern in patterns):
                    unused[key] = tensors.get_tensor(key)
    if not unused:
        return
    last, index = max(folder.glob("model*.safetensors")), folder / "model.safetensors.index.json"
    save_file(unused | load_file(last), folder / "partial", {"format": "pt"})
    (folder / "partial").replace(last)
    if index.exists():
        contents = json.loads(index.read_bytes())
        contents["weight_map"] = dict.fromkeys(unused, last.name) | contents["weight_map"]
        index.write_text(json.dumps(contents, indent=2))
