"""The one RL loop, under both entrypoints."""

from typing import Any

import torch
from omegaconf import DictConfig
from torch import Tensor

from rlref.algorithms import ADV_ESTIMATOR_REGISTRY
from rlref.config import PPOConfig
from rlref.tokens import create_continuous_token_builder
from rlref.training.engine import padded
from rlref.training.reward import RewardManager
from rlref.training.steps import run_steps
from rlref.training.worker import ActorRolloutRefWorker


def train(
    config: DictConfig, settings: PPOConfig, tokenizer: Any, processor: Any, train_set: Any, val_set: Any
) -> None:
    actor, rollout = settings.actor_rollout_ref.actor, settings.actor_rollout_ref.rollout
    reward = RewardManager(settings, tokenizer)
    worker = ActorRolloutRefWorker(config.actor_rollout_ref)
    worker.init_model()
    builder = create_continuous_token_builder(
        tokenizer,
        hf_model_type=worker.model_config.hf_config.model_type,
        processor=processor,
        chat_template_kwargs=settings.data.apply_chat_template_kwargs,
    )
    torch.manual_seed(rollout.seed)

    def step(items: list[dict[str, Any]]) -> dict[str, float]:
        streams, masks, scores = [], [], []
        for item in items:
            prompt = builder.build_initial_tokens(item["raw_prompt"])
            for response in worker.sample(prompt, settings.data.max_response_length):
                streams.append(prompt + response)
                masks.append([0] * (len(prompt) - 1) + [1] * len(response))
                scores.append(float(reward(item, response)))
        ids, mask = padded(streams), padded(masks)
        groups = [row // rollout.n for row in range(len(ids))]
        advantages, _ = ADV_ESTIMATOR_REGISTRY[settings.algorithm.adv_estimator](
            torch.tensor(scores)[:, None], mask, groups
        )
        with torch.no_grad():
            old_log_probs = worker.actor.log_probs(ids, rollout.temperature)

        for mini_batch in actor.ppo_epochs * torch.arange(len(ids)).split(actor.ppo_mini_batch_size * rollout.n):

            def loss(rows: Tensor, tokens: Tensor = mask[mini_batch].sum()) -> Tensor:  # noqa: B008
                ratio = (worker.actor.log_probs(ids[rows], rollout.temperature) - old_log_probs[rows]).exp()
                clipped = ratio.clamp(1 - actor.clip_ratio, 1 + actor.clip_ratio)
                return -torch.minimum(ratio * advantages[rows], clipped * advantages[rows]).sum() / tokens

            pg_loss, grad_norm = worker.actor.update(mini_batch, actor.ppo_micro_batch_size_per_gpu, loss)
        return {"critic/score/mean": sum(scores) / len(scores), "actor/pg_loss": pg_loss, "actor/grad_norm": grad_norm}

    run_steps(settings, train_set, worker.actor, step)
