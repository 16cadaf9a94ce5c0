"""Datasets for `data.custom_cls`. The stack loads this file by its path."""

from typing import Any

import torch
from torch.utils.data import Dataset

from rlconform.backends.verl_like import DATASETS
from rlconform.backends.verl_like.training import ROWS


class RecordingDataset(Dataset):
    """Keeps what the entrypoint hands it."""

    def __init__(self, tokenizer: Any, processor: Any = None, max_samples: int = -1, **others: Any) -> None:
        files = others.get("data_files", others.get("parquet_files"))
        DATASETS.append({"tokenizer": tokenizer, "processor": processor, "files": files, "max_samples": max_samples})

    def __len__(self) -> int:
        return 4096

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {}


class FixedDataset(Dataset):
    """The samples of an `update` request, for SFT."""

    def __init__(self, **arguments: Any) -> None:
        self.has_images = arguments.get("processor") is not None

    def __len__(self) -> int:
        return len(ROWS)

    def __getitem__(self, index: int) -> dict[str, Any]:
        row = ROWS[index]
        ids = torch.tensor(row["prompt"] + row["response"])
        mask = torch.tensor([0] * len(row["prompt"]) + row["mask"])
        positions = torch.arange(len(ids))
        if self.has_images:  # As verl's dataset does for Qwen's vision models: text, time, height and width.
            positions = positions.repeat(4, 1)
        return {"input_ids": ids, "loss_mask": mask, "position_ids": positions}
