import json
import logging
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from rlref.config import load_config
from rlref.main_ppo import run_ppo
from rlref.main_sft import run_sft
from rlref.toy.__main__ import settings, write_task
from rlref.toy.models import write_model

FIXTURES = Path(__file__).parents[2] / "fixtures"


def same(left, right):
    return left.keys() == right.keys() and all(torch.equal(left[key], right[key]) for key in left)


class Toy:
    """A toy task in a folder, and runs of it in this process."""

    def __init__(self, folder, task, model_type):
        self.folder, self.task = folder, task
        write_model(folder / "model", model_type)
        write_task(folder, task)

    def words(self, name, *overrides):
        values = settings(self.folder, self.task) | {
            "trainer.default_local_dir": str(self.folder / name),
            "trainer.logger": [],
        }
        return [*(f"{key}={json.dumps(value)}" for key, value in values.items()), *overrides]

    def run(self, name, *overrides):
        schema, run = ("sft_trainer_engine", run_sft) if self.task == "sft" else ("ppo_trainer", run_ppo)
        run(load_config(schema, self.words(name, *overrides)))
        return self.metrics(name)

    def metrics(self, name):
        lines = map(json.loads, (self.folder / name / "metrics.jsonl").read_text().splitlines())
        return [(line["step"], {k: v for k, v in line["data"].items() if not k.startswith("timing")}) for line in lines]

    def weights(self, name, step):
        return load_file(self.folder / name / f"global_step_{step}/actor/huggingface/model.safetensors")


@pytest.fixture
def toy(tmp_path):
    return lambda task="digits", model_type="qwen3": Toy(tmp_path, task, model_type)


@pytest.fixture
def checkpoint():
    return lambda name: str(FIXTURES / "checkpoints" / name)


@pytest.fixture
def fixtures():
    return FIXTURES


@pytest.fixture
def logs(caplog):
    caplog.set_level(logging.INFO, "rlref")
    return caplog
