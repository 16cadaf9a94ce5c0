"""`python -m rlref.main_sft key=value ...`: supervised fine-tuning, from the same model config as RL."""

from omegaconf import DictConfig

from rlref.cluster import launch
from rlref.config import HFModelConfig, SFTConfig, omega_conf_to_dataclass, run_command
from rlref.data import create_sft_dataset
from rlref.training.sft import SFTLoop


def run_rank(config: DictConfig) -> None:
    """What each device's process does."""
    settings: SFTConfig = omega_conf_to_dataclass(config, SFTConfig)
    model_config: HFModelConfig = omega_conf_to_dataclass(config.model)
    data, tokenizer, processor = config.data, model_config.tokenizer, model_config.processor
    train_set = create_sft_dataset(data.train_files, data, tokenizer, processor, data.train_max_samples)
    val_set = data.val_files and create_sft_dataset(data.val_files, data, tokenizer, processor, data.val_max_samples)
    SFTLoop(settings, model_config, train_set, val_set or None).run()


def run_sft(config: DictConfig) -> None:
    settings: SFTConfig = omega_conf_to_dataclass(config, SFTConfig)
    settings.data.warn_of_trust("model")
    launch("rlref.main_sft:run_rank", config, settings.trainer)


def main() -> None:
    run_command("sft_trainer_engine", run_sft)


if __name__ == "__main__":
    main()
