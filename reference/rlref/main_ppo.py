"""`python -m rlref.main_ppo key=value ...`: verl's two entrypoints, as thin shells over one training loop."""

from typing import Any

from omegaconf import DictConfig

from rlref.cluster import launch
from rlref.config import HFModelConfig, PPOConfig, omega_conf_to_dataclass, run_command
from rlref.data import create_rl_dataset
from rlref.training.ppo import train


class TaskRunner:
    """The v0 entrypoint."""

    def run(self, config: DictConfig) -> None:
        settings: PPOConfig = omega_conf_to_dataclass(config, PPOConfig)
        model_config: HFModelConfig = omega_conf_to_dataclass(config.actor_rollout_ref.model)
        tokenizer, processor = model_config.tokenizer, model_config.processor
        train(config, settings, tokenizer, processor, *_create_datasets(config, tokenizer, processor))


class PPOTrainer:
    """The v1 entrypoint: the same steps, as methods that a subclass can replace."""

    def __init__(self, config: DictConfig) -> None:
        self.config = config
        self.settings: PPOConfig = omega_conf_to_dataclass(config, PPOConfig)

    def init(self) -> None:
        self._init_tokenizer()
        self._init_dataloader()

    def _init_tokenizer(self) -> None:
        model_config: HFModelConfig = omega_conf_to_dataclass(self.config.actor_rollout_ref.model)
        self.tokenizer, self.processor = model_config.tokenizer, model_config.processor

    def _init_dataloader(self) -> None:
        self.train_dataset, self.val_dataset = _create_datasets(self.config, self.tokenizer, self.processor)

    def fit(self) -> None:
        train(self.config, self.settings, self.tokenizer, self.processor, self.train_dataset, self.val_dataset)


def _create_datasets(config: DictConfig, tokenizer: Any, processor: Any) -> tuple[Any, Any]:
    data = config.data
    train_set = create_rl_dataset(data.train_files, data, tokenizer, processor, True, data.train_max_samples)
    if not data.val_files:
        return train_set, None
    return train_set, create_rl_dataset(data.val_files, data, tokenizer, processor, False, data.val_max_samples)


def run_rank(config: DictConfig) -> None:
    """What each device's process does."""
    if config.trainer.use_v1:
        trainer = PPOTrainer(config)
        trainer.init()
        trainer.fit()
    else:
        TaskRunner().run(config)


def run_ppo(config: DictConfig) -> None:
    settings: PPOConfig = omega_conf_to_dataclass(config, PPOConfig)
    settings.data.warn_of_trust("actor_rollout_ref.model")
    launch("rlref.main_ppo:run_rank", config, settings.trainer)


def main() -> None:
    run_command("ppo_trainer", run_ppo)


if __name__ == "__main__":
    main()
