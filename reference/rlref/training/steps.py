"""The order of the data, and the record of each step."""

import json
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tqdm import trange

from rlref.config import PPOConfig, SFTConfig
from rlref.errors import ConfigError
from rlref.training.engine import Engine


def run_steps(
    config: PPOConfig | SFTConfig, dataset: Any, engine: Engine, step: Callable[[list[Any]], dict[str, float]]
) -> None:
    size, folder = config.data.train_batch_size, Path(config.trainer.default_local_dir)
    if not (per_epoch := len(dataset) // size):
        raise ConfigError("data.train_batch_size", f"{size} is more than the {len(dataset)} training rows. Lower it.")
    total = config.trainer.total_training_steps or per_epoch * config.trainer.total_epochs
    order, shuffler = list(range(len(dataset))), random.Random(config.data.seed or 0)
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "metrics.jsonl").open("w") as log:
        for done in trange(total):
            start = done % per_epoch * size
            if start == 0 and config.data.shuffle:
                shuffler.shuffle(order)
            metrics = step([dataset[index] for index in order[start : start + size]])
            print(json.dumps({"step": done + 1, "data": metrics}), file=log, flush=True)
    engine.export(folder / f"global_step_{total}" / "actor" / "huggingface")
