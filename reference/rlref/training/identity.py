"""What a checkpoint was trained from, so that another run does not resume from it unnoticed."""

import hashlib
import json
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from rlref.config import HFModelConfig
from rlref.config.section import leaves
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


def code_digests(config: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Of the user's own code that a config names: rewards, tools, datasets, estimators and losses."""
    for key, value in leaves(config):
        for name in (value if isinstance(value, list) else [value]) if key.endswith(("path", "external_lib")) else ():
            file = Path(getattr(sys.modules.get(str(name)), "__file__", None) or str(name)).expanduser()
            if file.suffix in (".py", ".yaml", ".yml") and file.is_file():
                yield f"the content of {file.name} ({key})", digest([file.read_bytes()])


def changed_keys(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """Between two configs. A key that only one has comes from another release."""
    before = dict(leaves(old))
    return [f"{key} ({before[key]!s:.60} -> {now!s:.60})" for key, now in leaves(new) if before.get(key, now) != now]
