"""The policy, which samples and learns."""

from typing import Any

import torch

from rlref.config import HFModelConfig, omega_conf_to_dataclass
from rlref.config.schema import ActorRolloutRefConfig
from rlref.training.engine import Engine


class ActorRolloutRefWorker:
    def __init__(self, config: Any) -> None:
        self.config = config

    def init_model(self) -> None:
        self.model_config: HFModelConfig = omega_conf_to_dataclass(self.config.model)
        self.actor = Engine(self.model_config, omega_conf_to_dataclass(self.config, ActorRolloutRefConfig).actor.optim)

    def sample(self, prompt: list[int], max_tokens: int) -> list[list[int]]:
        """`rollout.n` responses, each cut after its stop token."""
        stop, rollout = self.model_config.tokenizer.eos_token_id, self.config.rollout
        ids = torch.tensor([prompt] * rollout.n)
        options = {
            "do_sample": True,
            "temperature": rollout.temperature,
            "top_k": 0,
            "top_p": 1.0,
            "eos_token_id": stop,
        }
        output = self.actor.model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=max_tokens, **options
        )
        return [row[: row.index(stop) + 1] if stop in row else row for row in output[:, len(prompt) :].tolist()]
