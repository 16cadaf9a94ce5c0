"""A small job: rows in a file, a scripted sampler and a user's reward function, through the stack's own entrypoint."""

import json
import re
import zlib
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from rlconform.protocol.jobs import MARK, Job, Logged, RunJob, updates_of
from rlconform.protocol.record import JobSettings, Record, RecordedStep, Row
from rlconform.protocol.request import Settings
from rlconform.protocol.settings import ACTOR, MODEL, ROLLOUT, job_settings
from rlconform.protocol.tokens import Sampled, ToolSchema
from rlconform.testing import Backend, Oracle, Unsupported, Workspace, expect, require
from rlconform.testing.evidence import current_evidence
from rlconform.testing.laws import Law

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
    score = len(solution_str) / 8 + int(numpy.ravel(ground_truth)[0])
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


def prompt_of(row: Row) -> int:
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
    engines: list[str] | None = None
    ranks: int = 1
    rewards: dict[str, float] | None = field(default=None, repr=False)  # By text, where they are not `score_of`'s.
    any_rows: bool = field(default=False, repr=False)  # Whether its rule asks only what holds of any batch.

    def folder(self, files: Workspace) -> str:
        return files.folder(f"job-{zlib.crc32(repr(self).encode())}")

    def config_in(self, folder: str) -> Settings:
        return {key: v.replace("$FOLDER", folder) if isinstance(v, str) else v for key, v in self.config.items()}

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
        episodes = self.texts and [
            [[said(turn) for turn in ([episode] if isinstance(episode, str) else episode)] for episode in group]
            for group in self.texts
        ]
        return RunJob(
            entrypoint=self.entrypoint,
            model=self.model or files.checkpoint("llama"),
            folder=folder,
            config=config | self.config_in(folder),
            rows=self.rows,
            samples=episodes,
            tools=self.tools,
            function_tools=self.function_tools,
            agent_loop=self.agent_loop,
            sync=self.sync,
            exporter=self.exporter,
            engines=self.engines,
            ranks=self.ranks,
        )

    def require_its_rows(self, backend: Backend) -> None:
        if "sampling" in backend.offers.get("own", ()) and not self.any_rows:
            raise Unsupported("the project has its own sampling, and the case is about the rows that it gives")

    def finished(self, backend: Backend, files: Workspace, *starts: Job) -> "FinishedJob":
        request = self.request(files)
        asked: Any = job_settings(request.config.get)  # The others depend on defaults, which only the adapter knows.
        settings: Any = {key: asked[key] for key in ("temperature", "lora", "old_policy", "rejects_tokens")}
        settings |= {"conventions": backend.conventions, "own": backend.offers.get("own", [])}
        settings["suppresses_placeholders"] = backend.has_trait("suppresses placeholders")
        return FinishedJob(self, request, starts, settings)

    def run(self, backend: Backend, files: Workspace, resumed: bool = False) -> "FinishedJob":
        """Once the rule has passed it, the job is held to every law. One that is `resumed` first stops after a step."""
        self.require_its_rows(backend)
        plan = self.with_keys({"trainer.save_freq": 1}) if resumed else self
        whole = plan.request(files)
        first = [replace(whole, config=whole.config | {"trainer.total_training_steps": 1})] if resumed else []
        job = plan.finished(backend, files, *(backend.call(each, patience=PATIENCE) for each in [*first, whole]))
        current_evidence().records.append(lambda: job.record)
        return job

    def run_unless_refused(self, backend: Backend, files: Workspace, cause: str) -> "FinishedJob | None":
        """None if the stack refuses it with a message that has the pattern `cause`."""
        self.require_its_rows(backend)
        control = Plan(self.entrypoint).request(files)
        if backend.attempt(self.request(files), control=control, cause=cause, patience=PATIENCE).refusal:
            return None
        return self.run(backend, files)

    def with_keys(self, config: Settings) -> "Plan":
        return replace(self, config=self.config | config)


@dataclass(frozen=True)
class FinishedJob:
    plan: Plan
    request: RunJob
    starts: tuple[Job, ...]  # The answer to each start of it.
    settings: JobSettings  # Those that the request and the backend's offers decide.

    @property
    def logged(self) -> list[Logged]:
        return [entry for start in self.starts for entry in start["logged"]]

    def expect_all_steps(self) -> list[Logged]:
        """Returns those that updated the actor. A job that did nothing would break no law."""
        steps = [entry for entry in self.logged if entry["rows"]]
        expect("number of steps", len(steps), self.plan.steps)
        return steps

    @cached_property
    def record(self) -> Record:
        last, steps = self.starts[-1], list[RecordedStep]()
        record = Record(settings=self.settings | last.get("settings", {}), steps=steps)
        if not self.plan.texts:
            record["settings"]["real_sampler"] = True
        if "samples" in last:
            record["samples"] = [sample for start in self.starts for sample in start["samples"]]
        for start in self.starts:
            updates = 0
            for entry in (entry for entry in start["logged"] if entry["rows"]):
                steps.append(self._step(entry))
                if self.plan.sync:
                    held = (each["weights"] for each in start["samplings"] if each["updates"] == updates)
                    steps[-1]["sampler_weights"] = list(dict.fromkeys(held))
                updates += len(entry["actor"])
        if "export" in last and steps[1:]:
            steps[1]["export"] = last["export"]
        if steps and not self.request.config.get(f"{MODEL}.trust_remote_code"):  # The oracles run no such code.
            record["model"] = steps[0]["weights"] = self.request.model
        return record

    def _step(self, entry: Logged) -> RecordedStep:
        rows, metrics = list(map(self._row, entry["rows"])), self.metrics(entry["step"])
        return {"number": entry["step"], "rows": rows, "updates": updates_of(entry), "metrics": metrics}

    def _row(self, trained: Row) -> Row:
        made_up = not any(trained["mask"]) or "sampling" in self.settings["own"]  # It may only fill the batch.
        if made_up and not re.search(MARK, text_of(trained["prompt"])):
            return trained
        prompt, text, plan = prompt_of(trained), text_of(trained["response"]), self.plan
        stored = plan.rows[prompt]
        content = stored["prompt"][-1]["content"]
        asked = content if isinstance(content, str) else content[-1]["text"]
        row = trained | {"group": prompt, "text": asked.replace("<image>", "")}
        usual = {text: score_of(prompt, text)} if plan.texts and text in plan.texts[prompt] else {}
        if text in (rewards := usual if plan.rewards is None else plan.rewards):
            row["reward"] = rewards[text]
        return row | {"images": stored["images"]} if stored.get("images") else row

    def obeys(self, law: Law, oracle: Oracle) -> None:
        """For the law that a rule is about. Where that cannot be judged, the case gets no verdict."""
        self.expect_all_steps()
        law(self.record, oracle)

    def rows(self, step: int = 1) -> list[Any]:
        """In an order that does not depend on the stack."""
        return sorted(self.expect_all_steps()[step - 1]["rows"], key=lambda row: (prompt_of(row), row["response"]))

    def metrics(self, step: int = 1) -> dict[str, float]:
        return {key: value for each in self.logged if each["step"] == step for key, value in each["metrics"].items()}

    def reward_calls(self) -> list[dict[str, Any]]:
        return sorted(self.lines("calls.jsonl"), key=lambda call: call["text"])

    def lines(self, name: str) -> list[dict[str, Any]]:
        file = Path(self.request.folder, name)
        return [json.loads(line) for line in file.read_text("utf-8").splitlines()] if file.exists() else []


def each_sample(texts: list[list[str]] = TEXTS) -> list[tuple[int, str]]:
    """A prompt and a text, in the order of `FinishedJob.rows`."""
    return [(prompt, text) for prompt, group in enumerate(texts) for text in sorted(group)]
