"""The policy, which samples and learns, and the frozen copy that it is held close to."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import torch

from rlref.config import HFModelConfig, omega_conf_to_dataclass
from rlref.config.schema import ActorRolloutRefConfig, LearnerConfig, RolloutConfig, SamplingConfig
from rlref.device import Ranks
from rlref.training.batch import Batch, Split
from rlref.training.engine import Engine, whole
from rlref.training.lora import add_adapter, without_adapter
from rlref.training.model import load_model
from rlref.training.sampler import Completion, Request, sample
from rlref.training.vllm_sampler import VllmSampler, uses_vllm


def split_of(config: LearnerConfig) -> Split:
    return Split(config.ppo_micro_batch_size_per_gpu, config.ppo_max_token_len_per_gpu, config.use_dynamic_bsz)


class ActorRolloutRefWorker:
    def __init__(self, config: Any, ranks: Ranks, with_ref: bool = False) -> None:
        self.config, self.ranks, self.with_ref = config, ranks, with_ref
        self.vllm: VllmSampler | None = None

    def init_model(self) -> None:
        self.model_config: HFModelConfig = omega_conf_to_dataclass(self.config.model)
        settings: ActorRolloutRefConfig = omega_conf_to_dataclass(self.config, ActorRolloutRefConfig)
        actor, temperature = settings.actor, settings.rollout.temperature or 1.0
        shared, split = (self.model_config, self.ranks), split_of(actor)
        options: dict[str, Any] = {"temperature": temperature, "freeze_vision": actor.freeze_vision_tower}
        self.actor = Engine(*shared, actor.fsdp_config, split, actor.optim, **options)
        # With LoRA, the reference policy is the actor without its adapter.
        needs_copy = self.with_ref and not self.actor.scorer.adapter
        self.ref = Engine(*shared, settings.ref.fsdp_config, split, temperature=temperature) if needs_copy else None

    def init_sampler(self, config: RolloutConfig, longest: int) -> None:
        self.vllm = VllmSampler(config, self.actor, longest) if uses_vllm(config, self.actor) else None

    def compute_ref_log_prob(self, batch: Batch) -> torch.Tensor:
        with nullcontext() if self.ref else without_adapter(self.actor.scorer.adapter):
            return (self.ref or self.actor).infer(batch)["log_probs"]

    @cached_property
    def _sampling_model(self) -> Any:
        """Ranks finish their samples at different times, and so cannot gather shards together.

        Each has a whole copy.
        """
        if self.ranks.size == 1:
            return self.actor.scorer.model
        add_adapter(model := load_model(self.model_config, self.actor.dtype), self.model_config)
        return model.to(self.ranks.device)

    @torch.no_grad()
    def update_sampling_weights(self) -> None:
        if self.vllm:
            self.vllm.update_weights()
        elif self.ranks.size > 1:
            copies = dict(self._sampling_model.named_parameters())
            for name, parameter in self.actor.scorer.model.named_parameters():
                copies[name].copy_(whole(parameter))

    def release_sampler(self) -> None:
        if self.vllm:
            self.vllm.sleep()

    def generate(
        self, requests: Sequence[Request], config: SamplingConfig, stop_ids: Sequence[int]
    ) -> list[Completion]:
        if self.vllm:
            return self.vllm(requests, config, stop_ids)
        with self.actor.autocast():
            return sample(self._sampling_model.eval(), requests, config, set(stop_ids))
