"""How a model is laid out over Megatron's ranks, and the options of its engine."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import reduce
from pathlib import Path

from rlconform.protocol.request import Settings
from rlconform.protocol.settings import ACTOR
from rlconform.rules.shared.checkpoints import experts, four_layers, tied

SECTIONS = {"actor": [f"{ACTOR}.megatron"], "critic": [f"{ACTOR}.megatron", "critic.megatron"], "sft": ["engine"]}


@dataclass(frozen=True)
class Layout:
    ranks: int = 1
    keys: Settings = field(default_factory=dict)  # Of the engine's section.
    edits: tuple[Callable[[Path], None], ...] = ()  # Of the checkpoint.

    def __add__(self, other: "Layout") -> "Layout":
        edits = [edit for edit in (experts, four_layers, tied) if edit in self.edits + other.edits]
        return Layout(self.ranks * other.ranks, self.keys | other.keys, tuple(edits))

    def config(self, role: str = "actor") -> Settings:
        """All roles in a worker share Megatron's process groups."""
        return {f"{section}.{key}": value for section in SECTIONS[role] for key, value in self.keys.items()}


def _transformer(**values: object) -> Settings:
    return {f"override_transformer_config.{key}": value for key, value in values.items()}


PIPELINE = {"pipeline_model_parallel_size": 2}
PARALLEL = {
    "dp": Layout(2),
    "tp": Layout(2, {"tensor_model_parallel_size": 2}),
    "pp": Layout(2, PIPELINE),
    "vpp": Layout(2, PIPELINE | {"virtual_pipeline_model_parallel_size": 2}, (four_layers,)),
    "cp": Layout(2, {"context_parallel_size": 2}),
    "ep": Layout(2, {"expert_model_parallel_size": 2}, (experts,)),
}
PAIRS = ["+".join(pair) for pair in itertools.combinations(PARALLEL, 2) if pair != ("pp", "vpp")]
PARTS = PARALLEL | {
    "dense": Layout(),
    "tied": Layout(edits=(tied,)),
    "moe": Layout(edits=(experts,)),
    "no-sp": Layout(keys={"sequence_parallel": False}),
    "whole-optimizer": Layout(keys={"use_distributed_optimizer": False}),
    "offloaded": Layout(keys={"param_offload": True, "optimizer_offload": True}),
    "recomputed": Layout(
        keys=_transformer(recompute_granularity="full", recompute_method="uniform", recompute_num_layers=1)
    ),
    "per-token-loss": Layout(keys=_transformer(calculate_per_token_loss=True)),
    "replayed": Layout(keys={"router_replay.mode": "R2"}, edits=(experts,)),
    "bucketed": Layout(keys={"pad_to_length": True, "pad_to_length_bucket": 64}),
    # A pass has several chunks, as with the default size it has from 2,049 tokens on.
    "chunked-entropy": Layout(keys={"entropy_from_logits_with_chunking": True, "entropy_from_logits_chunk_size": 16}),
    "sharded-save": Layout(keys={"dist_ckpt_optim_fully_reshardable": True}),
}


def layout_of(name: str) -> Layout:
    """Such as `tp+pp`."""
    return reduce(Layout.__add__, (PARTS[part] for part in name.split("+")))
