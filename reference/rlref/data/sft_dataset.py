"""Conversations for supervised fine-tuning."""

from collections.abc import Sequence
from typing import Any

from rlref.config import omega_conf_to_dataclass
from rlref.config.schema import SFTDataConfig
from rlref.data.conversation import read_messages
from rlref.data.files import choose_rows, read_rows
from rlref.fs import load_extern_object
from rlref.tokens import ContinuousTokenBuilder


class MultiTurnSFTDataset:
    """An item has `input_ids`, and a `loss_mask` that is 1 on the last reply."""

    def __init__(
        self,
        parquet_files: str | Sequence[str],
        tokenizer: Any,
        config: Any,
        processor: Any = None,
        max_samples: int = -1,
    ) -> None:
        self.config: SFTDataConfig = omega_conf_to_dataclass(config, SFTDataConfig)
        self.builder = ContinuousTokenBuilder(tokenizer, chat_template_kwargs=self.config.apply_chat_template_kwargs)
        self.rows = choose_rows(read_rows(parquet_files), max_samples, self.config.shuffle, self.config.seed)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        *context, reply = read_messages(self.rows[index], self.config.messages_key)
        tokenizer = self.builder.tokenizer
        prompt = self.builder.build_initial_tokens(context)
        response = [*tokenizer.encode(reply["content"], add_special_tokens=False), tokenizer.eos_token_id]
        return {"input_ids": prompt + response, "loss_mask": [0] * len(prompt) + [1] * len(response)}


def create_sft_dataset(
    data_paths: str | Sequence[str], data_config: Any, tokenizer: Any, processor: Any, max_samples: int = -1
) -> Any:
    """A `MultiTurnSFTDataset`, or the class that `data.custom_cls` names."""
    custom = omega_conf_to_dataclass(data_config, SFTDataConfig).custom_cls
    dataset = load_extern_object(custom.path, custom.name, "data.custom_cls") if custom.path else MultiTurnSFTDataset
    return dataset(
        parquet_files=data_paths, tokenizer=tokenizer, processor=processor, config=data_config, max_samples=max_samples
    )
