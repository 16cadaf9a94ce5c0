"""Conversations for supervised fine-tuning."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

from rlref.config import omega_conf_to_dataclass
from rlref.config.schema import SFTDataConfig
from rlref.data.conversation import blaming, create_builder, read_messages, read_records, truncated
from rlref.data.fidelity import check_text
from rlref.data.files import choose_rows, read_rows
from rlref.fs import load_extern_object


class MultiTurnSFTDataset:
    """An item has `input_ids`, a `loss_mask` that is 1 on what a rollout would sample, and `multi_modal_inputs`."""

    def __init__(
        self,
        parquet_files: str | Sequence[str],
        tokenizer: Any,
        config: Any,
        processor: Any = None,
        max_samples: int = -1,
    ) -> None:
        self.config: SFTDataConfig = omega_conf_to_dataclass(config, SFTDataConfig)
        self.builder_for = cache(partial(create_builder, tokenizer, processor, self.config))
        self.rows = choose_rows(read_rows(parquet_files), max_samples, self.config.shuffle, self.config.seed)
        for index in range(len(self.rows)):  # So that a bad row stops the run before it starts.
            self._item(index, checked=True)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self._item(index)

    def _item(self, index: int, checked: bool = False) -> dict[str, Any]:
        row, config = self.rows[index], self.config
        thinking = row.values.get(config.enable_thinking_key)
        if thinking not in (None, True, False):
            raise row.error(f"{config.enable_thinking_key!r} must be true or false, not {thinking!r}.")
        builder = self.builder_for() if thinking is None else self.builder_for(enable_thinking=bool(thinking))
        messages = read_messages(row, config.messages_key, config, builder.supports_multimodal())
        if all(message["role"] != "assistant" for message in messages[1:]):
            raise row.error("it has no reply from the assistant to learn from.")
        tools = read_records(row, row.values.get(config.tools_key), repr(config.tools_key))
        features: dict[str, Any] = {}
        with blaming(row):
            ids, mask = builder.build_conversation(messages, tools=tools, mm_inputs_out=features)
            if checked:
                last = max(place for place, message in enumerate(messages) if message["role"] == "assistant")
                check_text(builder, messages[: last + 1], tools, ids)
        if len(ids) > config.max_length:
            if config.truncation == "error" or features:
                fixes = "Raise it" + ("." if features else ", or set data.truncation.")
                raise row.error(f"it has {len(ids)} tokens, and data.max_length is {config.max_length}. {fixes}")
            ids, mask = (truncated(values, config.max_length, config.truncation) for values in (ids, mask))
        if not any(mask[1:]):
            raise row.error(f"no token of a reply is within data.max_length={config.max_length}. Raise it.")
        return {"input_ids": ids, "loss_mask": mask, "multi_modal_inputs": features}


def create_sft_dataset(
    data_paths: str | Sequence[str], data_config: Any, tokenizer: Any, processor: Any, max_samples: int = -1
) -> Any:
    """A `MultiTurnSFTDataset`, or the class that `data.custom_cls` names."""
    custom = omega_conf_to_dataclass(data_config, SFTDataConfig).custom_cls
    dataset = load_extern_object(custom.path, custom.name, "data.custom_cls") if custom.path else MultiTurnSFTDataset
    return dataset(
        parquet_files=data_paths, tokenizer=tokenizer, processor=processor, config=data_config, max_samples=max_samples
    )
