"""Every config key, with its type and default. Names and nesting are verl's."""

import logging
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from rlref.algorithms import ADV_ESTIMATOR_REGISTRY
from rlref.config.model import HFModelConfig
from rlref.config.section import Between, Count, NonNegative, Section, defaults

logger = logging.getLogger(__name__)

Limit = Annotated[int, Between(-1)]  # -1 turns it off.


def _model() -> Any:
    """The model section stays plain data here: building an `HFModelConfig` loads files."""
    return field(default_factory=lambda: defaults(HFModelConfig))


@dataclass
class ExternalClass(Section):
    path: str | None = None
    name: str | None = None


@dataclass
class DataConfig(Section):
    train_files: str | list[str] = "~/data/rlhf/gsm8k/train.parquet"
    val_files: str | list[str] | None = "~/data/rlhf/gsm8k/test.parquet"
    train_max_samples: Limit = -1
    val_max_samples: Limit = -1
    train_batch_size: Count = 1024
    shuffle: bool = True
    seed: int | None = None
    apply_chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    custom_cls: ExternalClass = field(default_factory=ExternalClass)
    trust_remote_code: bool = False  # Grants nothing. It is here so that setting it gets an answer.


@dataclass
class RLDataConfig(DataConfig):
    prompt_key: str = "prompt"
    reward_fn_key: str = "data_source"
    max_prompt_length: Count = 512
    max_response_length: Count = 512


@dataclass
class SFTDataConfig(DataConfig):
    train_files: str | list[str] = "~/data/gsm8k/train.parquet"
    val_files: str | list[str] | None = None
    train_batch_size: Count = 256
    micro_batch_size_per_gpu: Count | None = 4
    messages_key: str = "messages"
    max_length: Count = 1024


@dataclass
class OptimizerConfig(Section):
    lr: NonNegative = 1e-6
    betas: list[float] = field(default_factory=lambda: [0.9, 0.999])
    weight_decay: NonNegative = 0.01
    clip_grad: NonNegative = 1.0


@dataclass
class SFTOptimizerConfig(OptimizerConfig):
    lr: NonNegative = 1e-3


@dataclass
class ActorConfig(Section):
    ppo_mini_batch_size: Count = 256  # In prompts: each brings its `rollout.n` samples.
    ppo_micro_batch_size_per_gpu: Count | None = None  # In samples.
    ppo_epochs: Count = 1
    clip_ratio: NonNegative = 0.2
    optim: OptimizerConfig = field(default_factory=OptimizerConfig)


@dataclass
class RolloutConfig(Section):
    n: Count = 1
    temperature: NonNegative = 1.0
    seed: int = 42


@dataclass
class ActorRolloutRefConfig(Section):
    model: dict[str, Any] = _model()
    actor: ActorConfig = field(default_factory=ActorConfig)
    rollout: RolloutConfig = field(default_factory=RolloutConfig)


@dataclass
class AlgoConfig(Section):
    adv_estimator: Annotated[str, ADV_ESTIMATOR_REGISTRY] = "rloo"


@dataclass
class RewardFunction(ExternalClass):
    name: str | None = "compute_score"


@dataclass
class RewardConfig(Section):
    custom_reward_function: RewardFunction = field(default_factory=RewardFunction)


@dataclass
class TrainerConfig(Section):
    project_name: str = "verl_examples"
    experiment_name: str = "gsm8k"
    default_local_dir: str = "checkpoints/${trainer.project_name}/${trainer.experiment_name}"
    total_epochs: Count = 30
    total_training_steps: Count | None = None
    device: Literal["cpu"] | None = None


@dataclass
class PPOTrainerConfig(TrainerConfig):
    use_v1: bool = True


@dataclass
class SFTTrainerConfig(TrainerConfig):
    project_name: str = "gsm8k-sft"
    experiment_name: str = "test"
    total_epochs: Count = 4


@dataclass
class PPOConfig(Section):
    data: RLDataConfig = field(default_factory=RLDataConfig)
    actor_rollout_ref: ActorRolloutRefConfig = field(default_factory=ActorRolloutRefConfig)
    algorithm: AlgoConfig = field(default_factory=AlgoConfig)
    reward: RewardConfig = field(default_factory=RewardConfig)
    trainer: PPOTrainerConfig = field(default_factory=PPOTrainerConfig)

    def __post_init__(self) -> None:
        super().__post_init__()
        _answer_data_trust(self.data, "actor_rollout_ref.model")


@dataclass
class SFTConfig(Section):
    data: SFTDataConfig = field(default_factory=SFTDataConfig)
    model: dict[str, Any] = _model()
    optim: SFTOptimizerConfig = field(default_factory=SFTOptimizerConfig)
    trainer: SFTTrainerConfig = field(default_factory=SFTTrainerConfig)

    def __post_init__(self) -> None:
        super().__post_init__()
        _answer_data_trust(self.data, "model")


def _answer_data_trust(data: DataConfig, model_key: str) -> None:
    if data.trust_remote_code:
        logger.warning("data.trust_remote_code is not read. Only %s.trust_remote_code grants trust.", model_key)
