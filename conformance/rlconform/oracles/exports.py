"""What a user gets who loads a stack's output with transformers and peft, in a process that the stack never touched."""

from pathlib import Path
from typing import Any

import torch
import transformers

from rlconform.oracles.loading import observe
from rlconform.oracles.model import Model, Rows


@torch.no_grad()
def log_probs(
    folder: str, samples: list[dict[str, Any]], temperature: float, suppress: bool, shift: int = 0
) -> Rows | str:
    """Of each response token, under the checkpoint and its `lora_adapter`. Text says why it does not load."""
    try:
        model = Model(folder)
        if model.missing:
            return f"{len(model.missing)} weights are missing, such as {model.missing[0]}"
        if Path(folder, "lora_adapter").exists():
            from peft import PeftModel

            PeftModel.from_pretrained(model.model, Path(folder, "lora_adapter"), torch_device="cpu")  # In place.
    except (OSError, ValueError, RuntimeError, LookupError) as error:
        return f"loading it raises {type(error).__name__}"
    whole = (sample | {"mask": [1] * len(sample["response"])} for sample in samples)
    return [model.score(sample, temperature, suppress, shift)["log_probs"].tolist() for sample in whole]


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


def _distributions(folder: str, ids: list[int], temperature: float) -> torch.Tensor:
    """The log-probabilities of what follows each token but the last."""
    return (Model(folder).model(torch.tensor([ids])).logits[0, :-1].double() / temperature).log_softmax(-1)


@torch.no_grad()
def likelier(folder: str, samples: list[dict[str, Any]], temperature: float) -> dict[str, list[float]]:
    """For each token of each response, the `count` and the `mass` of the tokens that are likelier beyond rounding."""
    found: dict[str, list[float]] = {"count": [], "mass": []}
    for sample in samples:
        log_p = _distributions(folder, sample["prompt"] + sample["response"], temperature)[len(sample["prompt"]) - 1 :]
        above = log_p > log_p.gather(1, torch.tensor(sample["response"])[:, None]) + 1e-3
        found["count"] += above.sum(-1).tolist()
        found["mass"] += (log_p.exp() * above).sum(-1).tolist()
    return found


@torch.no_grad()
def likeliest(folder: str, ids: list[int], count: int) -> dict[str, Any]:
    """After each token but the last: the `count` likeliest tokens, or with 0, the one that follows."""
    log_p = _distributions(folder, ids, 1.0)
    tokens = log_p.topk(count).indices if count else torch.tensor(ids[1:])[:, None]
    return {"ids": tokens, "log_probs": log_p.gather(1, tokens)}
