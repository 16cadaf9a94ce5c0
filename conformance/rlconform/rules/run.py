"""Short whole runs on scripted samples, through the stack's own entrypoints."""

import zlib
from typing import Any

from rlconform.catalog import cases, rule
from rlconform.client import Backend, Oracle, Reply
from rlconform.compare import expect, require
from rlconform.rules._tolerances import SAME_RUN
from rlconform.rules.update import value_head
from rlconform.workspace import Workspace

TRAINER_DOCS = "verl's trainer config"
ACTOR = "actor_rollout_ref.actor"
PROMPTS = ["1", "22", "333", "4444"]  # Two steps an epoch.
# Each prompt gets these two, rotated by its length. A response's reward is a tenth of its number of letters.
RESPONSES = [[97, 98, 99, 293], [100, 293], [101, 102, 103, 104, 105, 293]]
SAMPLES = {prompt: [RESPONSES[(len(prompt) + k) % 3] for k in range(2)] for prompt in PROMPTS}
REWARD = "def compute_score(solution_str, **_):\n    return len(solution_str) / 10\n"
OPTIMIZER = {"lr": 1e-3, "lr_warmup_steps": 2, "betas": [0.8, 0.9], "weight_decay": 0.5, "clip_grad": 12.0}


class Run:
    """Four steps over two epochs. Two runs with the same `name` share a folder."""

    def __init__(self, backend: Backend, files: Workspace, entrypoint: str, name: str = "", /, **config: Any) -> None:
        self.backend, self.entrypoint, self.model = backend, entrypoint, files.checkpoint("llama")
        self.config: dict[str, Any] = {
            "data.train_batch_size": 2,
            "trainer.total_epochs": 2,
            "trainer.save_freq": 1,
            "trainer.test_freq": -1,
        }
        if entrypoint == "sft":
            self.config |= {f"optim.{key}": value for key, value in OPTIMIZER.items()}
        else:
            self.config |= {f"{ACTOR}.optim.{key}": value for key, value in OPTIMIZER.items()} | {
                "algorithm.adv_estimator": "rloo",
                "algorithm.use_kl_in_reward": True,
                "algorithm.kl_ctrl.kl_coef": 0.5,
                "actor_rollout_ref.rollout.n": 2,
                "actor_rollout_ref.rollout.temperature": 0.8,
                f"{ACTOR}.ppo_mini_batch_size": 2,
                "critic.model.path": files.checkpoint("llama", value_head),
                "data.shuffle": False,
                "data.seed": 1,
                "reward.custom_reward_function.path": files.write("reward.py", REWARD),
                "trainer.val_before_train": False,
            }
        self.config |= config
        self.folder = files.folder(f"{entrypoint}-{name}-{zlib.crc32(repr(self.config).encode())}")

    def attempt(self, **others: Any) -> Reply:
        request = {"entrypoint": self.entrypoint, "model": self.model, "folder": self.folder, "config": self.config}
        return self.backend.attempt("train", patience=3, samples=SAMPLES, **{"validation": True, **request, **others})

    def go(self, **others: Any) -> dict[str, Any]:
        return self.attempt(**others).accepted()

    def steps(self, **others: Any) -> list[dict[str, Any]]:
        """For each step: its number, its prompts, its score, and the size of each gradient and each move."""
        return self.go(**others)["steps"]


VARIANTS: dict[str, dict[str, Any]] = {
    "rloo": {},
    "ppo": {"algorithm.adv_estimator": "gae", "algorithm.gamma": 0.9, "algorithm.lam": 0.8, "critic.optim.lr": 1e-3},
    "shuffled": {"data.shuffle": True},
    "adaptive-kl": {"algorithm.kl_ctrl.type": "adaptive", "algorithm.kl_ctrl.horizon": 2},
}


@rule("run.plain-loop", source="A plain loop over the same samples, with AdamW and the papers' formulas")
@cases(entrypoint=("v0", "v1"), updates=("one-a-step", "epochs", "no-kl"), tier="full")
def plain_loop(backend: Backend, oracle: Oracle, files: Workspace, entrypoint: str, updates: str) -> None:
    """Each update of a run has the gradient and makes the move that a plain loop does.

    This is where the parts meet: the reward on the last token, the KL to a frozen policy, the groups, the warm-up, the
    clip on the gradient and the optimizer's own settings.
    """
    epochs = 1 + (updates == "epochs")
    changes = {"epochs": {f"{ACTOR}.ppo_epochs": 2}, "no-kl": {"algorithm.use_kl_in_reward": False}}.get(updates, {})
    run = Run(backend, files, entrypoint, **changes)
    steps = []
    seen = [update for step in run.steps() for update in step["actor"]]
    for prompts in [PROMPTS[:2], PROMPTS[2:]] * 2:
        steps.append(list[dict[str, Any]]())
        for prompt in prompts:
            messages = [{"role": "user", "content": prompt}]
            ids = oracle.call(
                "template.whole", path=run.model, vision=False, messages=messages, options={}, prompt=True
            )["ids"]
            steps[-1] += [
                {"prompt": ids, "response": r, "mask": [1] * len(r), "score": (len(r) - 1) / 10}
                for r in SAMPLES[prompt]
            ]
    settings = {
        **OPTIMIZER,
        "temperature": 0.8,
        "kl_coef": 0.5 * (updates != "no-kl"),
        "adv_estimator": "rloo",
        "mini_batch_rows": 4,
        "ppo_epochs": epochs,
    }
    expect("updates", seen, oracle.call("model.run", path=run.model, steps=steps, settings=settings), SAME_RUN)


@rule("run.v0-equals-v1", source="verl offers v1 as a drop-in replacement")
@cases(algorithm=("rloo", "ppo"), tier="full")
def v0_equals_v1(backend: Backend, files: Workspace, algorithm: str) -> None:
    """The same config gives the same run through v0 and through v1.

    A fix that reaches only one of them turns `use_v1` into a hyperparameter.
    """
    v0, v1 = (Run(backend, files, entrypoint, **VARIANTS[algorithm]).steps() for entrypoint in ("v0", "v1"))
    expect("steps of v1, against v0", v1, v0, SAME_RUN)


@rule("run.resume", source="A checkpoint holds all that later steps depend on")
@cases(entrypoint=("v0", "v1"), variant=("ppo", "shuffled"), stop=("mid-epoch", "epoch-end"), tier="full")
@cases(entrypoint=("v0", "v1"), variant=["adaptive-kl"], stop=["mid-epoch"], tier="full")
@cases(entrypoint=["sft"], variant=["sft"], stop=("mid-epoch", "epoch-end"), tier="full")
def resume(backend: Backend, files: Workspace, entrypoint: str, variant: str, stop: str) -> None:
    """A run that is killed and started again takes the steps of one that was never stopped.

    That needs the optimizer's moments, the schedule, the place in the data, the critic and the KL's coefficient.
    """
    config, done = VARIANTS.get(variant, {}), 2 if stop == "epoch-end" else 1
    straight, interrupted = (Run(backend, files, entrypoint, name, **config) for name in ("", stop))
    interrupted.go(killed_after=done)
    expect("steps after resuming", interrupted.steps(), straight.steps()[done:], SAME_RUN)


@rule("run.failed-save", source="Disks fill up, and jobs are killed while they write")
@cases(entrypoint=("v0", "v1", "sft"), tier="full")
def failed_save(backend: Backend, files: Workspace, entrypoint: str) -> None:
    """After a save that fails, the run resumes from the checkpoint before it, even if only one is kept.

    Deleting the old one first, or naming the new one first, loses the whole run.
    """
    key = "trainer.max_ckpt_to_keep" if entrypoint == "sft" else "trainer.max_actor_ckpt_to_keep"
    run = Run(backend, files, entrypoint, "failed-save", **{key: 1})
    require(
        run.attempt(disk_full_after=2).raised, "the failed save went unnoticed", expected="an error", observed="none"
    )
    expect("steps after resuming", run.steps(), Run(backend, files, entrypoint).steps()[1:], SAME_RUN)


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
    expect("steps with a validation", result["validated"], [0] * bool(first) + [2, 4, 5])
    expect("steps with a checkpoint", result["checkpoints"], [3, 5])
    for epoch in (0, 2) if first else ():
        expect(
            "prompts of an epoch",
            sorted(p for step in result["steps"][epoch : epoch + 2] for p in step["prompts"]),
            PROMPTS,
        )


@rule("run.no-validation", source=TRAINER_DOCS)
@cases(entrypoint=("v0", "v1", "sft"), setting=["test_freq=0"], tier="full")
@cases(entrypoint=["sft"], setting=["no-files"], tier="full")
def no_validation(backend: Backend, files: Workspace, entrypoint: str, setting: str) -> None:
    """With `test_freq=0`, or with nothing to validate on, a run goes through or is refused before its first step.

    It must not crash when the first validation falls due.
    """
    run = Run(
        backend,
        files,
        entrypoint,
        setting,
        **{"trainer.test_freq": 2 * (setting == "no-files"), "trainer.save_freq": -1},
    )
    reply = run.attempt(validation=setting != "no-files")
    if not reply.raised or "[an update was made]" in reply.output:
        expect("number of steps", len(reply.accepted()["steps"]), 4)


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
