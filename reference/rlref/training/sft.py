"""Supervised fine-tuning."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rlref.algorithms import sft_loss
from rlref.config import HFModelConfig, SFTConfig
from rlref.training.batch import Batch, Sample, Split
from rlref.training.engine import Engine
from rlref.training.loop import Loop, Metrics


class SFTLoop(Loop):
    always_ends_with_checkpoint = True

    def __init__(self, config: SFTConfig, model_config: HFModelConfig, train_set: Any, val_set: Any) -> None:
        super().__init__(config, train_set, val_set, config.trainer.seed)
        data = config.data
        split = Split(data.micro_batch_size_per_gpu, data.max_token_len_per_gpu, data.use_dynamic_bsz)
        self.engine = self.engines["actor"] = Engine(model_config, self.ranks, config.engine, split, config.optim)
        self.contents["actor"] = config.checkpoint

    def _batch(self, dataset: Any, indices: Sequence[int]) -> Batch:
        rank, size = self.ranks.rank, self.ranks.size
        own = [_sample(dataset[index], rank) for index in indices[rank::size]]
        everyone = self.ranks.gather([replace(sample, features={}) for sample in own])
        everyone[rank] = own
        return Batch([everyone[place % size][place // size] for place in range(len(indices))], self.ranks.device)

    def train_step(self, step: int, indices: list[int]) -> Metrics:
        batch = self._batch(self.train_set, indices)
        metrics = {"lr": self.engine.start_step(self.planned), "global_tokens": sum(map(len, batch.samples))}
        metrics |= self.engine.update(batch, range(len(indices)), sft_loss)
        return {f"train/{key}": value for key, value in metrics.items()}

    def validate(self, step: int) -> Metrics:
        """The mean over all trained tokens of the validation set."""
        total, tokens = 0.0, 0
        size = self.config.data.train_batch_size
        indices = range(len(self.val_set))
        for start in indices[::size]:
            batch = self._batch(self.val_set, indices[start : start + size])
            total -= self.engine.infer(batch)["log_probs"].sum().item()
            tokens += batch["response_mask"].sum().item()
        return {"val/loss": total / max(tokens, 1)}


def _sample(item: dict[str, Any], rank: int) -> Sample:
    ids, mask = ([int(value) for value in item[key]] for key in ("input_ids", "loss_mask"))
    # Nothing predicts the first token, even if truncation has left a trained one there.
    start = mask.index(1, 1) if 1 in mask[1:] else max(len(ids) - 1, 1)
    return Sample(ids[:start], ids[start:], mask[start:], item.get("multi_modal_inputs", {}), rank)
