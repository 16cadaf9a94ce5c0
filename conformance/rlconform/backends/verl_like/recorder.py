"""Datasets for `data.custom_cls`. The stack loads this file by its path."""

import json
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import Dataset

from rlconform.backends.verl_like import startup


def _files(arguments: dict[str, Any]) -> Any:
    return arguments.get("data_files", arguments.get("parquet_files"))


class RecordingDataset(Dataset):
    """Notes what the entrypoint hands it."""

    def __init__(self, tokenizer: Any, processor: Any = None, max_samples: int = -1, **others: Any) -> None:
        startup.dataset_made(tokenizer=tokenizer, processor=processor, files=_files(others), max_samples=max_samples)

    def __len__(self) -> int:
        return 4096

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {}


class FixedDataset(Dataset):
    """The samples of an `update` request, from a JSON file."""

    def __init__(self, **arguments: Any) -> None:
        self.samples = json.loads(Path(_files(arguments)).read_bytes())
        self.has_images = arguments.get("processor") is not None

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> dict[str, Any]:
        row = self.samples[index]
        ids = torch.tensor(row["prompt"] + row["response"])
        mask = torch.tensor([0] * len(row["prompt"]) + row["mask"])
        positions = torch.arange(len(ids))
        if self.has_images:  # As verl's dataset does for Qwen's vision models: text, time, height and width.
            positions = positions.repeat(4, 1)
        return {"input_ids": ids, "loss_mask": mask, "position_ids": positions}
