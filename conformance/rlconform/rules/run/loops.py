"""Whole runs: against a plain loop, against each other, and when they are interrupted."""

from statistics import fmean
from typing import Any

from rlconform.laws import policies
from rlconform.protocol.settings import ACTOR
from rlconform.protocol.training import Move, Step
from rlconform.rules.data.rows import sft_row
from rlconform.rules.run.runs import PROMPTS, SAMPLER_LOG_PROB, SAMPLES, VARIANTS, Run, score
from rlconform.rules.shared.batches import finite
from rlconform.rules.shared.jobs import PATIENCE, Plan, each_sample, text_of
from rlconform.rules.shared.offered import BOTH, default_trainer, with_feature
from rlconform.rules.shared.policies import two_steps
from rlconform.testing import Backend, Oracle, Workspace, agrees, cases, expect, require, rule
from rlconform.testing.tolerances import FLOAT32, LOG_PROBS, SAME_RUN

PLAIN_LOOP = "A plain loop over the same samples, with AdamW and the papers' formulas"
FIRST_IS_NAN = "return numpy.nan if vars(compute_score).setdefault('first', call) is call else score"
COSINE = {"lr_scheduler_type": "cosine", "min_lr_ratio": 0.2, "lr_warmup_steps": -1, "lr_warmup_steps_ratio": 0.25}
UNCLIPPED = {f"{ACTOR}.optim.clip_grad": 1000.0}  # A clipped gradient hides a wrong scale.
LOOPS: dict[str, dict[str, Any]] = {
    "rloo": {},
    "unclipped": UNCLIPPED,
    "ppo": VARIANTS["ppo"] | UNCLIPPED | {"critic.cliprange_value": 0.5},
    "epochs": {f"{ACTOR}.ppo_epochs": 2},
    "decay": {f"{ACTOR}.optim.weight_decay": 50.0},  # The decay of the few weights of the norms shows in the move.
    "no-kl": {"algorithm.use_kl_in_reward": False, **{f"{ACTOR}.optim.{key}": COSINE[key] for key in COSINE}},
    "grpo": {
        "algorithm.adv_estimator": "grpo",
        "algorithm.use_kl_in_reward": False,
        f"{ACTOR}.use_kl_loss": True,
        f"{ACTOR}.kl_loss_coef": 0.5,
        f"{ACTOR}.entropy_coeff": 0.05,
        **UNCLIPPED,
    },
    "importance": {
        "algorithm.rollout_correction.rollout_is": "token",
        "algorithm.rollout_correction.rollout_is_threshold": 1.5,
        "actor_rollout_ref.rollout.calculate_log_probs": True,
        **UNCLIPPED,
    },
}


def updates_of(steps: list[Step]) -> list[dict[str, list[Move]]]:
    return [{"actor": step["actor"], "critic": step["critic"]} for step in steps]


@rule("run.plain-loop", source=PLAIN_LOOP, methods=("advantage", "loss"))
@cases(entrypoint=("v0", "v1"), variant=LOOPS, tier="full")
def plain_loop(backend: Backend, oracle: Oracle, files: Workspace, entrypoint: str, variant: str) -> None:
    """Each update of a run has the gradient and makes the move that a plain loop does.

    This is where the parts meet: each row's own reward on its last token, the KL to a frozen policy, the groups, the
    critic, the importance weights, the schedule, the clip on the gradient and the optimizer's own settings.
    """
    check_plain_loop(backend, oracle, Run(backend, files, entrypoint, **LOOPS[variant]))


def check_plain_loop(backend: Backend, oracle: Oracle, run: Run) -> None:
    def sample(prompt: str, response: list[int]) -> dict[str, Any]:
        messages = [{"role": "user", "content": prompt}]
        ids = oracle.call("template.whole", path=run.model, vision=False, messages=messages, options={}, prompt=True)
        per_token = {"mask": [1] * len(response), "log_probs": [SAMPLER_LOG_PROB] * len(response)}
        return {"prompt": ids["ids"], "response": response, "score": score(prompt, response), **per_token}

    seen = run.steps()
    steps = [[sample(p, r) for p in prompts for r in SAMPLES[p]] for prompts in [PROMPTS[:2], PROMPTS[2:]] * 2]
    scores = [fmean(sample["score"] for sample in step) for step in steps]
    expect("mean score of each step", [step["score"] for step in seen], scores, FLOAT32)
    right = oracle.call("loop.ppo", path=run.model, steps=steps, config=run.config, conventions=backend.conventions)
    expect("updates", updates_of(seen), right, SAME_RUN)


@rule("run.plain-sft", source=PLAIN_LOOP)
@cases(entrypoint=["sft"], schedule=("constant", "cosine"), tier="full")
def plain_sft(backend: Backend, oracle: Oracle, files: Workspace, entrypoint: str, schedule: str) -> None:
    """Each update of an SFT run has the gradient and makes the move that a plain loop over its dataset's rows does.

    The mask is shifted once, somewhere between the dataset and the loss, and the schedule moves once a step.
    """
    optim = {f"optim.{key}": value for key, value in (COSINE | {"clip_grad": 1000.0}).items() if schedule == "cosine"}
    run = Run(backend, files, entrypoint, **{"data.train_batch_size": len(PROMPTS), "trainer.total_epochs": 4}, **optim)
    seen, samples = run.steps(), []
    for prompt in PROMPTS:
        reply = bytes(SAMPLES[prompt][0][:-1]).decode()
        messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]
        (item,) = backend.call(sft_row(run.model, messages, {}))
        samples.append({"prompt": item["ids"][:1], "response": item["ids"][1:], "mask": item["mask"][1:]})
    right = oracle.call(
        "loop.sft", path=run.model, steps=[samples] * 4, config=run.config, conventions=backend.conventions
    )
    expect("updates", updates_of(seen), right, SAME_RUN)


@rule("run.v0-equals-v1", source="verl offers v1 as a drop-in replacement")
@cases(algorithm=("rloo", "ppo"), tier="full")
def v0_equals_v1(backend: Backend, files: Workspace, algorithm: str) -> None:
    """The same config gives the same run through v0 and through v1.

    A fix that reaches only one of them turns `use_v1` into a hyperparameter.
    """
    v0, v1 = (Run(backend, files, entrypoint, **VARIANTS[algorithm]).all_steps() for entrypoint in ("v0", "v1"))
    expect("steps of v1, against v0", v1, v0, SAME_RUN)


@rule("run.resume", source="A checkpoint holds all that later steps depend on")
@cases(entrypoint=["sft"], variant=["sft"], stop=["epoch-end"])
@cases(entrypoint=("v0", "v1"), variant=["ppo"], stop=("mid-epoch", "epoch-end"), tier="full")
@cases(entrypoint=("v0", "v1"), variant=["shuffled"], stop=("mid-epoch", "second-epoch"), tier="full")
@cases(entrypoint=("v0", "v1"), variant=["shuffled"], stop=["epoch-end"], tier="full", held_to="should")
@cases(entrypoint=("v0", "v1"), variant=["adaptive-kl"], stop=["mid-epoch"], tier="full")
@cases(with_feature("synced reference"), entrypoint=["v0"], variant=["synced"], stop=["second-epoch"], tier="full")
@cases(entrypoint=["sft"], variant=["sft"], stop=("mid-epoch", "epoch-end"), tier="full")
def resume(backend: Backend, files: Workspace, entrypoint: str, variant: str, stop: str) -> None:
    """A run that is killed and started again takes the steps of one that was never stopped.

    That needs the optimizer's moments, the schedule, the place in the data, the critic, and the KL's reference and
    coefficient. After an epoch's end, another order of the rows still trains on each once: that is a `should`.
    """
    config, done = VARIANTS.get(variant, {}), {"mid-epoch": 1, "epoch-end": 2, "second-epoch": 3}[stop]
    if stop == "mid-epoch" and variant in ("ppo", "sft"):
        done = 3  # The first step's learning rate is 0, and the weights must have left those that the run began with.
    straight, interrupted = (Run(backend, files, entrypoint, name, **config) for name in ("", stop))
    interrupted.go(killed_after=done)
    expect("steps after resuming", interrupted.steps(), straight.all_steps()[done:], SAME_RUN)


@rule("run.resumed-reference", source="Ziegler et al., arXiv:1909.08593")
@cases(entrypoint=default_trainer, policy=["dense"])
@cases(entrypoint=("v0", "v1"), policy=("dense", "lora"), tier="full")
def resumed_reference(backend: Backend, oracle: Oracle, files: Workspace, entrypoint: str, policy: str) -> None:
    """After a resume, the policy is the trained one, and the KL is still measured against the first weights.

    Against the resumed policy, each restart sets the KL to zero, and a run that is restarted often has no anchor.
    """
    plan = two_steps(files, entrypoint, policy).with_keys({f"{ACTOR}.use_kl_loss": True})
    (job := plan.run(backend, files, resumed=True)).obeys(policies.reference_policy, oracle)
    old, first = ([row[key] for row in job.expect_all_steps()[1]["rows"]] for key in ("old_log_probs", "ref_log_probs"))
    untrained = agrees(old, first, LOG_PROBS["float32"])
    require(not untrained, "the run goes on from the first weights", expected="the trained policy", observed="those")


@rule("run.old-policy", source="Schulman et al., arXiv:1707.06347")
@cases(entrypoint=BOTH, tier="full")
def old_policy(backend: Backend, oracle: Oracle, files: Workspace, entrypoint: str) -> None:
    """Where a step makes several updates, each takes its ratio to the policy from before the first.

    Against the policy of the moment every ratio is 1, and nothing is ever clipped.
    """
    job = Plan(entrypoint, {f"{ACTOR}.ppo_mini_batch_size": 1}).run(backend, files)
    trained = [text_of(row["response"]) for row in job.rows()]
    expect("responses that are trained on", trained, [text for _, text in each_sample()])
    job.obeys(policies.old_policy, oracle)


@rule("run.failed-save", source="Disks fill up, and jobs are killed while they write")
@cases(entrypoint=("v0", "v1", "sft"), tier="full")
def failed_save(backend: Backend, files: Workspace, entrypoint: str) -> None:
    """After a save that fails, the run resumes from the checkpoint before it, even if only one is kept.

    Deleting the old one first, or naming the new one first, loses the whole run.
    """
    key = "trainer.max_ckpt_to_keep" if entrypoint == "sft" else "trainer.max_actor_ckpt_to_keep"
    run = Run(backend, files, entrypoint, "failed-save", **{key: 1})
    refusal = run.attempt("space|disk", disk_full_after=2).refusal
    require(refusal, "the failed save went unnoticed", expected="an error", observed="none")
    expect("steps after resuming", run.steps(), Run(backend, files, entrypoint).all_steps()[1:], SAME_RUN)


@rule("run.bad-step", level="should", source="One NaN in the weights reaches every later step", harm="ruins")
@cases(entrypoint=default_trainer, tier="full")
def bad_step(backend: Backend, files: Workspace, entrypoint: str) -> None:
    """One reward of NaN is refused, or costs a job at most its own step. The next update is finite.

    Otherwise the job goes on sampling from weights that are no numbers, and saves them over its last good checkpoint.
    """
    job, control = Plan(entrypoint, reward=FIRST_IS_NAN, steps=2).request(files), Plan(entrypoint).request(files)
    reply = backend.attempt(job, control=control, cause="nan|finite", patience=PATIENCE)
    if not reply.refusal:
        moves = [update["move"] for entry in reply.answer["logged"] for update in entry["actor"]]
        require(moves and finite(moves), "the weights do not survive a NaN", expected="finite moves", observed=moves)
