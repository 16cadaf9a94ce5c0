"""What a checkpoint was trained from, so that another run does not resume from it unnoticed."""

import hashlib
import json
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from rlref.config import HFModelConfig
from rlref.training.model import weight_files

BLOCKS, BLOCK_SIZE = 256, 4096  # Of each file of weights. Any training changes nearly all of them.


def digest(parts: Iterable[Any]) -> str:
    total = hashlib.sha256()
    for part in parts:
        total.update(part if isinstance(part, bytes) else json.dumps(part, sort_keys=True, default=repr).encode())
    return total.hexdigest()


def _some_weights(config: HFModelConfig) -> Iterator[bytes]:
    for file in weight_files(config):
        with file.open("rb") as stream:
            for block in range(BLOCKS):
                stream.seek(file.stat().st_size * block // BLOCKS)
                yield stream.read(BLOCK_SIZE)


def identify(models: Mapping[str, HFModelConfig], train_set: Any) -> dict[str, str]:
    """By content, so that files may move. Each name is what a refusal says has changed."""
    rows = getattr(train_set, "rows", None)
    own = (getattr(row, "values", None) for row in rows) if isinstance(rows, list) else ()
    found = {"the rows of data.train_files": digest([len(train_set), *(row for row in own if isinstance(row, dict))])}
    for role, config in models.items():
        found[f"the weights in the {role}'s model.path"] = digest(_some_weights(config))
        found[f"the {role}'s lora_rank or lora_alpha"] = digest(
            [config.lora_rank, config.lora_rank and config.lora_alpha]
        )
    tokenizer = models["actor"].tokenizer
    return found | {"the tokenizer or its chat template": digest([tokenizer.get_vocab(), tokenizer.chat_template])}


def code_digests(config: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Of the user's own code that a config names: rewards, tools, datasets, estimators and losses."""
    if isinstance(config, dict | list):
        for name, value in config.items() if isinstance(config, dict) else ((None, item) for item in config):
            yield from code_digests(value, f"{key}.{name}".lstrip(".") if name else key)
    elif isinstance(config, str) and key.endswith(("path", "external_lib")):
        file = Path(getattr(sys.modules.get(config), "__file__", None) or config).expanduser()
        if file.suffix in (".py", ".yaml", ".yml") and file.is_file():
            yield f"the content of {file.name} ({key})", digest([file.read_bytes()])


def changed_keys(old: Any, new: Any, key: str = "") -> Iterator[str]:
    """Between two configs. A key that only one has comes from another release."""
    if isinstance(old, dict) and isinstance(new, dict):
        for name in (name for name in new if name in old):
            yield from changed_keys(old[name], new[name], f"{key}.{name}".lstrip("."))
    elif old != new:
        yield f"{key} ({str(old)[:60]} -> {str(new)[:60]})"
