"""The config: its keys and defaults, the model config, and the routes from YAML and the command line."""

from rlref.config.command import load_config, run_command
from rlref.config.model import HFModelConfig
from rlref.config.schema import ActorConfig, AlgoConfig, CriticConfig, PPOConfig, RolloutConfig, SFTConfig
from rlref.config.section import omega_conf_to_dataclass

__all__ = [
    "ActorConfig",
    "AlgoConfig",
    "CriticConfig",
    "HFModelConfig",
    "PPOConfig",
    "RolloutConfig",
    "SFTConfig",
    "load_config",
    "omega_conf_to_dataclass",
    "run_command",
]
