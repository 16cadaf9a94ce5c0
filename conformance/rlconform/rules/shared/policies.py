"""Holding a checkpoint to the policy that a trainer has: for the weights that a sampler gets, and for an export."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from rlconform.protocol import NotAdapted
from rlconform.protocol.jobs import TrainedRow
from rlconform.rules.shared.checkpoints import small_weights, tied
from rlconform.rules.shared.jobs import ACTOR, MODEL, ROLLOUT, TEMPERATURE, Plan, Record
from rlconform.testing import Backend, Oracle, Workspace, agrees, expect, require
from rlconform.testing.tolerances import LOG_PROBS

TOLERANCE = LOG_PROBS["bfloat16"]  # Weights may be handed on in it.
LORA = {f"{MODEL}.lora_rank": 4, f"{MODEL}.lora_alpha": 24}  # Neither is a default of verl's or of peft's.
FSDP2 = {f"{ACTOR}.strategy": "fsdp2", f"{ACTOR}.fsdp_config.strategy": "fsdp2"}
PRELOADED = {f"{ROLLOUT}.load_format": "safetensors"}  # The engine reads the base from the checkpoint.
# A fixture, its edits and config keys.
POLICIES: dict[str, tuple[str, list[Callable[[Path], None]], dict[str, Any]]] = {
    "dense": ("llama", [], {}),
    "tied": ("llama", [tied], {}),
    "fsdp2": ("llama", [], FSDP2),
    "tied-fsdp2": ("llama", [tied], FSDP2),
    "vision": ("qwen3_5", [], {}),
    "moe": ("qwen3_5_moe", [], {}),
    "offloaded": ("llama", [], {f"{ACTOR}.fsdp_config.param_offload": True}),
    "lora": ("llama", [], LORA),
    "lora-fsdp2": ("llama", [], LORA | FSDP2),
    "lora-of-some-layers": ("llama", [], LORA | {f"{MODEL}.target_modules": ["v_proj", "down_proj"]}),
    "lora-preloaded": ("llama", [], LORA | PRELOADED),
    "lora-by-layer": ("llama", [], LORA | FSDP2 | PRELOADED | {f"{ROLLOUT}.layered_summon": True}),
    "lora-merged": ("llama", [], LORA | {f"{MODEL}.lora.merge": True}),
    "lora-merged-fsdp2": ("llama", [], LORA | FSDP2 | {f"{MODEL}.lora.merge": True}),
}


def two_steps(files: Workspace, entrypoint: str, policy: str, **others: Any) -> Plan:
    """The second step's old log-probabilities are those of the policy after the first."""
    model_type, edits, config = POLICIES[policy]
    return Plan(entrypoint, config, steps=2, model=files.checkpoint(model_type, *edits, small_weights), **others)


def log_probs_under(backend: Backend, oracle: Oracle, folder: str | None, rows: list[TrainedRow]) -> Any:
    suppress = backend.has_trait("suppresses placeholders")
    return oracle.call("exports.log_probs", folder=folder, samples=rows, temperature=TEMPERATURE, suppress=suppress)


def expect_policy(backend: Backend, oracle: Oracle, what: str, folder: str, record: Record, step: int) -> None:
    """`folder` gives the log-probabilities with which that step began."""
    rows = record.rows(step)
    right, seen = [row["old_log_probs"] for row in rows], log_probs_under(backend, oracle, folder, rows)
    require(not isinstance(seen, str), f"{what} do not load", expected="the policy", observed=seen)
    if step > 1:
        untrained = log_probs_under(backend, oracle, record.plan.model, rows)
        if agrees(untrained, right, TOLERANCE):
            raise NotAdapted("the stack's update hardly moves the policy, so that old weights would pass for new ones")
        stale = agrees(seen, untrained, TOLERANCE)
        require(
            not stale, f"{what} are those from before the update", expected="the policy", observed="the first weights"
        )
    expect(f"log-probabilities under {what}", seen, right, TOLERANCE)
