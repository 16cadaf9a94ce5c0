"""Whole jobs on Megatron: the weights that leave it, and those that come back from a checkpoint."""

from dataclasses import replace
from typing import Any

from rlconform.laws.policies import ON_POLICY, export, sampler_log_probs, sampler_weights
from rlconform.protocol.request import Settings
from rlconform.protocol.settings import ACTOR, MODEL
from rlconform.rules.export.checkpoints import FROM_PRETRAINED
from rlconform.rules.megatron.layouts import PARALLEL, Layout, layout_of
from rlconform.rules.megatron.updates import ON_MEGATRON
from rlconform.rules.run.loops import PLAIN_LOOP, check_plain_loop
from rlconform.rules.run.runs import VARIANTS, Run
from rlconform.rules.shared.checkpoints import small_weights
from rlconform.rules.shared.engines import engine_rule
from rlconform.rules.shared.jobs import Plan
from rlconform.rules.vllm.jobs import on_vllm
from rlconform.testing import Backend, Oracle, Scope, Workspace, cases, expect
from rlconform.testing.tolerances import SAME_RUN

LORA = {f"{MODEL}.lora.rank": 4, f"{MODEL}.lora.alpha": 24}
ADAPTERS: dict[str, Settings] = {"none": {}, "lora": LORA, "lora-merged": LORA | {f"{MODEL}.lora.merge": True}}
SAVES: dict[str, Settings] = {
    "as-usual": {},
    "one-kept": {"trainer.max_actor_ckpt_to_keep": 1},
}
SPREAD = ("tp", "pp", "vpp", "ep", "tied+pp", "tp+pp", "tp+ep", "pp+ep")  # No rank has all the weights.


def two_steps(files: Workspace, layout: str, adapter: str = "none", **others: Any) -> Plan:
    """Four rows, which two ranks divide, in micro-batches that two virtual stages do."""
    parts = layout_of(layout)
    passes = ("actor.ppo", "rollout.log_prob", "ref.log_prob")
    sizes = {f"actor_rollout_ref.{name}_micro_batch_size_per_gpu": 1 for name in passes}
    config = parts.config() | sizes | ADAPTERS[adapter] | {f"{MODEL}.use_remove_padding": True}
    config[f"{ACTOR}.megatron.use_remove_padding"] = True
    model = files.checkpoint("llama", *parts.edits, small_weights)
    plan = Plan("v0", config, steps=2, model=model, engines=["megatron"], ranks=parts.ranks, **others)
    return replace(plan, rows=plan.rows[:2])


@engine_rule("megatron.sync", "megatron", source=ON_POLICY, given=ON_MEGATRON)
@cases(layout=("tp+pp", "ep", "whole-optimizer"), adapter=["none"])
@cases(layout=["dense"], adapter=["lora-merged"])
@cases(layout=("dense", "tied", "moe", "dp", "cp", "offloaded", *SPREAD), adapter=["none"], tier="full")
@cases(layout=("dense", "tp", "pp"), adapter=("lora", "lora-merged"), tier="full")
def sync(backend: Backend, oracle: Oracle, files: Workspace, layout: str, adapter: str) -> None:
    """The weights that leave Megatron for the sampler give the trainer's log-probabilities.

    They are gathered from the ranks, split where Megatron has fused them, and renamed.
    """
    two_steps(files, layout, adapter, sync="colocated").run(backend, files).obeys(sampler_weights, oracle)


@engine_rule("megatron.export", "megatron", source=FROM_PRETRAINED, given=ON_MEGATRON)
@cases(exporter=["saver"], layout=["tied+pp"], adapter=["none"])
@cases(exporter=["saver"], layout=("dense", "tied", "moe", *SPREAD), adapter=["none"], tier="full")
@cases(exporter=["saver"], layout=["dense"], adapter=("lora", "lora-merged"), tier="full")
def exports(backend: Backend, oracle: Oracle, files: Workspace, exporter: str, layout: str, adapter: str) -> None:
    """What Megatron's trainer exports loads with no weight missing, and gives the log-probabilities of its policy.

    It is all that is left of a run.
    """
    two_steps(files, layout, adapter, exporter=exporter).run(backend, files).obeys(export, oracle)


def run_on(backend: Backend, files: Workspace, role: str, parts: Layout, name: str, config: Settings) -> Run:
    """Megatron's critic makes its own head."""
    if role == "critic":
        config = VARIANTS["ppo"] | {"critic.model.path": files.checkpoint("llama", *parts.edits)} | config
    run = Run(backend, files, "sft" if role == "sft" else "v0", f"megatron-{name}", **parts.config(role) | config)
    run.model, run.placement = files.checkpoint("llama", *parts.edits), {"engines": ["megatron"], "ranks": parts.ranks}
    return run


@engine_rule(
    "megatron.resume", "megatron", source="A checkpoint holds all that later steps depend on", given=ON_MEGATRON
)
@cases(role=["actor"], layout=["tp"], saved=["as-usual"])
@cases(role=["sft"], layout=["dense"], saved=["as-usual"])
@cases(
    role=["actor"], layout=("dense", "offloaded", "sharded-save", "tp+pp", *PARALLEL), saved=["as-usual"], tier="full"
)
@cases(role=("critic", "sft"), layout=("dense", "tp", "pp"), saved=["as-usual"], tier="full")
@cases(role=["actor"], layout=("dense", "pp"), saved=["one-kept"], tier="full")
def resume(backend: Backend, oracle: Oracle, files: Workspace, role: str, layout: str, saved: str) -> None:
    """A run on Megatron that is killed and started again takes the steps of one that was never stopped.

    It is in bfloat16, so that the optimizer's own weights, which are finer than the model's, have to come back too.
    """
    parts = layout_of(layout) + Layout(keys={"dtype": "bfloat16"})
    straight, interrupted = (
        run_on(backend, files, role, parts, f"{layout}-{n}", SAVES[saved]) for n in ("whole", "killed")
    )
    interrupted.go(killed_after=3)
    expect("steps after resuming", interrupted.steps(), straight.all_steps()[3:], SAME_RUN)


def _in_float32(scope: Scope) -> list[dict[str, str]]:
    return [{}] if scope.options.device == "cpu" else []


OPTIMIZERS: dict[str, Settings] = {
    "usual-betas": {f"{ACTOR}.optim.betas": [0.9, 0.999]},
    "own-betas": {},
}


@engine_rule("megatron.plain-loop", "megatron", source=PLAIN_LOOP, given=ON_MEGATRON)
@cases(_in_float32, optimizer=OPTIMIZERS, tier="full")
def plain_loop(backend: Backend, oracle: Oracle, files: Workspace, optimizer: str) -> None:
    """Each update of a run on Megatron has the gradient and makes the move that a plain loop does.

    Megatron has an optimizer and a schedule of its own, to which the stack has to hand on each key. It decays no norm,
    so that these runs have no decay.
    """
    config = OPTIMIZERS[optimizer] | {f"{ACTOR}.optim.weight_decay": 0.0}
    check_plain_loop(backend, oracle, run_on(backend, files, "actor", Layout(), optimizer, config))


@engine_rule("megatron.with-vllm", "megatron", "vllm", source=ON_POLICY, given=ON_MEGATRON)
@cases(layout=["moe"], adapter=["none"])
@cases(layout=["dense"], adapter=ADAPTERS, tier="full")
def with_vllm(backend: Backend, oracle: Oracle, files: Workspace, layout: str, adapter: str) -> None:
    """In a job that trains on Megatron and samples from vLLM, the two have one policy at every step.

    Each has its own names and its own fused matrices, and neither has those of transformers.
    """
    on_megatron = two_steps(files, layout, adapter)
    plan = on_vllm("v0", str(on_megatron.model), on_megatron.config, steps=2)
    replace(plan, engines=["megatron", "vllm"]).run(backend, files).obeys(sampler_log_probs, oracle)
