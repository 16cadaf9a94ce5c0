"""Prompts for reinforcement learning."""

from collections.abc import Sequence
from typing import Any

from rlref.config import omega_conf_to_dataclass
from rlref.config.schema import RLDataConfig
from rlref.data.conversation import read_messages
from rlref.data.files import choose_rows, read_rows
from rlref.fs import load_extern_object


class RLHFDataset:
    """An item is the row's own fields, with the conversation under `raw_prompt` and the row's place under `origin`."""

    def __init__(
        self, data_files: str | Sequence[str], tokenizer: Any, config: Any, processor: Any = None, max_samples: int = -1
    ) -> None:
        self.tokenizer, self.processor = tokenizer, processor
        self.config: RLDataConfig = omega_conf_to_dataclass(config, RLDataConfig)
        self.rows = choose_rows(read_rows(data_files), max_samples, self.config.shuffle, self.config.seed)
        for row in self.rows:
            read_messages(row, self.config.prompt_key)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        row = self.rows[index]
        return {**row.values, "raw_prompt": read_messages(row, self.config.prompt_key), "origin": str(row)}


def create_rl_dataset(
    data_paths: str | Sequence[str],
    data_config: Any,
    tokenizer: Any,
    processor: Any,
    is_train: bool = True,
    max_samples: int = -1,
) -> Any:
    """An `RLHFDataset`, or the class that `data.custom_cls` names. As in verl, `is_train` changes nothing."""
    custom = omega_conf_to_dataclass(data_config, RLDataConfig).custom_cls
    dataset = load_extern_object(custom.path, custom.name, "data.custom_cls") if custom.path else RLHFDataset
    return dataset(
        data_files=data_paths, tokenizer=tokenizer, processor=processor, config=data_config, max_samples=max_samples
    )
