"""Scores for sampled responses."""

from typing import Any

from rlref.config import PPOConfig
from rlref.errors import ConfigError
from rlref.fs import load_extern_object


class RewardManager:
    def __init__(self, config: PPOConfig, tokenizer: Any) -> None:
        self.config, self.tokenizer = config, tokenizer

    def __call__(self, item: dict[str, Any], response: list[int]) -> float:
        custom = self.config.reward.custom_reward_function
        if custom.path is None:
            raise ConfigError("reward.custom_reward_function.path", "name a Python file that defines compute_score.")
        if not hasattr(self, "compute_score"):
            self.compute_score = load_extern_object(custom.path, custom.name, "reward.custom_reward_function")
        return self.compute_score(
            data_source=item.get(self.config.data.reward_fn_key),
            solution_str=self.tokenizer.decode(response, skip_special_tokens=True),
            ground_truth=item.get("reward_model", {}).get("ground_truth"),
            extra_info=item.get("extra_info", {}),
        )
