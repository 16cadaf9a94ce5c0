"""A key that is accepted has an effect."""

import re
from dataclasses import replace
from typing import Any

from rlconform.protocol.settings import ACTOR, MODEL, ROLLOUT
from rlconform.protocol.startup import UnreadSchemaKeys
from rlconform.rules.shared.checkpoints import small_weights, value_head
from rlconform.rules.shared.jobs import PATIENCE, TEXTS, FinishedJob, Plan
from rlconform.rules.shared.offered import BOTH, default_trainer
from rlconform.testing import Backend, Workspace, agrees, cases, expect, require, rule
from rlconform.testing.tolerances import SAME_RUN

CORRECTION = "algorithm.rollout_correction"
TWICE = {f"{ACTOR}.ppo_epochs": 2}  # The second update is off-policy.
GAE = {"algorithm.adv_estimator": "gae", "critic.ppo_mini_batch_size": len(TEXTS), "critic.optim.lr": 0.01}
SCHEDULE = {"trainer.total_epochs": 2, f"{ACTOR}.optim.lr_scheduler_type": "cosine"}
KL_IN_REWARD: dict[str, Any] = {
    "trainer.total_epochs": 2,
    "algorithm.use_kl_in_reward": True,
    "algorithm.kl_ctrl.kl_coef": 0.5,
}
KL_IN_REWARD |= {"algorithm.adv_estimator": "rloo"}  # For a group of two, GRPO keeps only a sign.
KL_LOSS = TWICE | {f"{ACTOR}.use_kl_loss": True, f"{ACTOR}.kl_loss_coef": 0.5}
WEIGHTED = {f"{CORRECTION}.rollout_is": "token"}
BYPASS = {f"{CORRECTION}.bypass_mode": True}

# Settings under which keys matter, and for each key a value that is not the one that those leave it.
CONTEXTS: list[tuple[dict[str, Any], dict[str, Any]]] = [
    (
        TWICE,
        {
            f"{ACTOR}.clip_ratio": 5.0,
            f"{ACTOR}.clip_ratio_low": 0.99,
            f"{ACTOR}.clip_ratio_high": 50.0,
            f"{ACTOR}.entropy_coeff": 0.5,
            f"{ACTOR}.loss_agg_mode": "seq-mean-token-sum",
            f"{ACTOR}.ppo_epochs": 1,
            f"{ACTOR}.ppo_mini_batch_size": 1,
            f"{ACTOR}.policy_loss.loss_mode": "gpg",
            f"{ACTOR}.grad_clip": 0.1,
            f"{ACTOR}.optim.clip_grad": 0.1,
            f"{ACTOR}.optim.lr": 0.01,
            f"{ACTOR}.optim.betas": [0.5, 0.6],
            f"{ACTOR}.optim.weight_decay": 5.0,
            f"{ACTOR}.optim.lr_warmup_steps": 2,
            f"{ACTOR}.optim.lr_warmup_steps_ratio": 1.0,
            f"{MODEL}.lora_rank": 4,
            f"{ROLLOUT}.n": 4,
            f"{ROLLOUT}.temperature": 0.5,
            "algorithm.norm_adv_by_std_in_grpo": False,
            f"{CORRECTION}.rollout_is": "token",
            f"{CORRECTION}.bypass_mode": True,
        },
    ),
    (KL_LOSS, {f"{ACTOR}.use_kl_loss": False, f"{ACTOR}.kl_loss_coef": 2.0, f"{ACTOR}.kl_loss_type": "abs"}),
    (KL_IN_REWARD, {"algorithm.kl_penalty": "mse", "algorithm.kl_ctrl.kl_coef": 0.1}),
    (SCHEDULE, {f"{ACTOR}.optim.lr_scheduler_type": "constant", f"{ACTOR}.optim.min_lr_ratio": 0.5}),
    (SCHEDULE, {f"{ACTOR}.optim.num_cycles": 0.25}),
    ({f"{ACTOR}.loss_agg_mode": "seq-mean-token-sum-norm"}, {f"{ACTOR}.loss_scale_factor": 1000}),
    (TWICE | {f"{ACTOR}.policy_loss.loss_mode": "sapo"}, {f"{ACTOR}.tau_pos": 0.01, f"{ACTOR}.tau_neg": 20.0}),
    (WEIGHTED, {f"{CORRECTION}.rollout_is_threshold": 0.1, f"{CORRECTION}.rollout_is_batch_normalize": True}),
    ({f"{CORRECTION}.rollout_rs_threshold": 0.3}, {f"{CORRECTION}.rollout_rs": "token_k2"}),
    (BYPASS, {f"{CORRECTION}.loss_type": "reinforce"}),
    ({f"{MODEL}.lora_rank": 4}, {f"{MODEL}.lora_alpha": 2, f"{MODEL}.target_modules": ["v_proj"]}),
    (GAE, {"algorithm.gamma": 0.5, "algorithm.lam": 0.5, "critic.ppo_epochs": 2, "critic.optim.lr": 0.001}),
    (GAE, {"critic.loss_agg_mode": "seq-mean-token-mean", "critic.optim.clip_grad": 0.1, "critic.grad_clip": 0.1}),
]
EFFECTS = {key: (context, value) for context, values in CONTEXTS for key, value in values.items()}
SAYS_SO = r"unused|ignored|no effect|not used|deprecated"


def _updates(job: FinishedJob) -> list[Any]:
    return [[entry["actor"], entry["critic"]] for entry in job.logged]


@rule("config.effect", source="The comment on each key in verl's config files")
@cases(entrypoint=default_trainer, key=[f"{ACTOR}.clip_ratio"])
@cases(entrypoint=BOTH, key=EFFECTS, tier="full")
def effect(backend: Backend, files: Workspace, entrypoint: str, key: str) -> None:
    """A key of the algorithm, set alone, changes a job's updates, or the stack refuses it or says that it is unused.

    A sweep over a key that is ignored gives a tidy plot of noise.
    """
    context, value = EFFECTS[key]
    clips = [f"{ACTOR}.optim.clip_grad"]
    if context is GAE:
        context = context | {"critic.model.path": files.checkpoint("llama", value_head, small_weights)}
        clips.append("critic.optim.clip_grad")
    if not key.endswith(("clip_grad", "grad_clip")):  # All gradients that are clipped have one norm.
        context = context | dict.fromkeys(clips, 1e6)
    plan = Plan(entrypoint, context, model=files.checkpoint("llama", small_weights))
    plan = replace(plan, steps=context.get("trainer.total_epochs", 1))
    name, usual, changed = key.rpartition(".")[2], plan.request(files), plan.with_keys({key: value})
    reply = backend.attempt(changed.request(files), control=usual, cause=name, patience=PATIENCE)
    if reply.refusal or any(name in line and re.search(SAYS_SO, line) for line in reply.output.splitlines()):
        return
    job = plan.run(backend, files)
    same = job.expect_all_steps() and agrees(_updates(changed.run(backend, files)), _updates(job), SAME_RUN)
    require(
        not same, f"{key}={value} changes nothing, and nothing says so", expected="other updates", observed="the same"
    )


SECTIONS = [
    *({"entrypoint": "v0", "section": name} for name in (ACTOR, ROLLOUT, MODEL, "actor_rollout_ref.ref", "critic")),
    *({"entrypoint": "v0", "section": name} for name in ("algorithm", "data", "reward", "trainer")),
    *({"entrypoint": "sft", "section": name} for name in ("data", "engine", "optim", "trainer")),
]


@rule("config.unread", source="The stack's own config files", level="should")
@cases(lambda _: SECTIONS)
def unread(backend: Backend, entrypoint: str, section: str) -> None:
    """The stack's code reads each key that its config declares, a fork's own keys too.

    Setting any other changes nothing. This goes by names in the source, and so finds only a key whose name no code has.
    A library may read it instead.
    """
    expect("keys that nothing reads", backend.call(UnreadSchemaKeys(entrypoint=entrypoint, section=section)), [])
