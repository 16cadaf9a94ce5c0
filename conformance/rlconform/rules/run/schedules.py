"""What happens at which step of a whole run, and how often."""

from dataclasses import replace
from pathlib import Path
from statistics import fmean

from rlconform.errors import UnclearRefusal
from rlconform.protocol import NotAdapted
from rlconform.protocol.settings import ACTOR
from rlconform.rules.run.runs import PROMPTS, SAMPLES, VARIANTS, Run, score
from rlconform.rules.shared.jobs import Plan
from rlconform.rules.shared.offered import default_trainer
from rlconform.testing import Backend, Workspace, cases, expect, require, rule
from rlconform.testing.tolerances import FLOAT32

TRAINER_DOCS = "verl's trainer config"


@rule("run.schedules", source=TRAINER_DOCS)
@cases(entrypoint=("v0", "v1", "sft"), tier="full")
def schedules(backend: Backend, files: Workspace, entrypoint: str) -> None:
    """Validation and saving happen every `test_freq` and `save_freq` steps and at the last. An epoch has every row.

    The last step is the one whose weights are wanted.
    """
    config = {
        "trainer.total_epochs": 3,
        "trainer.total_training_steps": 5,
        "trainer.test_freq": 2,
        "trainer.save_freq": 3,
    }
    first = {} if entrypoint == "sft" else {"trainer.val_before_train": True, "data.shuffle": True}
    result = Run(backend, files, entrypoint, **config, **first).go()
    expect("steps", [step["step"] for step in result["steps"]], [1, 2, 3, 4, 5])
    expect("steps with a validation", result["validated"], [0, 2, 4, 5] if first else [2, 4, 5])
    expect("steps with a checkpoint", result["checkpoints"], [3, 5])
    for epoch in (0, 2) if first else ():
        expect(
            "prompts of an epoch",
            sorted(p for step in result["steps"][epoch : epoch + 2] for p in step["prompts"]),
            PROMPTS,
        )


@rule("run.one-batch", source=TRAINER_DOCS, harm="ruins")
@cases(entrypoint=default_trainer)
@cases(entrypoint=("v0", "v1"), tier="full")
def one_batch(backend: Backend, files: Workspace, entrypoint: str) -> None:
    """A dataset of one batch is trained on for one step in each epoch.

    People try a new reward on a few rows, and a run that takes no step ends as any other does.
    """
    config = {"data.train_batch_size": len(PROMPTS), "trainer.total_epochs": 1, "trainer.save_freq": -1}
    steps = Run(backend, files, entrypoint, **config).steps()
    require(steps, "a dataset of one batch trains no step", expected=1, observed=0)
    expect("number of steps", len(steps), 1)


@rule("run.no-validation", source=TRAINER_DOCS)
@cases(entrypoint=("v0", "v1", "sft"), setting=["test_freq=0"], tier="full")
@cases(entrypoint=["sft"], setting=["no-files"], tier="full")
def no_validation(backend: Backend, files: Workspace, entrypoint: str, setting: str) -> None:
    """With `test_freq=0`, or with nothing to validate on, a run goes through or is clearly refused at its start.

    It must not crash when the first validation falls due.
    """
    run = Run(
        backend,
        files,
        entrypoint,
        setting,
        **{"trainer.test_freq": 2 if setting == "no-files" else 0, "trainer.save_freq": -1},
    )
    changes = {"validation": setting != "no-files"}
    try:
        reply = run.attempt(r"test_freq|\be?val", **changes)
        refused_in_time = reply.refusal and "[an update was made]" not in reply.output
    except UnclearRefusal:
        refused_in_time = False
    if not refused_in_time:
        expect("number of steps", len(run.go(**changes)["steps"]), 4)


@rule("run.critic-warmup", source=TRAINER_DOCS)
@cases(entrypoint=("v0", "v1"), tier="full")
def critic_warmup(backend: Backend, files: Workspace, entrypoint: str) -> None:
    """Before step `critic_warmup`, only the critic is updated. Saving goes on meanwhile.

    An untrained critic's advantages are noise.
    """
    result = Run(backend, files, entrypoint, **VARIANTS["ppo"], **{"trainer.critic_warmup": 3}).go()
    counts = [[len(step["actor"]), len(step["critic"])] for step in result["steps"]]
    expect("updates of the actor and the critic", counts, [[0, 1], [0, 1], [1, 1], [1, 1]])
    expect("steps with a checkpoint", result["checkpoints"], [1, 2, 3, 4])


@rule("run.mini-batches", source=TRAINER_DOCS)
@cases(entrypoint=("v0", "v1"), tier="full")
def mini_batches(backend: Backend, files: Workspace, entrypoint: str) -> None:
    """A step makes one update for each mini-batch and PPO epoch. Batch and mini-batch sizes both count prompts.

    Counted in samples, a mini-batch is `rollout.n` times too small, and the run that much further off-policy.
    """
    sizes = {"data.train_batch_size": 4, "trainer.total_epochs": 1, f"{ACTOR}.ppo_epochs": 3}
    of_critic = {"critic.ppo_mini_batch_size": 1, "critic.ppo_epochs": 1}
    steps = Run(backend, files, entrypoint, **VARIANTS["ppo"], **sizes, **of_critic).steps()
    expect("updates of the actor and the critic", [[len(s["actor"]), len(s["critic"])] for s in steps], [[6, 4]])


@rule("run.sampling", source="verl's rollout config")
@cases(entrypoint=("v0", "v1"), tier="full")
def sampling(backend: Backend, files: Workspace, entrypoint: str) -> None:
    """Training samples as the rollout's keys say, and validation as `val_kwargs` say. It reports its samples' mean.

    With training's settings, a validation score measures something other than what its name says.
    """
    training = {"temperature": 0.8, "top_p": 0.9, "top_k": 20, "n": 2}
    validation = {"temperature": 0.3, "top_p": 0.6, "top_k": 7, "n": 3}
    keys = {**training, **{f"val_kwargs.{key}": value for key, value in {**validation, "do_sample": True}.items()}}
    config = {f"actor_rollout_ref.rollout.{key}": value for key, value in keys.items()}
    result = Run(backend, files, entrypoint, **config, **{"trainer.total_epochs": 1, "trainer.test_freq": 2}).go()

    if result["sampling"] is None:
        raise NotAdapted("the stack leaves its sampling keys to its inference engine")
    right = [{**settings, "n": settings["n"] * len(PROMPTS)} for settings in (training, validation)]
    expect("settings that the sampler got, with the number of samples", result["sampling"], right)
    mean = fmean(score(prompt, SAMPLES[prompt][0]) for prompt in PROMPTS)
    expect("validation score", result["validation_score"], mean, FLOAT32)


@rule("run.retention", source=TRAINER_DOCS)
@cases(entrypoint=("v0", "v1"), run=["straight"], tier="full")
@cases(entrypoint=("v0", "v1"), run=["resumed"], tier="full", held_to="should")
def retention(backend: Backend, files: Workspace, entrypoint: str, run: str) -> None:
    """With `max_actor_ckpt_to_keep`, the newest so many checkpoints of the actor are kept, and no other.

    One too few loses the way back, and each that is forgotten at a restart stays on the disk for good.
    """
    plan = Plan(entrypoint, {"trainer.max_actor_ckpt_to_keep": 2, "trainer.save_freq": 1}, steps=3)
    job = replace(plan, validates=run == "resumed").run(backend, files, resumed=run == "resumed")
    steps, folder = [step["step"] for step in job.expect_all_steps()], Path(job.request.folder)
    kept = [step for step in steps if any(folder.glob(f"global_step_{step}/actor/*"))]
    expect("steps whose checkpoint is kept", job.starts[-1].get("checkpoints", kept), [2, 3])


@rule("run.others-checkpoints", source="A limit on a run's checkpoints is none on another's")
@cases(entrypoint=default_trainer, tier="full")
def others_checkpoints(backend: Backend, files: Workspace, entrypoint: str) -> None:
    """A run that starts anew in another's folder deletes none of that one's checkpoints.

    They may be the only copy of a week's training, and what the new run starts from.
    """
    first = Run(backend, files, entrypoint, "shared", **{"trainer.total_training_steps": 2})
    first.go()
    anew = {"trainer.resume_mode": "disable", "trainer.total_training_steps": 4, "trainer.save_freq": 4}
    first.go(config=first.config | anew | {"trainer.max_actor_ckpt_to_keep": 1})
    kept = sorted(path.parent.name for path in Path(first.folder).glob("global_step_*/actor"))
    expect("steps whose actor is kept", kept, [f"global_step_{step}" for step in (1, 2, 4)])
