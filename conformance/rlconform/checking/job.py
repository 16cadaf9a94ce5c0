"""What a launch would be, from its composed config and its rehearsal."""

from dataclasses import dataclass
from typing import Any

from rlconform.findings.faults import Fault, fits
from rlconform.protocol.rehearsal import Rehearsed
from rlconform.protocol.settings import ACTOR, MODEL, ROLLOUT
from rlconform.protocol.startup import Composed
from rlconform.scripts.launches import Launch

OWN_REWARDS = ("custom_reward_function.path", "reward_model.enable", "reward_kwargs.overlong_buffer_cfg.enable")
# The keys that are read of each job, beside those of the cases' settings and of the faults' triggers.
KEYS = [
    *(f"{ACTOR}.{key}" for key in ("use_kl_loss", "checkpoint.save_contents")),
    *(f"{ROLLOUT}.{key}" for key in ("multi_turn.enable", "agent.agent_loop_config_path")),
    *(f"{MODEL}.{key}" for key in ("path", "custom_chat_template")),
    *(f"algorithm.{key}" for key in ("use_kl_in_reward", "norm_adv_by_std_in_grpo")),
    *(f"reward.{key}" for key in OWN_REWARDS),
    "data.val_files",
    "trainer.save_freq",
]


@dataclass(frozen=True)
class Job:
    """Its properties are what a fault's `job` table may ask for."""

    launch: Launch
    composed: Composed
    rehearsed: Rehearsed

    def __getitem__(self, key: str) -> Any:
        if key == "trainer.use_v1":  # Some releases have a module for each trainer, and no key.
            return self.entrypoint == "v1"
        return self.composed["values"].get(key)

    def fact(self, name: str) -> Any:
        return self.rehearsed.get("facts", {}).get(name)

    @property
    def entrypoint(self) -> str:
        return self.composed["entrypoint"] or ""

    @property
    def trainer(self) -> str:
        return "sft" if self.entrypoint == "sft" else "rl"

    @property
    def own_module(self) -> bool:
        return self.composed["own"]

    @property
    def model_type(self) -> str | None:
        return self.rehearsed["model"]["model_type"] if self.rehearsed["model"] else None

    @property
    def fsdp(self) -> bool:
        return bool(self.fact("fsdp"))

    @property
    def micro_batches(self) -> bool:
        """Whether a replica's share of a mini-batch can have several."""
        return bool(self.fact("micro_batches"))

    @property
    def saves(self) -> bool:
        return self["trainer.save_freq"] not in (None, -1, 0)

    @property
    def saves_hf_model(self) -> bool:
        return self.saves and "hf_model" in (self[f"{ACTOR}.checkpoint.save_contents"] or ())

    @property
    def validates(self) -> bool:
        return bool(self["data.val_files"])

    @property
    def own_rewards(self) -> bool:
        """Whether they come from more than a built-in scorer."""
        return any(self[f"reward.{key}"] for key in OWN_REWARDS)

    @property
    def inexact_rewards(self) -> bool:
        """Whether float32 may round one."""
        return self.own_rewards and (not self.fact("whole_scores") or bool(self[f"reward.{OWN_REWARDS[-1]}"]))

    def meets(self, fault: Fault) -> bool:
        facts = ((getattr(self, name), wanted) for name, wanted in {"trainer": "rl", **fault.job}.items())
        return all(fits(*fact) for fact in facts) and fault.is_triggered(self.__getitem__, self.composed["changed"])
