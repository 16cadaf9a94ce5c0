"""Whole jobs, through the stack's own server, client and weight transfer."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from rlconform.laws.policies import ON_POLICY, sampler_log_probs
from rlconform.protocol.request import Settings
from rlconform.protocol.settings import ACTOR, MODEL, ROLLOUT
from rlconform.rules.rollout.jobs import check_stops, with_an_image
from rlconform.rules.shared.checkpoints import (
    experts,
    sixteen_layers,
    small_weights,
    tied,
    unlikely_placeholders,
    update,
    wide_layers,
)
from rlconform.rules.shared.engines import engine_rule
from rlconform.rules.shared.jobs import Plan, stored_row
from rlconform.rules.shared.offered import BOTH, default_trainer, with_feature
from rlconform.rules.shared.policies import FSDP2, LORA, PRELOADED
from rlconform.testing import Backend, Oracle, Workspace, cases, expect, require

VLLM_DOCS = "vLLM's `SamplingParams`, and a plain forward pass"
ONE_MEGABYTE = {f"{ROLLOUT}.checkpoint_engine.update_weights_bucket_megabytes": 1}
MERGED = LORA | {f"{MODEL}.lora.merge": True}
AWAKE = {f"{ROLLOUT}.free_cache_engine": False}
# The edits of the checkpoint, and config keys.
POLICIES: dict[str, tuple[list[Any], Settings]] = {
    "dense": ([], {}),
    "tied": ([tied], {}),
    "moe": ([experts], {}),
    "lora": ([], LORA),
    "lora-of-some-layers": ([], LORA | {f"{MODEL}.target_modules": ["v_proj", "down_proj"]}),
    "tied-lora": ([tied], LORA),
}
# Those that only a stack with an inference server has. One that never sleeps keeps its prefix cache.
SERVED: dict[str, tuple[list[Any], Settings]] = {
    "awake": ([], AWAKE),
    "tied-in-buckets": ([sixteen_layers, tied], ONE_MEGABYTE),
    "lora-in-buckets": ([], LORA | ONE_MEGABYTE | {f"{MODEL}.lora_rank": 256, f"{ACTOR}.optim.lr": 0.002}),
    "larger-than-a-bucket": ([wide_layers], ONE_MEGABYTE),
    "lora-merged": ([], MERGED),
    "lora-merged-fsdp2": ([], MERGED | FSDP2),
    "lora-awake": ([], LORA | AWAKE),
    "lora-preloaded": ([], LORA | PRELOADED),
    "lora-by-layer": ([], LORA | FSDP2 | PRELOADED | {f"{ROLLOUT}.layered_summon": True}),
    "moe-fsdp2": ([experts], FSDP2),
    "offloaded": ([], {f"{ACTOR}.fsdp_config.param_offload": True}),
}
SERVER = with_feature("inference server")


def on_vllm(entrypoint: str, model: str, config: Settings, steps: int = 1) -> Plan:
    """Each prompt fills a block of the prefix cache. The weights move even if all samples score alike."""
    rows = [stored_row(prompt) for prompt in range(3)]
    for row in rows:
        row["prompt"][0]["content"] += "?" * 9
    config = {f"{ACTOR}.entropy_coeff": 0.5, "data.max_prompt_length": 48} | config
    return Plan(entrypoint, config, texts=None, rows=rows, steps=steps, model=model, engines=["vllm"])


@engine_rule("vllm.sync", "vllm", source=ON_POLICY)
@cases(entrypoint=default_trainer, policy=("tied", "moe", "lora"))
@cases(SERVER, entrypoint=["v0"], policy=("awake", "tied-in-buckets", "lora-in-buckets", "lora-merged"))
@cases(entrypoint=BOTH, policy=POLICIES, tier="full")
@cases(SERVER, entrypoint=["v0"], policy=SERVED, tier="full")
def sync(backend: Backend, oracle: Oracle, files: Workspace, entrypoint: str, policy: str) -> None:
    """At the start and after each update, vLLM's log-probabilities are the trainer's.

    Between them lie the stack's transfer, vLLM's loaders, its sleep and its prefix cache. A fault in any of these
    leaves a sampler that writes fluent text under another policy.
    """
    edits, config = (POLICIES | SERVED)[policy]
    plan = on_vllm(entrypoint, files.checkpoint("llama", *edits, small_weights), config, steps=3)
    plan.run(backend, files).obeys(sampler_log_probs, oracle)


@engine_rule("vllm.occasions", "vllm", source=ON_POLICY)
@cases(entrypoint=BOTH, occasion=("validation", "resume"), tier="full")
def occasions(backend: Backend, oracle: Oracle, files: Workspace, entrypoint: str, occasion: str) -> None:
    """vLLM is awake, and has the trainer's weights, after a validation and after a resume.

    Each has a path of its own through the trainer.
    """
    plan = on_vllm(entrypoint, files.checkpoint("llama", small_weights), {}, steps=2)
    job = replace(plan, validates=occasion == "validation").run(backend, files, resumed=occasion == "resume")
    job.obeys(sampler_log_probs, oracle)


def narrow_defaults(folder: Path) -> None:
    update(folder / "generation_config.json", do_sample=True, top_k=2, top_p=0.2, temperature=0.1)


# vLLM's own are from after top-k and top-p. At a temperature of 1, its raw ones are those that the trainer computes.
RAW = {f"{ROLLOUT}.temperature": 1.0, f"{ROLLOUT}.logprobs_mode": "raw_logprobs"}
SAMPLINGS: dict[str, Settings] = {
    "unrestricted": {},
    "cold": {f"{ROLLOUT}.temperature": 0.1},
    "top-k": {f"{ROLLOUT}.top_k": 3},
    "top-p": {f"{ROLLOUT}.top_p": 0.3},
}
UNLIKELY = 1e-5  # Of 48 tokens, one from so thin a tail comes once in 2,000 jobs, and the samples are seeded.


@engine_rule("vllm.sampling", "vllm", source=VLLM_DOCS)
@cases(entrypoint=default_trainer, sampling=("unrestricted", "top-p"))
@cases(entrypoint=BOTH, sampling=SAMPLINGS, tier="full")
def sampling(backend: Backend, oracle: Oracle, files: Workspace, entrypoint: str, sampling: str) -> None:
    """The samples come from the distribution that the config asks for, whatever the checkpoint's own defaults are.

    Validation takes the likeliest token, and a prompt's samples for training differ.
    """
    model, config = files.checkpoint("llama", narrow_defaults), SAMPLINGS[sampling]
    raw = RAW if sampling.startswith("top") and "inference server" in backend.offers.get("features", ()) else {}
    job = on_vllm(entrypoint, model, config | raw | {"trainer.val_before_train": True}).run(backend, files)
    rows, temperature = job.rows(), job.settings["temperature"]
    validation = [{"prompt": each["context"], "response": each["ids"]} for each in job.record["samples"][:3]]
    greedy, sampled = (
        oracle.call("exports.likelier", folder=model, samples=samples, temperature=temperature)
        for samples in (validation, [{key: row[key] for key in ("prompt", "response")} for row in rows])
    )
    expect("most tokens that are likelier than one of validation", max(greedy["count"]), 0)
    count, mass = max(sampled["count"]), max(sampled["mass"])
    top_k, top_p = config.get(f"{ROLLOUT}.top_k", 304), config.get(f"{ROLLOUT}.top_p", 1 - UNLIKELY)
    require(count < top_k and mass < top_p, "a token is from outside the distribution", expected=config, observed="one")
    if sampling != "cold":
        enough = count > 2 and mass > 0.5 if sampling == "unrestricted" else count > 0
        require(enough, "only the likeliest tokens are sampled", expected="others too", observed="none")
        alike = len({tuple(row["response"]) for row in rows}) <= len(job.plan.rows)
        require(not alike, "a prompt's samples are all the same", expected="several", observed="one")


@engine_rule("vllm.stops", "vllm", source="The checkpoint's `generation_config.json`")
@cases(entrypoint=default_trainer)
@cases(entrypoint=BOTH, tier="full")
def stops(backend: Backend, oracle: Oracle, files: Workspace, entrypoint: str) -> None:
    """A sample from vLLM ends at the first of any of the checkpoint's stop ids, or else at its budget.

    Otherwise the policy is trained on what it wrote after its end.
    """
    check_stops(backend, files, entrypoint, engines=["vllm"])


@engine_rule("vllm.images", "vllm", source=ON_POLICY)
@cases(SERVER, entrypoint=default_trainer, model_type=["qwen2_5_vl"])
@cases(SERVER, entrypoint=BOTH, model_type=["qwen2_5_vl"], tier="full")
def images(backend: Backend, oracle: Oracle, files: Workspace, entrypoint: str, model_type: str) -> None:
    """vLLM sees a row's image as the trainer does, before and after an update.

    It expands the placeholders itself, and keeps what its vision tower has computed.
    """
    plan = on_vllm(
        entrypoint, files.checkpoint(model_type, small_weights, unlikely_placeholders), {f"{ACTOR}.optim.lr": 0.005}, 2
    )
    replace(plan, rows=with_an_image(model_type, 1)).run(backend, files).obeys(sampler_log_probs, oracle)
