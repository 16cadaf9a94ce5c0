"""The plainest job of each trainer."""

from dataclasses import replace

from rlconform.protocol import Unsupported
from rlconform.protocol.settings import ACTOR
from rlconform.protocol.training import Update
from rlconform.protocol.unsupported import Obstructed
from rlconform.rules.run.runs import PATIENCE, Run
from rlconform.rules.update.experiment import Experiment, Setup
from rlconform.testing import Backend, Oracle, Workspace, cases, require, rule
from rlconform.testing.backend import Refusal

PLAIN_KEYS = (
    "data.train_batch_size",
    "actor_rollout_ref.rollout.n",
    "actor_rollout_ref.rollout.temperature",
    f"{ACTOR}.ppo_mini_batch_size",
    "reward.custom_reward_function.path",
    "trainer.val_before_train",
)


def norms_of_a_run(backend: Backend, files: Workspace, entrypoint: str) -> list[float]:
    run = Run(backend, files, entrypoint, "plainest")
    config = {key: value for key, value in run.config.items() if key in PLAIN_KEYS}
    config |= {"trainer.total_training_steps": 1, "trainer.save_freq": -1, "trainer.test_freq": -1}
    config |= {} if entrypoint == "sft" else {"algorithm.adv_estimator": "grpo"}
    steps = backend.call(replace(run.request(), config=config), patience=PATIENCE)["steps"]
    return [move["gradient"] for step in steps for move in step["actor"]]


def plain_update(backend: Backend, oracle: Oracle, files: Workspace, entrypoint: str) -> Update:
    role = "sft" if entrypoint == "sft" else "actor"
    return Experiment(backend, oracle, files, Setup(role, entrypoint, split="whole", terms="policy")).request()


def gradient_norms(backend: Backend, oracle: Oracle, files: Workspace, entrypoint: str) -> list[float]:
    """Of a whole run. One update serves where the adapter has no runs, or the stack no key for a user's reward."""
    try:
        if backend.offers.get("whole_runs"):
            return norms_of_a_run(backend, files, entrypoint)
    except Unsupported as error:
        if error.cause != "not-applicable":
            raise
    return backend.call(plain_update(backend, oracle, files, entrypoint))["gradient"][:1]


@rule("update.step", source="A trainer trains")
@cases(entrypoint=("v0", "v1", "sft"))
def step(backend: Backend, oracle: Oracle, files: Workspace, entrypoint: str) -> None:
    """A trainer gets through its plainest job, and makes an update with a gradient.

    Without that, no case about its updates, rewards, rollouts or metrics gets a verdict. So any run in which a trainer
    raises or is out of reach tries this case too.
    """
    try:
        norms = gradient_norms(backend, oracle, files, entrypoint)
    except Obstructed as obstructed:
        raise Refusal(**obstructed.raised).deviation(obstructed.advice) from None
    require(any(norms), "the trainer makes no update with a gradient", expected="a norm above 0", observed=norms)
