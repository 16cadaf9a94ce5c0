"""The templates that the token rules run over, each in a checkpoint whose tokenizer has its control tokens."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from rlconform.resources import FIXTURES
from rlconform.rules.shared.checkpoints import VISION_MODELS, update
from rlconform.testing import Oracle, Scope, Workspace
from rlconform.testing.catalog import Own
from rlconform.testing.options import Options
from rlconform.testing.own import model_location, read_text, template_files

# One for each structural kind, with the model_type under which a stack meets it.
FIXTURE_TEMPLATES = {
    "qwen3_5": "qwen3_5",
    "chatml": "llama",
    "opener": "glm4_moe",
    "harmony": "gpt_oss",
    "first_round": "deepseek_v3",
    "inline": "gemma4",
    "named": "llama",
    "sentencepiece": "llama",
    "numbered": "llama",
}
# A folder of templates has no config.json. A template's markup tells its family.
MARKUP = {
    "<|observation|>": "glm4_moe",
    "<|tool_response>": "gemma4",
    "<|return|>": "gpt_oss",
    "<｜tool▁outputs▁end｜>": "deepseek_v3",
    "<|im_end|>": "qwen3",
}
SPECIAL = (
    r"<[|｜][^\s<>|｜]+[|｜]>|<\|\w+>|<\w+\|>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]|\[gMASK\]|<sop>|</?s>"
    r"|<seed:[be]os>|<SPECIAL_\d+>|<sep>|\[e~\[|\]~!?b[][]"
)
PLAIN_MARKUP = r"</?(?:think|tool_call|tool_response|arg_key|arg_value|assistant|function_calls)>"


@dataclass(frozen=True)
class Subject:
    path: str
    model_type: str
    vision: bool = False


def own_model(scope: Scope) -> list[Own]:
    return [Own("own-model")] if scope.options.model else []


def own_templates(scope: Scope) -> list[Own]:
    options = scope.options
    folder = [Own(f"own-{name}") for name in template_files(options.templates)] if options.templates else []
    return folder + own_model(scope)


def subject(files: Workspace, options: Options, oracle: Oracle, template: str) -> Subject:
    if template == "own-model" and options.model:
        path = model_location(options.model)
        return Subject(path, **oracle.call("template.describe", path=path))
    if template in VISION_MODELS:
        return Subject(files.checkpoint(template), template, vision=True)
    own = isinstance(template, Own)
    file = (
        template_files(options.templates or "")[template[4:]] if own else FIXTURES / "templates" / f"{template}.jinja"
    )
    text = read_text(file)
    guessed = next((model_type for markup, model_type in MARKUP.items() if markup in text), "llama")

    def dress(folder: Path) -> None:
        (folder / "chat_template.jinja").write_text(text, encoding="utf-8")
        (folder / "generation_config.json").unlink()
        (folder / "model.safetensors").unlink()
        _add_tokens(folder, text, sentencepiece=template == "sentencepiece")

    return Subject(
        files.checkpoint("llama", dress, name=f"template-{template}"), guessed if own else FIXTURE_TEMPLATES[template]
    )


def _add_tokens(folder: Path, template: str, sentencepiece: bool) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    if sentencepiece:
        words = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", *map(chr, range(33, 127)), "▁U", "▁A"]
        space = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
        undo = [
            {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
        ]
        model = {"vocab": {word: index for index, word in enumerate(words)}, "merges": [["▁", "U"], ["▁", "A"]]}
        tokenizer |= {"pre_tokenizer": space, "decoder": {"type": "Sequence", "decoders": undo}, "post_processor": None}
        tokenizer["model"] |= {**model, "byte_fallback": True}
    special = dict.fromkeys(["<s>", "</s>", "<|endoftext|>", *re.findall(SPECIAL, template)], True)
    tokens = {**dict.fromkeys(re.findall(PLAIN_MARKUP, template), False), **special}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    tokenizer["added_tokens"] = [
        {"id": index, "content": token, **flags, "special": tokens[token]}
        for index, token in enumerate(tokens, start=len(tokenizer["model"]["vocab"]))
    ]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    update(folder / "tokenizer_config.json", bos_token="<s>", eos_token="</s>")
