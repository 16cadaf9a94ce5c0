"""What a user gets who loads a stack's output with transformers and peft, in a process that the stack never touched."""

from pathlib import Path
from typing import Any

import torch
import transformers

from rlconform.oracles.loading import observe
from rlconform.oracles.model import Rows


@torch.no_grad()
def log_probs(folder: str, samples: list[dict[str, Any]], temperature: float, suppress: bool) -> Rows | str:
    """Of each response token, under the checkpoint and its `lora_adapter`. Text says why it does not load."""
    try:
        config = transformers.AutoConfig.from_pretrained(folder)
        vision = hasattr(config, "vision_config")
        auto = transformers.AutoModelForImageTextToText if vision else transformers.AutoModelForCausalLM
        model, about = auto.from_pretrained(folder, attn_implementation="eager", output_loading_info=True)
        if missing := sorted(about["missing_keys"]):
            return f"{len(missing)} weights are missing, such as {missing[0]}"
        model = model.float().eval()
        if Path(folder, "lora_adapter").exists():
            from peft import PeftModel

            model = PeftModel.from_pretrained(model, Path(folder, "lora_adapter"), torch_device="cpu")
    except (OSError, ValueError, RuntimeError, LookupError) as error:
        return f"loading it raises {type(error).__name__}"
    rows = []
    for sample in samples:
        ids = torch.tensor([sample["prompt"] + sample["response"]])
        logits = model(input_ids=ids, use_cache=False).logits[0, len(sample["prompt"]) - 1 : -1] / temperature
        if suppress and vision:
            logits[:, [config.image_token_id, config.video_token_id]] = -1e9
        rows.append(logits.log_softmax(-1)[range(len(logits)), sample["response"]].tolist())
    return rows


def companions(folder: str) -> dict[str, Any]:
    """All that a checkpoint holds beside its weights. Its code is one of the fixtures'."""
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=True)
        own = Path(folder, "generation_config.json").exists()
        generation = transformers.GenerationConfig.from_pretrained(folder) if own else config
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
        vision = hasattr(config, "vision_config")
        processor = transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=True) if vision else None
    except (OSError, ValueError) as error:
        return {"error on loading": type(error).__name__}
    model_class = getattr(config, "auto_map", {}).get("AutoModelForCausalLM", "")
    return {
        "error on loading": None,
        "architectures": config.architectures,
        "custom model": model_class if Path(folder, f"{model_class.partition('.')[0]}.py").exists() else None,
        "ties": config.tie_word_embeddings,
        "stop ids": generation.eos_token_id,
        **observe(tokenizer, processor),
    }
