"""From the rows of a dataset to finished episodes."""

import random
import sys
from collections.abc import Callable, Sequence
from typing import Any

from rlref.config import HFModelConfig, PPOConfig
from rlref.config.schema import SamplingConfig
from rlref.data.conversation import truncated
from rlref.errors import UsageError
from rlref.tokens import create_continuous_token_builder
from rlref.tokens.episode import Episode
from rlref.tokens.tools import load_tools, tools_of
from rlref.training.sampler import Completion, Request

Generate = Callable[[Sequence[Request], SamplingConfig, Sequence[int]], list[Completion]]


class Rollout:
    def __init__(self, config: PPOConfig, model_config: HFModelConfig, generate: Generate) -> None:
        self.data, self.config, self.generate = config.data, config.actor_rollout_ref.rollout, generate
        self.tools = load_tools(self.config.multi_turn.function_tool_path, self.config.multi_turn.tool_config_path)
        self.response_length = config.response_length
        self.builder = create_continuous_token_builder(
            model_config.tokenizer,
            hf_model_type=model_config.hf_config.model_type,
            processor=model_config.processor,
            chat_template_kwargs=self.data.apply_chat_template_kwargs,
            mm_processor_kwargs=self.data.mm_processor_kwargs,
            stop_token_ids=model_config.stop_token_ids,
        )

    def __call__(self, items: dict[str, dict[str, Any]], sampling: SamplingConfig) -> list[list[Episode]]:
        """`sampling.n` episodes for each item. An item's key seeds its samples."""
        groups = [self._start(item, sampling.n) for item in items.values()]
        running = [
            (episode, random.Random(f"{self.config.seed} {key} {number}"))
            for key, group in zip(items, groups, strict=True)
            for number, episode in enumerate(group)
        ]
        stop_ids = [] if self.config.ignore_eos else self.builder.stop_token_ids
        while running:
            for start in range(0, len(running), self.config.max_num_seqs):
                part = running[start : start + self.config.max_num_seqs]
                requests = [Request(episode.ids, episode.features, episode.room, rng) for episode, rng in part]
                for (episode, _), completion in zip(part, self.generate(requests, sampling, stop_ids), strict=True):
                    episode.add_sample(*completion)
            running = [(episode, rng) for episode, rng in running if not episode.done]
        return groups

    def _start(self, item: dict[str, Any], count: int) -> list[Episode]:
        config, messages, features = self.config, item["raw_prompt"], dict[str, Any]()
        rewards: list[list[float]] = [[] for _ in range(count)]
        toolboxes = [tools_of(item, self.tools, config.agent.default_agent_loop, own) for own in rewards]
        schemas = [tool.schema for tool in toolboxes[0].values()]
        ids = self.builder.build_initial_tokens(messages, tools=schemas, mm_inputs_out=features)
        if self.data.truncation != "error":  # Otherwise the dataset has refused what is too long.
            ids = truncated(ids, self.data.max_prompt_length, self.data.truncation)
        too_long = f"{item.get('origin', 'a row')}: its prompt has {len(ids)} tokens. Raise actor_rollout_ref.rollout"
        if config.prompt_length and len(ids) > config.prompt_length:
            if features:
                raise UsageError(f"{too_long}.prompt_length, since a prompt with media cannot be cut.")
            ids = ids[-config.prompt_length :]
        budget = min(self.response_length, (config.max_model_len or sys.maxsize) - len(ids))
        if budget < 1:
            raise UsageError(f"{too_long}.max_model_len, which leaves no room for a response.")
        return [
            Episode(self.builder, messages, ids, features, budget, tools, config.multi_turn, tool_rewards=own)
            for tools, own in zip(toolboxes, rewards, strict=True)
        ]
