"""The kinds of policy whose weights a sampler gets, and that are exported."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from rlconform.protocol.settings import ACTOR, MODEL, ROLLOUT
from rlconform.rules.shared.checkpoints import small_weights, tied
from rlconform.rules.shared.jobs import Plan
from rlconform.testing import Workspace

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
    "awake": ("llama", [], {f"{ROLLOUT}.free_cache_engine": False}),  # Its sampler keeps a prefix cache.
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
    model = files.checkpoint(model_type, *edits, small_weights)
    return Plan(entrypoint, config, steps=2, model=model, any_rows=True, **others)
