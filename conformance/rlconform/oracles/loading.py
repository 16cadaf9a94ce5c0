"""What transformers itself loads from a checkpoint, and probes that tell tokenizers and processors apart."""

import functools
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from transformers import AutoProcessor, AutoTokenizer
from transformers.utils import cached_file

from rlconform.oracles.media import picture
from rlconform.protocol import Unsupported, WrongEnvironment

PROBE_TEXT = "The Tool is <marker>in use.\n\n"
PROBE_CHAT = [{"role": "user", "content": "Is it on?"}]
PROBE_IMAGE_TEXT = "<|vision_start|><|image_pad|><|vision_end|>The tool"
PIXEL_STRIDE = 29  # Prime, so that the sample visits every channel and every place in a patch.


def pretrained(loader: Any, path: str, trust_remote_code: bool = False, **options: Any) -> Any:
    """A user's checkpoint may be out of reach, need its own code, or be newer than this transformers."""
    try:
        return loader.from_pretrained(path, trust_remote_code=trust_remote_code, **options)
    except (OSError, ValueError) as error:
        raise WrongEnvironment(f"transformers does not load {path}: {error}") from error


def observe(tokenizer: Any, processor: Any) -> dict[str, Any]:
    renderer = tokenizer if processor is None else processor
    return {
        "tokenizer": None if tokenizer is None else _observe_tokenizer(tokenizer),
        "processor": None if processor is None else _observe_processor(processor),
        "prompt": renderer.apply_chat_template(PROBE_CHAT, tokenize=False, add_generation_prompt=True)
        if getattr(renderer, "chat_template", None)
        else None,
    }


def _class_of(instance: Any) -> str:
    custom = type(instance).__module__.startswith("transformers_modules")
    return f"{'custom ' if custom else ''}{type(instance).__name__}"


def _observe_tokenizer(tokenizer: Any) -> dict[str, Any]:
    return {
        "class": _class_of(tokenizer),
        "ids": tokenizer.encode(PROBE_TEXT, add_special_tokens=False),
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": tokenizer.pad_token_id,
        "size": len(tokenizer),
    }


def _observe_processor(processor: Any) -> dict[str, Any]:
    if getattr(processor, "image_processor", None) is None:
        return {"class": _class_of(processor)}
    text = PROBE_IMAGE_TEXT.replace("<|image_pad|>", str(getattr(processor, "image_token", "<|image_pad|>")))
    output = processor(text=[text], images=[picture(21, 13)], return_tensors="pt")
    return {
        "class": _class_of(processor),
        "image_class": _class_of(processor.image_processor),
        "ids": output["input_ids"][0].tolist(),
        "pixel_values": output["pixel_values"].flatten()[::PIXEL_STRIDE][:100].tolist(),
    }


_tokenizer_in = functools.lru_cache(1)(Tokenizer.from_str)


def decode_by_the_file(path: str, ids: list[int]) -> str:
    """Without transformers' classes, which may put a pipeline of their own in place of the file's."""
    if not (file := cached_file(path, "tokenizer.json", _raise_exceptions_for_missing_entries=False)):
        raise Unsupported(f"{path} has no tokenizer.json")
    return _tokenizer_in(Path(file).read_text("utf-8")).decode(ids, skip_special_tokens=False)


def load(
    path: str,
    vision: bool,
    trust_remote_code: bool = False,
    use_fast: bool | None = None,
    add_token: str | None = None,
    chat_template: str | None = None,
) -> dict[str, Any]:
    tokenizer = pretrained(AutoTokenizer, path, trust_remote_code)
    options = {} if use_fast is None else {"use_fast": use_fast}
    processor = pretrained(AutoProcessor, path, trust_remote_code, **options) if vision else None
    if add_token:
        tokenizer.add_tokens([add_token])
    if chat_template:
        (processor or tokenizer).chat_template = chat_template
    return observe(tokenizer, processor)
