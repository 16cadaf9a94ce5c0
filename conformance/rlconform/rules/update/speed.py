"""Options that are only about speed or memory, alone and in pairs."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations
from typing import Any

from rlconform.errors import UnclearRefusal
from rlconform.rules.shared.checkpoints import scaled_logits, soft_cap
from rlconform.rules.shared.offered import default_trainer
from rlconform.rules.update.experiment import Experiment, Setup, check_gradient, check_scores
from rlconform.rules.update.gradients import PLAIN_PASS
from rlconform.testing import Backend, Oracle, Scope, Workspace, cases, expect, require, rule
from rlconform.testing.tolerances import GRADIENT

SECTIONS = {
    "actor": {
        "model": "actor_rollout_ref.model",
        "engine": "actor_rollout_ref.actor.fsdp_config",
        "role": "actor_rollout_ref.actor",
    },
    "critic": {"model": "critic.model", "engine": "critic.fsdp", "role": "critic"},
    "sft": {"model": "model", "engine": "engine", "role": "engine"},
}
# The keys of each, and the words by which a refusal names it.
OPTIONS: dict[str, tuple[dict[str, Any], str]] = {
    "packing": ({}, "remove_padding|pack"),
    "token-budget": ({}, "dynamic"),
    "fused-kernels": ({"{model}.use_fused_kernels": True}, "fused"),
    "fsdp2": ({"{role}.strategy": "fsdp2", "{engine}.strategy": "fsdp2"}, "fsdp"),
    "no-checkpointing": ({"{model}.enable_gradient_checkpointing": False}, "checkpointing"),
    "offloading": ({"{engine}.param_offload": True, "{engine}.optimizer_offload": True}, "offload"),
    "chunked-entropy": (
        {"{engine}.entropy_from_logits_with_chunking": True, "{engine}.entropy_checkpointing": True},
        "entropy",
    ),
    "bucketed-lengths": ({"{engine}.pad_to_length": True, "{engine}.pad_to_length_bucket": 32}, "pad_to_length"),
    "lora": ({"{model}.lora_rank": 4}, "lora"),
}
ONLY_FOR = {"fused-kernels": ("actor", "sft"), "chunked-entropy": ("actor",)}  # A critic has no logits.


def _pairs(scope: Scope) -> Iterator[dict[str, str]]:
    for role in SECTIONS:
        names = [name for name in OPTIONS if role in ONLY_FOR.get(name, [role])]
        entrypoint = "sft" if role == "sft" else "v0"
        for chosen in [*combinations(names, 1), *combinations(names, 2)]:
            yield {"role": role, "entrypoint": entrypoint, "model_type": "llama", "speedups": "+".join(chosen)}
    for model_type in ("qwen3_5", "qwen3_5_moe"):
        for options in ("fused-kernels", "fsdp2", "lora"):
            yield {"role": "actor", "entrypoint": "v1", "model_type": model_type, "speedups": options}


def with_options(setup: Setup, names: list[str]) -> Setup:
    keys = {key.format(**SECTIONS[setup.role]): value for name in names for key, value in OPTIONS[name][0].items()}
    layout, split = "packed" if "packing" in names else "padded", "budget" if "token-budget" in names else "whole"
    return replace(setup, layout=layout, split=split, config=keys or None)


def is_refused(experiment: Experiment, plain: Setup, cause: str) -> bool:
    """With a message that has the pattern `cause`. Any other error is a crash, and fails the case later."""
    control = Experiment(experiment.backend, experiment.oracle, experiment.files, plain).request()
    try:
        reply = experiment.backend.attempt(experiment.request(), control=control, cause=cause, crashes=["KeyError"])
    except UnclearRefusal:
        return False
    return reply.refusal is not None


@rule("update.speed-options", source=PLAIN_PASS)
@cases(role=["actor"], entrypoint=default_trainer, model_type=["llama"], speedups=["packing+fused-kernels"])
@cases(_pairs, tier="full")
def speed_options(backend: Backend, oracle: Oracle, files: Workspace, **params: Any) -> None:
    """An option for speed or memory changes no score, loss or gradient, alone or in a pair, or the pair is refused.

    People turn these on when a job no longer fits, and compare nothing. A new LoRA adapter changes no score or loss.
    """
    names = params.pop("speedups").split("+")
    plain = Setup(media="text" if params["model_type"] == "llama" else "image", **params)
    experiment = Experiment(backend, oracle, files, with_options(plain, names))
    if len(names) > 1 and is_refused(experiment, plain, "|".join(OPTIONS[name][1] for name in names)):
        return
    if plain.role != "sft":
        check_scores(experiment)
    if "lora" not in names:
        check_gradient(experiment)
        return
    seen = experiment.observe()
    require(seen["gradient"][0] > 0, "the adapter gets no gradient", expected="above 0", observed=seen["gradient"][0])
    if seen["loss"] is not None:
        right = experiment.plain_update()
        expect("reported loss", seen["loss"], right.compute(right.rows)["loss"], GRADIENT["float32"])


HEADS = {"soft-cap": soft_cap, "scaled": scaled_logits}


@rule("update.logit-transforms", source=PLAIN_PASS)
@cases(entrypoint=default_trainer, head=["soft-cap"], kernels=["plain"])
@cases(entrypoint=default_trainer, head=HEADS, kernels=("plain", "fused"), tier="full")
def logit_transforms(
    backend: Backend, oracle: Oracle, files: Workspace, entrypoint: str, head: str, kernels: str
) -> None:
    """What a model does to its logits after its head, such as Gemma's soft cap or Granite's scale, is scored too.

    Code that applies the head itself, to save memory, trains another distribution than the one that was sampled.
    """
    setup = with_options(
        Setup(entrypoint=entrypoint, edits=(HEADS[head],)), ["fused-kernels"] if kernels == "fused" else []
    )
    check_scores(Experiment(backend, oracle, files, setup))
