"""`python -m rlref.main_sft key=value ...`: supervised fine-tuning, from the same model config as RL."""

from typing import Any

import torch
from omegaconf import DictConfig

from rlref.config import HFModelConfig, SFTConfig, omega_conf_to_dataclass, run_command
from rlref.data import create_sft_dataset
from rlref.training.engine import Engine, padded
from rlref.training.steps import run_steps


def run_sft(config: DictConfig) -> None:
    settings: SFTConfig = omega_conf_to_dataclass(config, SFTConfig)
    model_config: HFModelConfig = omega_conf_to_dataclass(config.model)
    data, tokenizer, processor = config.data, model_config.tokenizer, model_config.processor
    train_set = create_sft_dataset(data.train_files, data, tokenizer, processor, data.train_max_samples)
    if data.val_files:
        create_sft_dataset(data.val_files, data, tokenizer, processor, data.val_max_samples)
    engine = Engine(model_config, settings.optim)

    def step(items: list[dict[str, Any]]) -> dict[str, float]:
        ids, mask = padded([item["input_ids"] for item in items]), padded([item["loss_mask"][1:] for item in items])
        loss, grad_norm = engine.update(
            torch.arange(len(ids)),
            settings.data.micro_batch_size_per_gpu,
            lambda rows: -(engine.log_probs(ids[rows]) * mask[rows]).sum() / mask.sum(),
        )
        return {"train/loss": loss, "train/grad_norm": grad_norm}

    run_steps(settings, train_set, engine, step)


def main() -> None:
    run_command("sft_trainer_engine", run_sft)


if __name__ == "__main__":
    main()
