"""The names that a checkout of verl registers, and its features: one method for each key of `Offers`."""

import re
from typing import Any, get_args

from rlconform.adapting.blame import host_failure, located
from rlconform.backends.verl.capabilities import MODEL_ENGINE
from rlconform.backends.verl.containers import batch_operations
from rlconform.backends.verl.engines import SERVERS
from rlconform.backends.verl.jobs import MERGER
from rlconform.backends.verl.maths import VerlMaths
from rlconform.backends.verl.sync import BUCKETS
from rlconform.backends.verl.tokens import RESUMING_CLIENT
from rlconform.protocol import Unsupported
from rlconform.protocol.offers import Feature, Names, Offers, Trait
from rlconform.protocol.request import Settings
from rlconform.protocol.settings import ACTOR

NPU_PATCHES = "verl.models.transformers.npu_patch"
OPTIONS = {
    ACTOR: ("clip_ratio", "clip_ratio_low", "clip_ratio_high", "clip_ratio_c", "tau_pos", "tau_neg"),
    "algorithm": ("gamma", "lam", "norm_adv_by_std_in_grpo"),
}


class Survey:
    def __init__(self, maths: VerlMaths) -> None:
        self.stack, self.estimators, self.losses, self.modes = maths.stack, maths.estimators, maths.losses, maths.modes

    def offers(self) -> Offers:
        """A part that does not import offers no names. The cases that ask for one are told why."""
        offers: Any = {"unreachable": {}}
        for kind in (*get_args(Names), "features", "options", "traits", "lacks"):
            try:
                offers[kind] = getattr(self, kind)()
            except Exception as error:
                if host_failure(error):
                    raise
                offers["unreachable"][kind] = (
                    str(error) if isinstance(error, Unsupported) else located(error, self.stack.adapter)
                )
        return offers

    def reward_managers(self) -> list[str]:
        """Of the newer interface, if the stack has it. Of the older one, `batch` and `prime` call another signature."""
        if self.stack.has("RewardManagerBase") and self.stack.keys("v0").has("reward.reward_manager"):
            return list(self.stack.public("REWARD_MANAGER"))
        return [name for name in ("naive", "dapo") if self.stack.has(f"verl.workers.reward_manager.{name}")]

    def data_sources(self) -> list[str]:
        """The names in the function that chooses a scorer."""
        texts = (
            self.stack.code.texts.get(module, "") for module in ("verl.utils.reward_score", "verl.trainer.main_ppo")
        )
        tests = re.findall(r"data_source(?: == | in |\.startswith)(\[[^\]]*\]|[^:\n]*)", "".join(texts))
        return list(dict.fromkeys(re.findall(r"""["']([\w/.-]+)["']""", "".join(tests))))

    def sync_routes(self) -> list[str]:
        return ["colocated", "apart"] if self.stack.has("CheckpointEngineManager") else ["colocated"]

    def exporters(self) -> list[str]:
        return ["saver", "merger"] if self.stack.has(MERGER) else ["saver"]

    def tool_formats(self) -> list[str]:
        return list(self.stack.public("ToolParser")._registry) if self.stack.has("ToolParser") else []

    def features(self) -> list[Feature]:
        found: dict[Feature, bool] = {
            "inference server": self.stack.has("vLLMReplica"),
            "resumes rollouts": self.stack.has("LLMServerClient") and self.stack.has(RESUMING_CLIENT),
            "expert routing": self.stack.has("AgentLoopOutput") and self.stack.code.uses("routed_experts"),
            "distillation": self.stack.has("MultiTeacherModelManager"),
            "reward model": self.stack.has("RewardModelManager") and self.stack.keys("v0").has("reward.reward_model"),
            "agent loops": self.stack.has("TokenOutput") and self.stack.can.agent_loop,
            "sequence parallelism": self.stack.can.engine is MODEL_ENGINE and self.stack.has("verl.utils.ulysses"),
            "NPU patches": self.stack.has(NPU_PATCHES),
            "asynchronous trainer": self.stack.has("PPOTrainerColocateAsync"),
        }
        return [feature for feature in found if found[feature]]

    def options(self) -> Settings:
        from omegaconf import OmegaConf

        config = self.stack.config("v0", {})
        values = {
            name: OmegaConf.select(config, f"{section}.{name}", default=...)
            for section, names in OPTIONS.items()
            for name in names
        }
        scale = {"loss_scale_factor": None} if self.stack.keys("v0").has(f"{ACTOR}.loss_scale_factor") else {}
        return {name: value for name, value in values.items() if value is not ...} | scale

    def traits(self) -> list[Trait]:
        traits: list[Trait] = [] if self.stack.has("AgentLoopOutput") else ["no observations"]
        if not self.stack.can.importance_weights:
            traits.append("no importance weights")
        return traits

    def inference_engines(self) -> list[str]:
        return [engine for engine, server in SERVERS.items() if self.stack.has(server)]

    def engines(self) -> list[str]:
        """vLLM where it runs in a process of its own, and Megatron under the model engine."""
        on_megatron = self.stack.has("MegatronEngine") and self.stack.can.engine is MODEL_ENGINE
        return ["vllm"] * self.stack.has(BUCKETS) + ["megatron"] * on_megatron

    def batch_operations(self) -> list[str]:
        return batch_operations(self.stack.code)

    def lacks(self) -> list[str]:
        lacking = [] if self.stack.can.processors else ["qwen2_5_vl", "qwen3_5", "qwen3_5_moe"]
        return lacking if "v1" in self.stack.can.entrypoints else [*lacking, "v1"]
