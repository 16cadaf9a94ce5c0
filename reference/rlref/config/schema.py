"""Every config key, with its type and default. Names and nesting are verl's. `verl_keys` has the rest of verl's."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from rlref.algorithms import ADV_ESTIMATOR_REGISTRY, KL_ESTIMATORS, LOSS_AGG_MODES, POLICY_LOSS_REGISTRY
from rlref.algorithms.correction import bounds, rejection_criteria
from rlref.config.model import HFModelConfig, import_external_libs
from rlref.config.section import Between, Count, Fraction, NonNegative, Positive, Section, defaults
from rlref.errors import ConfigError

logger = logging.getLogger(__name__)

Limit = Annotated[int, Between(-1)]  # -1 turns it off.
AggregationMode = Annotated[str, LOSS_AGG_MODES]
Dtype = Literal["float32", "fp32", "bfloat16", "bf16"]
AgentLoop = Literal["single_turn_agent", "tool_agent"]
Truncation = Literal["error", "left", "right", "middle"]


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
    truncation: Truncation = "error"  # The side that an overlong row loses.
    image_key: str = "images"
    video_key: str = "videos"
    apply_chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    mm_processor_kwargs: dict[str, Any] = field(default_factory=dict)
    custom_cls: ExternalClass = field(default_factory=ExternalClass)
    trust_remote_code: bool = False  # Grants nothing. It is here so that setting it gets an answer.

    def warn_of_trust(self, model_key: str) -> None:
        if self.trust_remote_code:
            logger.warning("data.trust_remote_code is not read. Only %s.trust_remote_code grants trust.", model_key)


@dataclass
class RLDataConfig(DataConfig):
    prompt_key: str = "prompt"
    reward_fn_key: str = "data_source"
    max_prompt_length: Count = 512
    max_response_length: Count = 512
    filter_overlong_prompts: bool = False
    # These three follow the rollout's, so that the tools count towards a prompt's length.
    function_tool_path: str | None = None
    tool_config_path: str | None = None
    default_agent_loop: AgentLoop | None = None
    gen_batch_size: Count | None = None  # What `filter_groups.max_num_gen_batches` counts in.


@dataclass
class SFTDataConfig(DataConfig):
    train_files: str | list[str] = "~/data/gsm8k/train.parquet"
    val_files: str | list[str] | None = None
    train_batch_size: Count = 256
    micro_batch_size_per_gpu: Count | None = 4
    use_dynamic_bsz: bool = True
    max_token_len_per_gpu: Count = 8192
    messages_key: str = "messages"
    tools_key: str = "tools"
    enable_thinking_key: str = "enable_thinking"
    max_length: Count = 1024


@dataclass
class OptimizerConfig(Section):
    """AdamW. The learning rate moves once a training step, and a warm-up starts from zero."""

    lr: NonNegative = 1e-6
    betas: list[float] = field(default_factory=lambda: [0.9, 0.999])
    weight_decay: NonNegative = 0.01
    clip_grad: Positive = 1.0
    lr_warmup_steps: Limit = -1
    lr_warmup_steps_ratio: Fraction = 0.0
    lr_scheduler_type: Literal["constant", "cosine"] = "constant"
    min_lr_ratio: Fraction | None = 0.0
    num_cycles: Positive = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.betas) != 2 or not all(isinstance(beta, int | float) and 0 <= beta < 1 for beta in self.betas):
            raise ConfigError("betas", f"expected two numbers from 0 to below 1, got {self.betas}.")


@dataclass
class MixedPrecision(Section):
    param_dtype: Dtype | None = None  # Takes the place of `dtype`.
    reduce_dtype: Dtype = "fp32"  # Of the gradients that ranks exchange.


@dataclass
class CheckpointConfig(Section):
    save_contents: list[str] = field(default_factory=lambda: ["model", "optimizer", "extra"])  # All is always saved.
    load_contents: list[str] | None = None  # Unset, it is `save_contents`. `extra` is the learning rate's schedule.

    def __post_init__(self) -> None:
        super().__post_init__()
        for key in ("save_contents", "load_contents"):
            if set(named := getattr(self, key) or ()) - {"model", "optimizer", "extra", "hf_model"}:
                raise ConfigError(key, f"expected some of model, optimizer, extra and hf_model, got {named}.")


@dataclass
class EngineConfig(Section):
    dtype: Dtype | None = None  # Of the computation. Unset, it is float32 on a CPU and bfloat16 elsewhere.
    model_dtype: Dtype = "fp32"  # Of the weights and the optimizer's state, unless that would round updates away.
    mixed_precision: MixedPrecision | None = field(default_factory=MixedPrecision)


@dataclass
class LearnerConfig(Section):
    """What the actor and the critic share."""

    ppo_mini_batch_size: Count = 256  # In prompts: each brings its `rollout.n` samples.
    ppo_micro_batch_size_per_gpu: Count | None = None  # In samples. Unset, the token budget decides.
    use_dynamic_bsz: bool = False  # Use the token budget in any case, and refuse a sample that exceeds it.
    ppo_max_token_len_per_gpu: Count = 16384
    ppo_epochs: Count = 1
    shuffle: bool = False
    data_loader_seed: int = 42
    loss_agg_mode: AggregationMode = "token-mean"
    loss_scale_factor: Positive | None = None  # Unset, it is the response's budget.
    optim: OptimizerConfig = field(default_factory=OptimizerConfig)


@dataclass
class PolicyLossConfig(Section):
    loss_mode: Annotated[str, POLICY_LOSS_REGISTRY] = "vanilla"


@dataclass
class ActorConfig(LearnerConfig):
    policy_loss: PolicyLossConfig = field(default_factory=PolicyLossConfig)
    clip_ratio: NonNegative = 0.2
    clip_ratio_low: NonNegative | None = None  # Unset, each side follows `clip_ratio`.
    clip_ratio_high: NonNegative | None = None
    clip_ratio_c: Annotated[float, Between(1)] = 3.0
    tau_pos: Positive = 1.0
    tau_neg: Positive = 1.05
    entropy_coeff: float = 0.0
    use_kl_loss: bool = False
    kl_loss_coef: NonNegative = 0.001
    kl_loss_type: Annotated[str, KL_ESTIMATORS] = "low_var_kl"
    freeze_vision_tower: bool = False
    fsdp_config: EngineConfig = field(default_factory=EngineConfig)
    global_batch_info: dict[str, Any] = field(default_factory=dict, init=False)  # For `agg_loss`, as in verl.
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)


@dataclass
class RefConfig(Section):
    fsdp_config: EngineConfig = field(default_factory=EngineConfig)  # It follows the actor's.


@dataclass
class CriticConfig(LearnerConfig):
    enable: bool | None = None  # Unset, there is a critic for `gae`.
    ppo_max_token_len_per_gpu: Count = 32768
    cliprange_value: NonNegative = 0.5
    model: dict[str, Any] | HFModelConfig = field(default_factory=lambda: defaults(HFModelConfig))
    fsdp: EngineConfig = field(default_factory=EngineConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)


@dataclass
class SamplingConfig(Section):
    n: Count = 1
    do_sample: bool = True
    temperature: NonNegative = 1.0
    top_k: Limit = -1
    top_p: Annotated[float, Between(1e-12, 1)] = 1.0


@dataclass
class MultiTurnConfig(Section):
    enable: bool = False
    function_tool_path: str | None = None
    format: Literal["hermes", "qwen3_coder"] = "hermes"
    max_assistant_turns: Count | None = None
    max_user_turns: Count | None = None
    max_parallel_calls: Count = 1
    max_tool_response_length: Count = 256  # In characters.
    tool_response_truncate_side: Literal["left", "middle", "right"] = "middle"
    tool_config_path: str | None = None


@dataclass
class AgentConfig(Section):
    default_agent_loop: AgentLoop | None = None  # For a row without `agent_name`. Unset, the tools are used.


@dataclass
class RolloutConfig(SamplingConfig):
    ignore_eos: bool = False
    seed: int = 42
    max_num_seqs: Count = 256  # How many are sampled at once on a device.
    val_kwargs: SamplingConfig = field(default_factory=lambda: SamplingConfig(temperature=0.0))
    multi_turn: MultiTurnConfig = field(default_factory=MultiTurnConfig)
    agent: AgentConfig = field(default_factory=AgentConfig)
    prompt_length: Count | None = None  # A longer prompt loses its start.
    response_length: Count | None = None  # Unset, it is `data.max_response_length`.
    max_model_len: Count | None = None  # Of a prompt and its response together.
    calculate_log_probs: bool = True
    name: str | None = None  # With `vllm`, an accelerator samples on that, if it is installed.
    vllm_on_cpu: bool = False
    gpu_memory_utilization: Annotated[float, Between(1e-3, 1)] = 0.5  # This and the next two are vLLM's.
    enforce_eager: bool = False
    free_cache_engine: bool = True


@dataclass
class ActorRolloutRefConfig(Section):
    # A model section stays plain data here: building an `HFModelConfig` loads files.
    model: dict[str, Any] = field(default_factory=lambda: defaults(HFModelConfig))
    actor: ActorConfig = field(default_factory=ActorConfig)
    rollout: RolloutConfig = field(default_factory=RolloutConfig)
    ref: RefConfig = field(default_factory=RefConfig)
    nccl_timeout: Count | None = None  # Of every collective, in seconds. Unset, it is torch's.

    def __post_init__(self) -> None:
        # Before any name is checked, and in each rank's process: a library may register an estimator or a loss.
        try:
            import_external_libs(self.model.get("external_lib") if isinstance(self.model, Mapping) else None)
        except Exception as error:
            raise ConfigError("model.external_lib", f"importing it raised {error!r}.") from error
        super().__post_init__()


@dataclass
class KLControlConfig(Section):
    type: Literal["fixed", "adaptive"] = "fixed"
    kl_coef: NonNegative = 0.001
    horizon: Count = 10000
    target_kl: Positive = 0.1


@dataclass
class RolloutCorrectionConfig(Section):
    rollout_is: Literal["token", "sequence"] | None = None
    rollout_is_threshold: Positive | str = 2.0
    rollout_is_batch_normalize: bool = False
    rollout_rs: str | None = None  # Criteria for rejection, with commas between them.
    rollout_rs_threshold: Positive | str | None = None
    bypass_mode: bool = False  # The sampler's log-probabilities serve as the old ones.
    loss_type: Literal["ppo_clip", "reinforce"] = "ppo_clip"

    def __post_init__(self) -> None:
        super().__post_init__()
        bounds(self.rollout_is_threshold, "rollout_is_threshold")
        rejection_criteria(self)
        if self.loss_type == "reinforce" and not self.bypass_mode:
            raise ConfigError("loss_type", "reinforce needs bypass_mode=true.")


@dataclass
class FilterGroupsConfig(Section):
    """DAPO's dynamic sampling: a prompt whose samples all have the same `metric` gives way to the next one."""

    enable: bool = False
    metric: str | None = "reward"  # Or any number that the reward function returns, such as `acc`.
    max_num_gen_batches: int = 0  # If above 0, a step that needs more is an error.


@dataclass
class AlgoConfig(Section):
    adv_estimator: Annotated[str, ADV_ESTIMATOR_REGISTRY] = "gae"
    gamma: Fraction = 1.0
    lam: Fraction = 1.0
    norm_adv_by_std_in_grpo: bool = True
    use_kl_in_reward: bool = False
    kl_penalty: Annotated[str, KL_ESTIMATORS] = "kl"
    kl_ctrl: KLControlConfig = field(default_factory=KLControlConfig)
    rollout_correction: RolloutCorrectionConfig = field(default_factory=RolloutCorrectionConfig)
    filter_groups: FilterGroupsConfig = field(default_factory=FilterGroupsConfig)
    custom: dict[str, Any] = field(default_factory=dict)  # For a user's estimator and loss.


@dataclass
class RewardFunction(ExternalClass):
    name: str | None = "compute_score"
    reward_kwargs: dict[str, Any] = field(default_factory=dict)


@dataclass
class RewardManagerConfig(Section):
    name: Literal["naive", "dapo"] = "naive"


@dataclass
class OverlongBuffer(Section):
    """DAPO's penalty, which grows to `penalty_factor` over the last `len` tokens that a response may have."""

    enable: bool = False
    len: Annotated[int, Between(0)] = 0
    penalty_factor: NonNegative = 1.0
    log: bool = False


@dataclass
class ManagerOptions(Section):
    overlong_buffer_cfg: OverlongBuffer = field(default_factory=OverlongBuffer)
    max_resp_len: Count | None = None  # Unset, it is the response's budget.


@dataclass
class RewardConfig(Section):
    custom_reward_function: RewardFunction = field(default_factory=RewardFunction)
    reward_manager: RewardManagerConfig = field(default_factory=RewardManagerConfig)
    reward_kwargs: ManagerOptions = field(default_factory=ManagerOptions)


@dataclass
class TrainerConfig(Section):
    project_name: str | int = "verl_examples"
    experiment_name: str | int = "gsm8k"
    default_local_dir: str = "checkpoints/${trainer.project_name}/${trainer.experiment_name}"
    logger: str | list[str] = field(default_factory=lambda: ["console"])
    total_epochs: Count = 30
    total_training_steps: Count | None = None  # The run ends here, or with its last epoch if that comes first.
    save_freq: Limit | Literal["after_each_epoch"] | None = None  # Unset, only the last step is saved.
    test_freq: Limit | Literal["after_each_epoch"] = -1
    max_ckpt_to_keep: Count | None = None
    resume_mode: Literal["auto", "disable", "resume_path"] = "auto"
    resume_from_path: str | None = None
    device: str | None = None  # Unset, it is cuda or npu where there is one, and else cpu.
    n_gpus_per_node: Count | None = None  # Unset, it is every visible accelerator, or 1 on a CPU.
    nnodes: Count = 1


@dataclass
class PPOTrainerConfig(TrainerConfig):
    use_v1: bool = True
    critic_warmup: Annotated[int, Between(0)] = 0  # The first step that updates the actor.
    val_before_train: bool = True
    val_only: bool = False
    rollout_data_dir: str | None = None
    validation_data_dir: str | None = None


@dataclass
class SFTTrainerConfig(TrainerConfig):
    project_name: str | int = "gsm8k-sft"
    experiment_name: str | int = "test"
    total_epochs: Count = 4
    seed: int = 1


@dataclass
class PPOConfig(Section):
    data: RLDataConfig = field(default_factory=RLDataConfig)
    actor_rollout_ref: ActorRolloutRefConfig = field(default_factory=ActorRolloutRefConfig)
    critic: CriticConfig = field(default_factory=lambda: CriticConfig(optim=OptimizerConfig(lr=1e-5)))
    algorithm: AlgoConfig = field(default_factory=AlgoConfig)
    reward: RewardConfig = field(default_factory=RewardConfig)
    trainer: PPOTrainerConfig = field(default_factory=PPOTrainerConfig)

    @property
    def use_critic(self) -> bool:
        return self.algorithm.adv_estimator == "gae" if self.critic.enable is None else self.critic.enable

    @property
    def response_length(self) -> int:
        return self.actor_rollout_ref.rollout.response_length or self.data.max_response_length

    def __post_init__(self) -> None:
        super().__post_init__()
        actor, rollout, batch = self.actor_rollout_ref.actor, self.actor_rollout_ref.rollout, self.data.train_batch_size
        learners = {"actor_rollout_ref.actor": actor, **({"critic": self.critic} if self.use_critic else {})}
        for key, learner in learners.items():
            learner.loss_scale_factor = learner.loss_scale_factor or self.response_length
            if batch % learner.ppo_mini_batch_size:
                problem = f"{learner.ppo_mini_batch_size} does not divide data.train_batch_size, which is {batch}."
                raise ConfigError(f"{key}.ppo_mini_batch_size", f"{problem} Both count prompts.")
        algorithm, turns, options = self.algorithm, rollout.multi_turn, self.reward.reward_kwargs
        correction, overlong = algorithm.rollout_correction, options.overlong_buffer_cfg
        corrects = correction.rollout_is or correction.rollout_rs or correction.bypass_mode
        _require_a_tokenizer(self.actor_rollout_ref.model, "actor_rollout_ref.model")
        conflicts = {
            "critic.enable: gae needs the critic. Leave this key unset, or choose another estimator.": (
                algorithm.adv_estimator == "gae" and not self.use_critic
            ),
            f"{_ROLLOUT}.temperature: training needs a temperature above 0.": (
                not rollout.temperature and not self.trainer.val_only
            ),
            f"{_ROLLOUT}.multi_turn.function_tool_path: name a Python file of tools, or set tool_config_path.": (
                turns.enable and not (turns.function_tool_path or turns.tool_config_path)
            ),
            f"{_ROLLOUT}.calculate_log_probs: rollout correction needs them. Set it to true.": (
                corrects and not rollout.calculate_log_probs
            ),
            f"{_ACTOR}.policy_loss.loss_mode: rollout_correction.loss_type=reinforce replaces it. Remove either.": (
                correction.loss_type == "reinforce" and actor.policy_loss.loss_mode != "vanilla"
            ),
            "data.gen_batch_size: only algorithm.filter_groups samples more than it trains on. Remove the key.": (
                self.data.gen_batch_size not in (None, batch) and not algorithm.filter_groups.enable
            ),
            "reward.reward_manager.name: only dapo applies overlong_buffer_cfg. Set it to dapo.": (
                overlong.enable and self.reward.reward_manager.name != "dapo"
            ),
            "reward.reward_kwargs.overlong_buffer_cfg.len: expected a number from 1 to max_resp_len.": (
                overlong.enable and not 0 < overlong.len <= (options.max_resp_len or self.response_length)
            ),
        }
        for message, holds in conflicts.items():
            if holds:
                raise ConfigError(*message.split(": ", 1))


@dataclass
class SFTConfig(Section):
    data: SFTDataConfig = field(default_factory=SFTDataConfig)
    model: dict[str, Any] = field(default_factory=lambda: defaults(HFModelConfig))
    optim: OptimizerConfig = field(default_factory=lambda: OptimizerConfig(lr=1e-3))
    engine: EngineConfig = field(default_factory=EngineConfig)
    trainer: SFTTrainerConfig = field(default_factory=SFTTrainerConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_a_tokenizer(self.model, "model")


def _require_a_tokenizer(model: Any, section: str) -> None:
    if not model.get("load_tokenizer", True):
        raise ConfigError(f"{section}.load_tokenizer", "training needs the tokenizer. Remove the key.")


# Keys that follow another one until they are set.
_ACTOR, _ROLLOUT = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"
_SHARED = ("ppo_mini_batch_size", "use_dynamic_bsz", "ppo_epochs", "shuffle", "loss_agg_mode", "loss_scale_factor")
PPO_LINKS = {
    "data.function_tool_path": f"{_ROLLOUT}.multi_turn.function_tool_path",
    "data.tool_config_path": f"{_ROLLOUT}.multi_turn.tool_config_path",
    "data.default_agent_loop": f"{_ROLLOUT}.agent.default_agent_loop",
    **{
        f"actor_rollout_ref.ref.fsdp_config.{key}": f"oc.select:{_ACTOR}.fsdp_config.{key},null"
        for key in ("dtype", "model_dtype", "mixed_precision.param_dtype")
    },
    "critic.model.path": "actor_rollout_ref.model.path",
    "critic.fsdp.dtype": f"{_ACTOR}.fsdp_config.dtype",
    **{f"critic.{key}": f"{_ACTOR}.{key}" for key in _SHARED},
}
