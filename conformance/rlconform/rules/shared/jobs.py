"""A small job: rows in a file, a scripted sampler and a user's reward function, through the stack's own entrypoint."""

import json
import re
import zlib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rlconform.protocol.jobs import MARK, Job, Logged, RunJob, TrainedRow
from rlconform.protocol.request import Settings
from rlconform.protocol.tokens import Sampled, ToolSchema
from rlconform.testing import Backend, Workspace, expect, require

ACTOR, ROLLOUT, MODEL = (f"actor_rollout_ref.{name}" for name in ("actor", "rollout", "model"))
STOP, TEMPERATURE, PATIENCE = 293, 0.8, 3
SOURCES = ("one", "two", "two")
# Each prompt's two episodes. No two have one text, and their lengths differ.
TEXTS = [["a", "bcd"], ["efghi", "jk"], ["lmn", "opqr"]]

# The user's function. It notes each call, and goes on with the lines that a rule gives it.
FUNCTION = """
import json, os, numpy

{kind} compute_score(data_source, solution_str, ground_truth, extra_info=None, **options):
    call = dict(source=data_source, text=solution_str, truth=ground_truth, extra_info=extra_info, options=options)
    os.makedirs({folder!r}, exist_ok=True)
    with open(os.path.join({folder!r}, "calls.jsonl"), "a") as file:
        file.write(json.dumps(call, default=lambda value: getattr(value, "tolist", value.__repr__)()) + "\\n")
    score = len(solution_str) / 8 + int(ground_truth)
    {lines}
"""
WITH_EXTRAS = (
    'return {"score": score, "acc": len(solution_str) % 2, "letters": len(solution_str), "pred": solution_str}'
)


def score_of(prompt: int, text: str) -> float:
    """What `FUNCTION` computes."""
    return len(text) / 8 + prompt


def said(text: str) -> Sampled:
    """The fixtures' first 256 tokens are bytes. Each log-probability is exact in float32, and tells its token."""
    ids = [*text.encode(), STOP] if text else []  # A request that is aborted gives nothing.
    return {"ids": ids, "log_probs": [-4 - token / 128 for token in ids]}


def text_of(ids: list[int]) -> str:
    return bytes(token for token in ids if token < 256).decode(errors="replace")


def prompt_of(row: TrainedRow) -> int:
    marks = re.findall(MARK, text_of(row["prompt"]))
    require(marks, "a row is trained on without its prompt's text", expected="@0@ or the like", observed=row["prompt"])
    return int(marks[-1])


def stored_row(prompt: int) -> dict[str, Any]:
    return {
        "prompt": [{"role": "user", "content": f"@{prompt}@" + "?" * 2 * prompt}],
        "data_source": SOURCES[prompt % len(SOURCES)],
        "task": f"task{prompt}",
        "reward_model": {"style": "rule", "ground_truth": str(prompt)},
        "extra_info": {"index": prompt, "note": f"note{prompt}", "hints": ["x", "y"]},
    }


@dataclass(frozen=True)
class Plan:
    """Each step trains on every row. An episode is a text, or a list of turns. Equal plans are run once."""

    entrypoint: str
    config: Settings = field(default_factory=dict)
    texts: list[list[Any]] | None = field(default_factory=lambda: TEXTS)
    rows: list[dict[str, Any]] = field(default_factory=lambda: [stored_row(prompt) for prompt in range(len(TEXTS))])
    reward: str = WITH_EXTRAS
    asynchronous: bool = False
    reward_key: str = "reward.custom_reward_function.path"
    steps: int = 1
    validates: bool = False
    model: str | None = None
    tools: list[ToolSchema] | None = None
    function_tools: str | None = None
    agent_loop: str | None = None
    sync: str | None = None
    exporter: str | None = None

    def folder(self, files: Workspace) -> str:
        return files.folder(f"job-{zlib.crc32(repr(self).encode())}")

    def request(self, files: Workspace) -> RunJob:
        folder, size = self.folder(files), len(self.rows)
        function = FUNCTION.format(kind="async def" if self.asynchronous else "def", folder=folder, lines=self.reward)
        config = {
            "data.train_batch_size": size,
            "data.shuffle": False,
            "trainer.total_epochs": self.steps,
            "trainer.save_freq": 1 if self.exporter else -1,
            "trainer.test_freq": 1 if self.validates else -1,
            "trainer.val_before_train": False,
            "algorithm.adv_estimator": "grpo",
            "algorithm.use_kl_in_reward": False,
            f"{ROLLOUT}.n": 2,
            f"{ROLLOUT}.temperature": TEMPERATURE,
            f"{ACTOR}.ppo_mini_batch_size": size,
            f"{ACTOR}.entropy_coeff": 0.0,
            f"{ACTOR}.optim.lr": 0.02,  # One update moves the log-probabilities by far more than any tolerance.
            self.reward_key: files.write("reward.py", function),
        }
        own = {
            key: value.replace("$FOLDER", folder) if isinstance(value, str) else value
            for key, value in self.config.items()
        }
        episodes = self.texts and [
            [[said(turn) for turn in ([episode] if isinstance(episode, str) else episode)] for episode in group]
            for group in self.texts
        ]
        return RunJob(
            entrypoint=self.entrypoint,
            model=self.model or files.checkpoint("llama"),
            folder=folder,
            config=config | own,
            rows=self.rows,
            samples=episodes,
            tools=self.tools,
            function_tools=self.function_tools,
            agent_loop=self.agent_loop,
            sync=self.sync,
            exporter=self.exporter,
        )

    def run(self, backend: Backend, files: Workspace) -> "Record":
        return Record(self, backend.call(self.request(files), patience=PATIENCE), Path(self.folder(files)))

    def run_resumed(self, backend: Backend, files: Workspace) -> "Record":
        """It stops after one step, and is started again. The record has only the samplings of the second start."""
        plan = self.with_keys({"trainer.save_freq": 1})
        whole = plan.request(files)
        first = replace(whole, config=whole.config | {"trainer.total_training_steps": 1})
        before, after = (backend.call(request, patience=PATIENCE) for request in (first, whole))
        return Record(plan, after | {"logged": before["logged"] + after["logged"]}, Path(whole.folder))

    def run_unless_refused(self, backend: Backend, files: Workspace, cause: str) -> "Record | None":
        """None if the stack refuses it with a message that has the pattern `cause`."""
        control = Plan(self.entrypoint).request(files)
        if backend.attempt(self.request(files), control=control, cause=cause, patience=PATIENCE).refusal:
            return None
        return self.run(backend, files)

    def with_keys(self, config: Settings) -> "Plan":
        return replace(self, config=self.config | config)


@dataclass(frozen=True)
class Record:
    plan: Plan
    job: Job
    folder: Path

    @property
    def steps(self) -> list[Logged]:
        """Those that updated the actor. A job that did nothing would break no law."""
        steps = [entry for entry in self.job["logged"] if entry["rows"]]
        expect("number of steps", len(steps), self.plan.steps)
        return steps

    def rows(self, step: int = 1) -> list[TrainedRow]:
        """In an order that does not depend on the stack."""
        return sorted(self.steps[step - 1]["rows"], key=lambda row: (prompt_of(row), row["response"]))

    def metrics(self, step: int = 1) -> dict[str, float]:
        return {
            key: value
            for entry in self.job["logged"]
            if entry["step"] == step
            for key, value in entry["metrics"].items()
        }

    def reward_calls(self) -> list[dict[str, Any]]:
        return sorted(self.lines("calls.jsonl"), key=lambda call: call["text"])

    def lines(self, name: str) -> list[dict[str, Any]]:
        file = self.folder / name
        return [json.loads(line) for line in file.read_text("utf-8").splitlines()] if file.exists() else []


def each_sample(texts: list[list[str]] = TEXTS) -> list[tuple[int, str]]:
    """A prompt and a text, in the order of `Record.rows`."""
    return [(prompt, text) for prompt, group in enumerate(texts) for text in sorted(group)]
