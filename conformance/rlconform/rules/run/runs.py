"""Short whole runs on scripted samples, through the stack's own entrypoints."""

import zlib
from dataclasses import replace
from typing import Any

from rlconform.protocol.settings import ACTOR
from rlconform.protocol.training import Step, Train, Trained
from rlconform.rules.shared.checkpoints import value_head
from rlconform.rules.shared.jobs import Plan
from rlconform.testing import Backend, Workspace, expect
from rlconform.testing.backend import Reply
from rlconform.testing.evidence import current_evidence

PROMPTS = ["1", "22", "333", "4444"]  # Two steps an epoch.
# Each prompt gets these two, rotated by its length.
RESPONSES = [[97, 98, 99, 293], [100, 293], [101, 102, 103, 104, 105, 293]]
SAMPLES = {prompt: [RESPONSES[(len(prompt) + k) % 3] for k in range(2)] for prompt in PROMPTS}
SAMPLER_LOG_PROB = -7.0
PATIENCE = 3
# Each row has its prompt as its ground truth and in its `extra_info`, so that a reward with another row's fields shows.
REWARD = """
def compute_score(solution_str, ground_truth, extra_info, **_):
    return len(solution_str) * len(ground_truth + extra_info["prompt"]) / 50
"""
OPTIMIZER = {"lr": 1e-3, "lr_warmup_steps": 2, "betas": [0.8, 0.9], "weight_decay": 0.5, "clip_grad": 12.0}


def score(prompt: str, response: list[int]) -> float:
    """What `REWARD` gives. Each id before the stop token is a letter."""
    return (len(response) - 1) * 2 * len(prompt) / 50


class Run:
    """Four steps over two epochs. Two runs with the same `name` share a folder."""

    def __init__(self, backend: Backend, files: Workspace, entrypoint: str, name: str = "", /, **config: Any) -> None:
        Plan(entrypoint).require_its_rows(backend)
        self.backend, self.files, self.entrypoint = backend, files, entrypoint
        self.model = files.checkpoint("llama")
        self.placement: dict[str, Any] = {}  # The request's `engines` and `ranks`.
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
                f"{ACTOR}.entropy_coeff": 0.0,
                "critic.model.path": files.checkpoint("llama", value_head),
                "data.shuffle": False,
                "data.seed": 1,
                "reward.custom_reward_function.path": files.write("reward.py", REWARD),
                "trainer.val_before_train": False,
            }
        self.config |= config
        self.folder = files.folder(f"{entrypoint}-{name}-{zlib.crc32(repr(self.config).encode())}")

    def request(self, **changes: Any) -> Train:
        whole = Train(
            entrypoint=self.entrypoint,
            model=self.model,
            folder=self.folder,
            config=self.config,
            samples=SAMPLES,
            log_prob=SAMPLER_LOG_PROB,
            validation=True,
        )
        return replace(whole, **self.placement, **changes)

    def attempt(self, cause: str, **changes: Any) -> Reply[Trained]:
        """The control is a plain run of the same entrypoint."""
        control = Run(self.backend, self.files, self.entrypoint).request()
        return self.backend.attempt(self.request(**changes), control=control, cause=cause, patience=PATIENCE)

    def go(self, **changes: Any) -> Trained:
        trained = self.backend.call(self.request(**changes), patience=PATIENCE)
        steps: Any = [{"number": step["step"], "updates": step["actor"]} for step in trained["steps"]]
        current_evidence().records.append(lambda: {"steps": steps})
        return trained

    def steps(self) -> list[Step]:
        return self.go()["steps"]

    def all_steps(self) -> list[Step]:
        """Of a run that another is compared with. Two runs that do nothing would agree."""
        steps = self.steps()
        expect("number of steps of a whole run", len(steps), 4)
        return steps


CRITIC = {f"critic.optim.{key}": value for key, value in (OPTIMIZER | {"lr": 2e-3, "clip_grad": 3.0}).items()}
VARIANTS: dict[str, dict[str, Any]] = {
    "rloo": {},
    "ppo": {"algorithm.adv_estimator": "gae", "algorithm.gamma": 0.9, "algorithm.lam": 0.8, **CRITIC},
    "shuffled": {"data.shuffle": True},
    "synced": {"actor_rollout_ref.ref.sync_steps": 1},
    "adaptive-kl": {"algorithm.kl_ctrl.type": "adaptive", "algorithm.kl_ctrl.horizon": 2},
}
