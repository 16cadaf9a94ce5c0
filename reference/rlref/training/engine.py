"""A model with its optimizer."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from rlref.config import HFModelConfig
from rlref.config.schema import OptimizerConfig


def padded(rows: list[list[int]]) -> Tensor:
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True)


class Engine:
    def __init__(self, model_config: HFModelConfig, optim: OptimizerConfig) -> None:
        self.model_config, self.optim = model_config, optim
        self.model = AutoModelForCausalLM.from_pretrained(
            model_config.local_path,
            config=model_config.hf_config.get_text_config(),
            dtype=torch.float32,
            trust_remote_code=model_config.trust_remote_code,
        )
        betas = (optim.betas[0], optim.betas[1])
        self.optimizer = torch.optim.AdamW(self.model.parameters(), optim.lr, betas, weight_decay=optim.weight_decay)

    def log_probs(self, ids: Tensor, temperature: float = 1.0) -> Tensor:
        """Of each token but the first. Padding is on the right, where a causal model never looks."""
        logits = self.model(ids[:, :-1], use_cache=False).logits / temperature
        return logits.log_softmax(-1).gather(-1, ids[:, 1:, None]).squeeze(-1)

    def update(
        self, rows: Tensor, micro_batch_size: int | None, loss: Callable[[Tensor], Tensor]
    ) -> tuple[float, float]:
        """One optimizer step. `loss` gives a micro-batch's share of the whole. Returns the loss and gradient norm."""
        total = 0.0
        for micro_batch in rows.split(micro_batch_size or len(rows)):
            share = loss(micro_batch)
            share.backward()
            total += share.item()
        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.optim.clip_grad)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return total, norm.item()

    def export(self, folder: Path) -> None:
        self.model.save_pretrained(folder)
        self.model_config.tokenizer.save_pretrained(folder)
