"""The stages of a rehearsal, in their order."""

import copy
import logging
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlconform.adapting.blame import stack_raised
from rlconform.backends.journal import Journal
from rlconform.backends.rehearsal import checkpoint, data, keys, rewards, scores, steps, tools
from rlconform.backends.rehearsal.job import DATASET_PATH, REWARD_PATH, SPLITS, UserJob, root_cause
from rlconform.backends.rehearsal.policy import MOST_LOGITS, Policy
from rlconform.backends.rehearsal.replies import check_replies
from rlconform.backends.rehearsal.rewards import Reward
from rlconform.backends.rehearsal.rows import Row
from rlconform.backends.rehearsal.sizes import Sizes
from rlconform.backends.rehearsal.template import Template
from rlconform.backends.verl_like.checkout import model_keys
from rlconform.protocol import Unsupported
from rlconform.resources import LLAMA
from rlconform.standins import tap

BESIDE_THE_MODEL = ("tokenizer_path", "hf_config_path", "lora_adapter_path")
OTHER_PATHS = (REWARD_PATH, DATASET_PATH, *tools.TOOL_FILES, tools.LOOP_FILE, "trainer.resume_from_path")
MOST_ROWS = 8  # That the steps train on.
ROOM = 4096  # Tokens.


@dataclass
class Started:
    tokenizer: Any
    processor: Any
    datasets: list[Any]  # For training, and for validation.


@contextmanager
def _with_the_logged_cause() -> Iterator[None]:
    """A trainer may only log an episode's error, and then fail for want of episodes."""
    handle, logged = logging.Logger.handle, list[Any]()

    def keep(logger: logging.Logger, record: logging.LogRecord) -> None:
        logged.extend(record.exc_info[1:2] if record.exc_info and record.levelno >= logging.ERROR else ())
        handle(logger, record)

    try:
        with tap(logging.Logger, handle=keep):
            yield
    except Exception:
        if any(logged):
            raise logged[0] from logged[0].__cause__
        raise


class Rehearsal:
    def __init__(self, job: UserJob) -> None:
        self.job = job
        self._find_paths()
        self.folder = checkpoint.folder_of(job[job.model_key]) if job.has(job.model_key) else None
        self.surveys = data.survey_files(job)
        self.is_real = bool(self.folder and self.surveys[0] and DATASET_PATH not in job.answer["absent"])
        self.splits = self.surveys if self.is_real else data.plain_rows(job)
        self.items: dict[Row, Any] = {}  # As the dataset gives them.
        self.lengths: dict[Row, int] = {}

    def run(self) -> None:
        job, started = self.job, None
        job.answer["facts"]["stepped"] = False
        self._stand_in()
        if self.folder:
            with job.trying("file", job[job.model_key], lambda _: True):
                checkpoint.read_architecture(job, self.folder)
                checkpoint.check_tensors(job, self.folder)
        with job.trying("start", job.program.module, lambda error: stack_raised(error, job.scripts.adapter)):
            started = job.scripts.start_program(job.program, job.entrypoint, copy.deepcopy(job.config))
        data.check_counts(job, self.surveys)
        Sizes(job).check()
        keys.check_keys(job)
        template = self._read_rows(started) if started else None
        if job.is_sft:
            return self._rehearse_sft(template) if template else None
        if started:
            keys.look_up_names(job)
        reward = self._try_reward(template if self.folder else None)
        if template and self._can_take_steps():
            self._rehearse_rl(template, reward)
        if reward:
            scores.check_scores(job, reward, self._rows(self.surveys[0]))
        return None

    def _has_a_critic(self) -> bool:
        return self.job["algorithm.adv_estimator"] == "gae" or bool(self.job["critic.enable"])

    def _find_paths(self) -> None:
        job = self.job
        named = [job.model_key, *model_keys(job.entrypoint, dict.fromkeys(BESIDE_THE_MODEL)), *SPLITS, *OTHER_PATHS]
        if self._has_a_critic():
            named.append("critic.model.path")
        for key in named:
            paths = (path for path in job.paths(key) if not path.startswith("pkg://"))
            if absent := [path for path in paths if not (path and checkpoint.folder_of(path.removeprefix("file://")))]:
                job.answer["absent"][key] = absent

    def _stand_in(self) -> None:
        """For the start, which sees the job's own sizes."""
        job, absent = self.job, self.job.answer["absent"]
        job.set({key: None for key in absent if key not in SPLITS})
        if not self.folder:
            job.set(model_keys(job.entrypoint, {"path": LLAMA, "tokenizer_path": None, "hf_config_path": None}))
        if not job.is_sft and (not self.folder or "critic.model.path" in absent):
            job.set({"critic.model.path": job[job.model_key] if self.folder else LLAMA})
        if not self.is_real:
            job.set({DATASET_PATH: None})
        data.use_rows(job, self.splits, max(job.size(f"data.{key}_batch_size") for key in ("train", "gen", "val")))
        job.set({"data.train_max_samples": -1, "data.val_max_samples": -1, "data.filter_overlong_prompts": False})
        job.set(model_keys(job.entrypoint, {"use_shm": False}) | {"data.use_shm": False})
        if not job.is_sft:  # The lengths are reported, whatever the stack would do about them.
            job.set({"data.truncation": "left"})

    def _rows(self, surveys: list[Any]) -> list[Row]:
        return [row for survey in surveys for row in survey.rows]

    def _as_seen(self, row: Row) -> Row:
        """A dataset of the user's may make its columns anew."""
        return Row(row.file, row.index, self.items[row]) if self.job[DATASET_PATH] and row in self.items else row

    def _read_rows(self, started: Started) -> Template:
        job = self.job
        template = Template(job, started.tokenizer, started.processor, tools.declared_tools(job) if self.folder else [])
        for dataset, split in zip(started.datasets, self.splits, strict=False):
            for index, row in zip(range(len(dataset or ())), self._rows(split), strict=False):
                with job.trying("row", str(row), lambda _: self.is_real):
                    self.items[row] = dataset[index]
        for row, item in self.items.items():
            with job.trying("template", str(row), lambda _: self.is_real):
                prompt = template.encode(template.render(item["raw_prompt"])) if "raw_prompt" in item else ()
                self.lengths[row] = len(item["input_ids"] if job.is_sft and "input_ids" in item else prompt)
        if self.is_real and not job[DATASET_PATH]:
            data.check_lengths(job, self.surveys, template)
        return template

    def _try_reward(self, template: Template | None) -> Reward | None:
        """On this thread. None if the function is absent, or if another caller may give it other arguments."""
        job, function = self.job, None
        elsewhere = job["reward.reward_model.enable"] or job["reward_model.enable"]
        elsewhere = elsewhere or job["reward.reward_manager.name"] not in (None, "naive", "dapo")
        if REWARD_PATH in job.answer["absent"] or (not job[REWARD_PATH] and (elsewhere or self._has_own_code())):
            return None
        with job.trying("reward function", job[REWARD_PATH] or "", lambda _: True):
            function = job.scripts.reward_function(job.config)
        if function is None or elsewhere:
            return None
        surveys = list({survey.file: survey for split in self.surveys[::-1] for survey in split}.values())[::-1]
        firsts = [row for survey in surveys for row in survey.rows if row.index in survey.firsts.values()]
        rows = rewards.rows_to_try(self._rows(surveys), firsts)
        if job[DATASET_PATH]:
            rows = [self._as_seen(row) for row in rows if row in self.items]
        reward = Reward(job, function, rows, template)
        if not self._has_own_code():
            reward.try_alone()
        return reward

    def _has_own_code(self) -> bool:
        return self.job.program.own or bool(self.job[tools.LOOP_FILE])

    def _can_take_steps(self) -> bool:
        answer = self.job.answer
        if any(each["stage"] != "reward" for each in answer["setbacks"]) or answer["unknown_names"]:
            return False
        if tools.LOOP_FILE in answer["absent"]:
            self.job.skip("The steps: its agent loops are not here.")
        elif not self.lengths:
            self.job.skip("The steps: it reads no dataset.")
        return bool(self.lengths) and tools.LOOP_FILE not in answer["absent"]

    def _shrink(self, template: Template, rows: list[Row], others: list[Row]) -> Path | None:
        """The tiny model. None if even that would take too much memory."""
        job, longest = self.job, max(self.lengths[row] for row in rows)
        if longest * len(template.tokenizer) > MOST_LOGITS:
            job.skip(f"The steps: the logits of a prompt of {longest:,} tokens take too much memory.")
            return None
        model = checkpoint.tiny_model(job, self.folder, template.tokenizer) if self.folder else Path(LLAMA)
        batch, total = -(-len(rows) // steps.STEPS), job.answer["facts"].get("training_rows") or 0
        job.answer["facts"]["one_batch"] = one_batch = 0 < total < steps.STEPS * job.size("data.train_batch_size")
        batch = len(rows) if one_batch else batch
        try:
            steps.shrink(job, model, batch, one_batch)
        except Unsupported as error:
            job.skip(f"The steps: {error}.")
            return None
        if self.folder and self._has_a_critic() and job["critic.model.path"] != job[job.model_key]:
            job.set({"critic.model.path": str(checkpoint.tiny_model(job, self.folder, template.tokenizer, "critic"))})
        data.use_rows(job, self.splits, batch * (1 if one_batch else steps.STEPS), rows + others)
        # The lengths have findings of their own, and images and tools may add to those that are known.
        if not job.is_sft:
            job.set({"data.max_prompt_length": max(job.size("data.max_prompt_length"), longest + ROOM)})
        return model

    def _chosen(self, split: int, count: int) -> list[Row]:
        """The shortest of each data source, and more up to `count`. No two ask the same."""
        key = data.messages_key(self.job)
        rows = sorted(
            (row for row in self._rows(self.splits[split]) if row in self.lengths), key=self.lengths.__getitem__
        )
        rows = [row for row in rows if self._as_seen(row).question(key)] or rows
        distinct = list({self._as_seen(row).question(key): row for row in reversed(rows)}.values())
        distinct.sort(key=self.lengths.__getitem__)
        chosen = list({str(row.source): row for row in reversed(distinct)}.values())
        chosen += [row for row in distinct if row not in chosen][
            : max(count, len(chosen) + len(chosen) % 2) - len(chosen)
        ]
        return chosen[:MOST_ROWS]

    def _take_steps(self, journal: Journal, reward: Reward | None = None) -> bool:
        job, failures = self.job, len(self.job.answer["setbacks"])
        with job.trying("step", job.program.module, self._is_the_jobs_own), journal, _with_the_logged_cause():
            job.scripts.run_program(job.program, job.entrypoint, copy.deepcopy(job.config), journal)
            if not journal.update_count:
                effect = "It ends without an error. An epoch has one batch." if len(journal.logged) < 3 else "It ends."
                job.report(False, "The shrunk job makes no update", effect)
            job.answer["facts"]["stepped"] = bool(journal.update_count)
            return bool(journal.update_count)
        if reward and reward.errors:  # That has been the cause.
            del job.answer["setbacks"][failures:]
        elif (
            job.answer["setbacks"][failures:] and not self.is_real and not job.scripts.is_the_usual_trainer(job.program)
        ):
            job.skip(f"The steps, which may need the job's own rows: {job.answer['setbacks'].pop()['error']}")
        return False

    def _is_the_jobs_own(self, error: BaseException) -> bool:
        """As against one that the tiny model or a stand-in may cause."""
        job, cause = self.job, root_cause(error)
        if isinstance(cause, TypeError) and any(
            f"argument '{key.rpartition('.')[2]}'" in str(cause) for key in job.given
        ):
            return True
        modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(cause.__traceback__)]
        in_a_model = any(".models." in name or name.startswith("transformers_modules") for name in modules)
        usual = job.scripts.is_the_usual_trainer(job.program) and not self._has_own_code()
        only_shrunk = self.is_real and usual and not job.has_other_changes
        return (
            only_shrunk and stack_raised(error, job.scripts.adapter) and not (in_a_model or type(cause) is RuntimeError)
        )

    def _rehearse_sft(self, template: Template) -> None:
        job, rows = self.job, self._rows(self.splits[0])
        items = {row: self.items[row] for row in rows if "loss_mask" in self.items.get(row, ())}
        trains = not (self.is_real and items) or check_replies(job, template, items)
        if trains and self._can_take_steps():
            chosen = self._chosen(0, 2 * steps.STEPS)
            if self._shrink(template, chosen, []):
                self._take_steps(Journal(None, None))

    def _rehearse_rl(self, template: Template, reward: Reward | None) -> None:
        job = self.job
        rows, others = self._chosen(0, max(2 * steps.STEPS, len(template.tools))), self._chosen(1, 1)
        if not (model := self._shrink(template, rows, others)):
            return
        has_scorer = REWARD_PATH not in job.answer["absent"] and not any(job[key] for key in steps.NOT_SERVED)
        scoring = reward if self.is_real and has_scorer else None
        if not self.is_real or not has_scorer:
            scoring = Reward(job, rewards.stand_in, [], template)
        if not has_scorer:
            job.set({"reward.reward_manager.name": "naive"})
        if scoring:
            name = "compute_score_async" if scoring.is_async else "compute_score"
            job.set({REWARD_PATH: str(Path(__file__).with_name("reward_file.py")), REWARD_PATH[:-4] + "name": name})
        if not scoring or (scoring is reward and not (reward.alone and all(each.tells_apart for each in reward.alone))):
            job.set({"algorithm.filter_groups.enable": False})  # It might never fill a batch.
        questions = {seen: seen.question(data.messages_key(job)) for seen in map(self._as_seen, rows + others)}
        responses = (scoring or Reward(job, rewards.stand_in, [], template)).responses
        policy = Policy(template, questions, responses, checkpoint.stop_ids(model, template.tokenizer))
        with tap(Reward, current=scoring, create=True):
            if not self._take_steps(policy, scoring):
                return
        job.answer["record"] = record = steps.record_of(job, policy, scoring, model)
        if not self.is_real:
            return
        tools.check_tools(job, policy, list(questions), str(model))
        trained = [row for step in record["steps"] for row in step["rows"]]
        shortest, limit = min((len(row["prompt"]) for row in trained), default=0), job.size("data.max_prompt_length")
        if max(self.lengths.values()) <= limit < shortest:
            title = f"With its images and tools, even a short prompt has {shortest:,} tokens"
            job.report(False, title, "It is cut or left out, or stops the job.", "Raise data.max_prompt_length.")
        if (
            not (scoring and (scoring.paid or scoring.errors))
            and len({sum(row.get("scores", ())) for row in trained}) == 1
        ):
            title, effect = "Right and wrong answers get one score in the batch", "No sample is better than another."
            job.report(bool(job.request.answer), title, effect, scores.NAME_THE_FORM)
        if best := max(trained, key=lambda row: (0 in row["mask"], sum(row.get("scores", ()))), default=None):
            where, ids = str(policy.row_of(best["prompt"]) or rows[0]), best["prompt"] + best["response"]
            job.answer["episode"] = template.shown(where, ids, best["mask"], sum(best.get("scores", ())))
