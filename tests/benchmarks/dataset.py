"""Start-up and a step of the toy task, with ten times the rows."""

import json
import tempfile
import time
from pathlib import Path
from statistics import median

from rlref.config import load_config
from rlref.main_ppo import run_ppo
from rlref.toy.__main__ import settings, write_task
from rlref.toy.models import write_model


def measure(folder, copies):
    """Seconds outside the steps, and for one step."""
    files = [str(folder / "train.parquet")] * copies
    values = settings(folder, "digits") | {"data.train_files": files, "data.val_files": None, "trainer.logger": []}
    values |= {"trainer.total_training_steps": 40}
    start = time.perf_counter()
    run_ppo(load_config("ppo_trainer", [f"{key}={json.dumps(value)}" for key, value in values.items()]))
    whole = time.perf_counter() - start
    lines = (folder / "run/metrics.jsonl").read_text().splitlines()
    steps = [json.loads(line)["data"]["timing_s/step"] for line in lines]
    return whole - sum(steps), median(steps)


with tempfile.TemporaryDirectory() as scratch:
    write_model(Path(scratch, "model"), "qwen3")
    write_task(Path(scratch), "digits")
    _, *runs = (measure(Path(scratch), copies) for copies in [1, *[1, 10] * 3])  # The first one warms up.
small, large = ([median(column) for column in zip(*runs[first::2], strict=True)] for first in (0, 1))
print(f"ten times the rows: {large[0] / small[0]:.1f} times the start-up, {large[1] / small[1]:.2f} times the step")
