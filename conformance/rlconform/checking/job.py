"""What a launch would be, from its composed config."""

from dataclasses import dataclass
from typing import Any

from rlconform.findings.faults import Fault
from rlconform.protocol.rehearsal import Rehearsed
from rlconform.protocol.settings import ACTOR, MODEL, ROLLOUT
from rlconform.protocol.startup import Composed
from rlconform.scripts.launches import Launch

MEGATRON_SIZES = [f"{ACTOR}.megatron.{kind}_parallel_size" for kind in ("tensor_model", "pipeline_model", "context")]
SEQUENCE_SIZES = [f"{ACTOR}{section}.ulysses_sequence_parallel_size" for section in ("", ".fsdp_config")]
ROLLOUT_SIZES = [f"{ROLLOUT}.{kind}_parallel_size" for kind in ("tensor_model", "data", "pipeline_model")]
# The keys that are read of each job, beside those of the cases' settings and of the faults' triggers.
KEYS = [
    *MEGATRON_SIZES,
    *SEQUENCE_SIZES,
    *ROLLOUT_SIZES,
    *(f"{ACTOR}.{key}" for key in ("strategy", "use_dynamic_bsz", "use_kl_loss", "checkpoint.save_contents")),
    *(f"{ACTOR}.ppo_{key}" for key in ("mini_batch_size", "micro_batch_size_per_gpu", "max_token_len_per_gpu")),
    *(f"{ROLLOUT}.{key}" for key in ("n", "name", "multi_turn.enable", "disaggregation.enabled")),
    *(f"{ROLLOUT}.log_prob_{key}" for key in ("micro_batch_size_per_gpu", "use_dynamic_bsz")),
    *(f"{MODEL}.{key}" for key in ("path", "use_remove_padding", "trust_remote_code")),
    *(f"data.{key}" for key in ("train_batch_size", "max_prompt_length", "max_response_length", "val_files")),
    *(f"data.{key}" for key in ("filter_overlong_prompts", "max_length", "max_token_len_per_gpu", "use_dynamic_bsz")),
    *(f"trainer.{key}" for key in ("nnodes", "n_gpus_per_node", "save_freq")),
    *(f"algorithm.{key}" for key in ("use_kl_in_reward", "norm_adv_by_std_in_grpo")),
    "actor_rollout_ref.hybrid_engine",
    "engine.strategy",
    "engine.ulysses_sequence_parallel_size",
    "reward.custom_reward_function.path",
    "reward.reward_model.enable",
    "reward.reward_kwargs.overlong_buffer_cfg.enable",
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

    def size(self, key: str) -> int:
        """1 if the stack has no such key."""
        return self[key] if isinstance(self[key], int) and self[key] > 0 else 1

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
    def strategy(self) -> str:
        return self["engine.strategy" if self.trainer == "sft" else f"{ACTOR}.strategy"] or "fsdp"

    @property
    def fsdp(self) -> bool:
        return self.strategy in ("fsdp", "fsdp2")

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
        keys = ("custom_reward_function.path", "reward_model.enable", "reward_kwargs.overlong_buffer_cfg.enable")
        return any(self[f"reward.{key}"] for key in keys)

    @property
    def devices(self) -> int:
        return self.size("trainer.nnodes") * self.size("trainer.n_gpus_per_node")

    @property
    def parallel_sizes(self) -> dict[str, int]:
        """The keys whose product is the number of devices that share a sample."""
        if self.strategy == "megatron":
            return {key: self.size(key) for key in MEGATRON_SIZES}
        return {max(SEQUENCE_SIZES, key=self.size): max(map(self.size, SEQUENCE_SIZES))}

    @property
    def replicas(self) -> int:
        """Of the trained model."""
        replicas = self.devices
        for size in self.parallel_sizes.values():
            replicas //= size
        return max(replicas, 1)

    @property
    def mini_batch(self) -> int:
        """In samples."""
        return self.size(f"{ACTOR}.ppo_mini_batch_size") * self.size(f"{ROLLOUT}.n")

    @property
    def longest_sample(self) -> int:
        return self.size("data.max_prompt_length") + self.size("data.max_response_length")

    @property
    def token_budget(self) -> int:
        sharing = self.size(MEGATRON_SIZES[-1]) if self.strategy == "megatron" else max(map(self.size, SEQUENCE_SIZES))
        return self.size(f"{ACTOR}.ppo_max_token_len_per_gpu") * sharing

    @property
    def micro_batches(self) -> bool:
        """Whether a replica's share of a mini-batch can have several."""
        share = self.mini_batch // self.replicas
        if self[f"{ACTOR}.use_dynamic_bsz"]:
            return share * self.longest_sample > self.token_budget
        return share > self.size(f"{ACTOR}.ppo_micro_batch_size_per_gpu")

    def meets(self, fault: Fault) -> bool:
        facts = ((getattr(self, name), wanted) for name, wanted in {"trainer": "rl", **fault.job}.items())
        return all(_is(*fact) for fact in facts) and all(
            key in self.composed["changed"] if wanted == "*" else _is(self[key], wanted)
            for key, wanted in fault.trigger.items()
        )


def _is(value: Any, wanted: Any) -> bool:
    """A switch that the stack lacks is off."""
    if isinstance(wanted, bool):
        return bool(value) == wanted
    return value in wanted if isinstance(wanted, list) else value == wanted
