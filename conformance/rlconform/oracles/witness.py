"""A plain forward pass of a user's model over the rows of a real run, and what the usual mistakes would give."""

import os
from contextlib import nullcontext
from typing import Any

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from rlconform.protocol import Unsupported, WrongEnvironment

MEDIA = ("image_token_id", "video_token_id", "audio_token_id")
PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.bmm.default)


class WideProducts(TorchDispatchMode):
    """An accelerator sums a product in float32, and rounds it once. So does this, which most CPUs do far faster."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in PRODUCTS and args[0].dtype != torch.float32:
            return function(*(each.float() for each in args), **kwargs or {}).to(args[0].dtype)
        return function(*args, **kwargs or {})


def _load(folder: str, dtype: str) -> Any:
    """None of the checkpoint's code runs."""
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        vision = hasattr(config, "vision_config")
        auto = transformers.AutoModelForImageTextToText if vision else transformers.AutoModelForCausalLM
        model, about = auto.from_pretrained(
            folder, torch_dtype=getattr(torch, dtype), trust_remote_code=False, output_loading_info=True
        )
    except Exception as error:  # Each format's reader has exceptions of its own.
        raise WrongEnvironment(f"transformers cannot load {folder}: {error}") from error
    if about["missing_keys"]:
        raise WrongEnvironment(f"{folder} lacks weights, such as {min(about['missing_keys'])}")
    return model.eval()


def _truncated(logits: Any, labels: Any, top_p: float, top_k: int) -> Any:
    """Rounding decides the last token that stays, so that a sampled one always does."""
    ordered = logits.float().sort(descending=True).values
    ordered[:, top_k if top_k > 0 else ordered.shape[1] :] = -torch.inf
    probabilities = ordered.softmax(-1)
    last = ((probabilities.cumsum(-1) - probabilities < top_p) & ordered.isfinite()).sum(-1, keepdim=True) - 1
    least = torch.minimum(ordered.gather(1, last), logits.gather(1, labels).float())
    return logits.masked_fill(logits < least, -torch.inf)


@torch.no_grad()
def log_probs(
    folder: str,
    samples: list[dict[str, Any]],
    dtype: str,
    device: str,
    temperature: float,
    top_p: float,
    top_k: int,
    suppress: bool,
) -> dict[str, list[list[float]]]:
    """Of each response token, with every operation in `dtype`. The keys say how they were taken from the logits."""
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    model, found = _load(folder, dtype).to(device), dict[str, Any]()
    media = [id for name in MEDIA if (id := getattr(model.config, name, None)) is not None]
    for sample in samples:
        ids, count = sample["prompt"] + sample["response"], len(sample["response"])
        if not set(media).isdisjoint(sample["prompt"]):
            raise Unsupported("the rows have images or other media, which a record does not keep")
        if not 0 <= min(ids) <= max(ids) < model.get_input_embeddings().num_embeddings:
            raise WrongEnvironment(f"the rows have tokens that {folder} lacks. Name the job's own checkpoint")
        with WideProducts() if device == "cpu" and dtype != "float32" else nullcontext():
            logits = model(torch.tensor([ids]).to(device), use_cache=False, logits_to_keep=count + 2).logits[0]
        logits = logits[torch.arange(-count - 2, 0).clamp(min=-len(logits))]
        if suppress and media:
            logits[:, media] = -torch.inf
        labels, scaled = torch.tensor(sample["response"])[:, None].to(device), logits / temperature
        ways = {"plain": scaled[1:-1], "raw": logits[1:-1], "early": scaled[:-2], "late": scaled[2:]}
        if top_p < 1 or top_k > 0:
            ways["truncated"] = _truncated(ways["plain"], labels, top_p, top_k)
        for name, values in ways.items():
            found.setdefault(name, []).append(values.log_softmax(-1).gather(1, labels)[:, 0].float().tolist())
    return found


def spelled(folder: str, rows: list[list[int]]) -> list[list[str]]:
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        return [[tokenizer.decode([id]) for id in row] for row in rows]
    except Exception as error:
        raise Unsupported(f"{folder} has no tokenizer that loads") from error
