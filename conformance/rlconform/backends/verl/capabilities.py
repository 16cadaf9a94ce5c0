"""What a checkout of verl can do, by its code's structure and its config's defaults. `rlconform doctor` prints it."""

import ast
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from rlconform.backends.verl.source import Source
from rlconform.protocol.request import Settings


@dataclass(frozen=True)
class TrainingEngine:
    name: str
    loss_mask_dtype: str = "bool"
    rounds_batches: bool = False  # Down to what its devices divide, where another refuses them.
    clips_in_the_role: bool = False  # By `grad_clip`, and not by `optim.clip_grad`.
    single_update: Settings = field(default_factory=dict)  # The actor's keys under which it takes a request's fields.


MODEL_ENGINE = TrainingEngine("model engine")
# In a step's only update they ignore the old log-probabilities. At a rate of 0, two updates have one gradient.
LEGACY_WORKERS = TrainingEngine("legacy workers", "int64", True, True, {"ppo_epochs": 2, "optim.lr": 0.0})


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    entrypoints: dict[str, str]  # The module of each.
    engine: TrainingEngine  # That trains by default.
    agent_loop: bool  # Whether one samples by default. Otherwise an engine inside the actor's worker does.
    fsdp2: bool
    weight_sync: bool
    processors: bool
    renders_with_processor: bool
    json_lines: bool
    importance_weights: bool
    importance_lower_bound: bool
    named_rejection: bool
    critic_head_from_checkpoint: bool
    distillation_at_any_temperature: bool
    reward_mappings: bool
    saves_hf_model: bool
    detects_its_device: bool


def capabilities_of(code: Source, has: Callable[[str], bool], config: Any) -> Capabilities:
    """`has` knows a fork's own names, and `config` is the PPO trainer's with no key set."""
    entrypoints = {"v0": "verl.trainer.main_ppo", "sft": "verl.trainer.sft_trainer"}
    if "use_v1" in config.trainer or has("verl.trainer.main_ppo_sync"):
        entrypoints["v1"] = "verl.trainer.main_ppo" if "use_v1" in config.trainer else "verl.trainer.main_ppo_sync"
    legacy = has("DataParallelPPOActor") and config.trainer.get("use_legacy_worker_impl") != "disable"
    calls = (node for node in code.nodes("apply_chat_template") if isinstance(node, ast.Call))
    renders = (call for call in calls if ast.unparse(call.func).endswith("apply_chat_template"))
    fields = (node for node in code.nodes("rollout_is_threshold:") if isinstance(node, ast.AnnAssign))
    thresholds = (node.annotation for node in fields if ast.unparse(node.target) == "rollout_is_threshold")
    teacher = "_get_teacher_sampling_params"
    return Capabilities(
        entrypoints=entrypoints,
        engine=LEGACY_WORKERS if legacy else MODEL_ENGINE,
        agent_loop=config.actor_rollout_ref.rollout.get("mode") == "async",
        fsdp2=has("apply_fsdp2"),
        weight_sync=has("CheckpointEngineManager") or (has("_ROLLOUT_REGISTRY") and code.uses("rollout_mode")),
        processors=has("hf_processor"),
        renders_with_processor=any("processor" in ast.unparse(x) for c in renders for x in (c.func, *c.args[:1])),
        json_lines="v1" in entrypoints or code.uses(".jsonl", code.module_of("RLHFDataset")),  # They came before v1.
        importance_weights=code.uses("rollout_is_weights"),
        importance_lower_bound=any("str" in ast.unparse(annotation) for annotation in thresholds),
        named_rejection=code.uses("seq_mean_k1"),
        critic_head_from_checkpoint=code.uses("AutoModelForTokenClassification"),
        distillation_at_any_temperature=has("MultiTeacherModelManager") and not code.body_has(teacher, ast.Raise),
        reward_mappings=code.uses("reward_extra_info"),
        saves_hf_model=code.uses("hf_model"),
        detects_its_device=has("auto_set_device"),
    )
