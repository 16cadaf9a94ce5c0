"""Prompts for reinforcement learning."""

import logging
from collections.abc import Sequence
from typing import Any

from rlref.config import omega_conf_to_dataclass
from rlref.config.schema import RLDataConfig
from rlref.data.conversation import blaming, create_builder, read_messages
from rlref.data.fidelity import check_text
from rlref.data.files import Row, choose_rows, read_rows
from rlref.errors import ConfigError
from rlref.fs import load_extern_object
from rlref.tokens.episode import rehearse
from rlref.tokens.tools import load_tools, tools_of

logger = logging.getLogger(__name__)


class RLHFDataset:
    """An item is the row's own fields, with the conversation under `raw_prompt` and the row's place under `origin`.

    Every prompt is built once here, as the rollout will build it, so that a bad row stops the run before it starts.
    """

    def __init__(
        self, data_files: str | Sequence[str], tokenizer: Any, config: Any, processor: Any = None, max_samples: int = -1
    ) -> None:
        self.config: RLDataConfig = omega_conf_to_dataclass(config, RLDataConfig)
        self.builder = create_builder(tokenizer, processor, self.config)
        self.toolbox = load_tools(self.config.function_tool_path, self.config.tool_config_path)
        rows = choose_rows(read_rows(data_files), max_samples, self.config.shuffle, self.config.seed)
        self.rows = [row for row in rows if self._keeps(row)]
        limit = self.config.max_prompt_length
        if not self.rows:
            problem = f"every prompt in {data_files} has over {limit} tokens."
            raise ConfigError("data.max_prompt_length", f"{problem} Raise it.")
        if dropped := len(rows) - len(self.rows):
            logger.info("Left out %d of %d prompts, for having over %d tokens.", dropped, len(rows), limit)

    def _messages(self, row: Row) -> list[dict[str, Any]]:
        return read_messages(row, self.config.prompt_key, self.config, self.builder.supports_multimodal())

    def _keeps(self, row: Row) -> bool:
        messages, limit = self._messages(row), self.config.max_prompt_length
        features: dict[str, Any] = {}
        with blaming(row):
            toolbox = tools_of(row.values, self.toolbox, self.config.default_agent_loop, [])
            schemas = [tool.schema for tool in toolbox.values()]
            length = len(ids := self.builder.build_initial_tokens(messages, tools=schemas, mm_inputs_out=features))
            check_text(self.builder, messages, schemas, ids)
            if toolbox:
                rehearse(self.builder, messages, toolbox)
        if length <= limit or self.config.filter_overlong_prompts:
            return length <= limit
        if self.config.truncation == "error" or features:
            fixes = "Raise it, or set data.filter_overlong_prompts=true" + ("." if features else " or data.truncation.")
            raise row.error(f"its prompt has {length} tokens, and data.max_prompt_length is {limit}. {fixes}")
        return True

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        row = self.rows[index]
        return {**row.values, "raw_prompt": self._messages(row), "origin": str(row)}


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
