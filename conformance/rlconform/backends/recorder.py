"""A dataset for `data.custom_cls` that keeps what the entrypoint hands it. The stack loads this file by its path."""

from typing import Any

from torch.utils.data import Dataset

from rlconform.backends.verl_like import DATASETS


class RecordingDataset(Dataset):
    def __init__(self, tokenizer: Any, processor: Any = None, max_samples: int = -1, **others: Any) -> None:
        files = others.get("data_files", others.get("parquet_files"))
        DATASETS.append({"tokenizer": tokenizer, "processor": processor, "files": files, "max_samples": max_samples})

    def __len__(self) -> int:
        return 4096

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {}
