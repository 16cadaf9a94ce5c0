"""What the job's reward pays for right and wrong answers, on the thread where the stack calls it."""

import asyncio
import inspect
import math
import socket
import sys
import time
from collections.abc import Callable, Generator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, ClassVar

from rlconform.adapting.blame import host_failure
from rlconform.backends.rehearsal.job import UserJob
from rlconform.backends.rehearsal.rows import Row
from rlconform.backends.rehearsal.template import CLOSING, OPENING, Template

SLOT, THOUGHT, NO_ANSWER = "{answer}", f"{OPENING}\nLet me see.\n{CLOSING}\n", "I do not know."
ANSWERS = [r"\boxed{{answer}}", "#### {answer}", "Answer: {answer}", "<answer>{answer}</answer>", "{answer}"]
ANSWERS += [r"<answer>\boxed{{answer}}</answer>"]
FORMS = [*ANSWERS, *(THOUGHT + form for form in ANSWERS)]
ALL_AT_ONCE = f"{THOUGHT}<answer>{SLOT}</answer>\n\\boxed{{{SLOT}}}\n#### {SLOT}\nAnswer: {SLOT}"
NEXT_LETTER = str.maketrans("0123456789ABCDEFGHaeiouy", "2345678912BCDABCDAeiouya")
ROWS_PER_SOURCE, SECONDS = 3, 10

ASKED_FOR_A_SERVICE: list[str] = []  # A reward may swallow the error.


def _note_services(event: str, arguments: Any) -> None:
    if event == "socket.getaddrinfo" or (
        event == "socket.__new__" and arguments[1] in (socket.AF_INET, socket.AF_INET6)
    ):
        ASKED_FOR_A_SERVICE.append(event)


sys.addaudithook(_note_services)


def answers(truth: Any) -> tuple[str, str]:
    """A right one, and a wrong one of the same length."""
    while isinstance(truth, dict | list) and truth:
        values = truth if isinstance(truth, list) else [truth.get("target", truth.get("answer")), *truth.values()]
        truth = next((value for value in values if value is not None), "")
    right = str(truth)
    return right, right.translate(NEXT_LETTER) if right != right.translate(NEXT_LETTER) else "7" * max(len(right), 1)


def score_in(result: Any) -> float:
    score = result["score"] if isinstance(result, Mapping) else result
    if isinstance(score, str) or not hasattr(score, "__float__") or not math.isfinite(score):
        raise TypeError(f"the reward is {score!r:.100}, and no number")
    return float(score)


@dataclass
class Trial:
    """What a row's answers earned."""

    row: Row
    form: str = ALL_AT_ONCE
    right: float = -math.inf
    wrong: float = -math.inf
    earned: dict[str, float] = field(default_factory=dict)  # By form, for the right answer.
    empty: float = -math.inf  # With nothing in the answer's place.
    on_one_line: float = -math.inf  # The most with a thought that has no line break.
    unreachable: float = -math.inf  # The most for a response that cannot get to the reward as it is written.
    errors: list[BaseException] = field(default_factory=list)
    needs_a_service: bool = False

    @property
    def tells_apart(self) -> bool:
        return self.right > self.wrong


class Reward:
    current: ClassVar["Reward"]  # For the file that the stack loads.

    def __init__(self, job: UserJob, function: Callable[..., Any], rows: list[Row], template: Template | None) -> None:
        self.job, self.function, self.rows, self.template = job, function, rows, template
        self.is_async = inspect.iscoroutinefunction(function)
        self.alone, self.in_the_job = list[Trial](), list[Trial]()
        self.paid: dict[tuple[str, str], set[float]] = {}  # In the job, by response and ground truth.
        self.errors, self._called = list[BaseException](), False

    def _trials(self, trials: list[Trial], given: Mapping[str, Any]) -> Generator[dict[str, Any], Any, None]:
        """Yields the arguments of each call, which are the `given` ones with another row's, and is sent its outcome."""
        deadline, named = time.monotonic() + SECONDS, self.job.request.answer

        def score(trial: Trial, text: str) -> Generator[dict[str, Any], Any, float]:
            row, asked = trial.row, len(ASKED_FOR_A_SERVICE)
            extra = {**(given.get("extra_info") or {}), **(row.values.get("extra_info") or {})}
            own = {"data_source": row.source, "ground_truth": row.truth, "extra_info": extra, "solution_str": text}
            outcome = yield {**given, **own}
            trial.needs_a_service |= len(ASKED_FOR_A_SERVICE) > asked
            if isinstance(outcome, BaseException):
                trial.errors.append(outcome)
                return -math.inf
            return outcome

        for row in self.rows:
            trial, (right, wrong) = Trial(row), answers(row.truth)
            known = [each.form for each in trials if each.row.source == row.source and each.tells_apart]
            for form in [named] if named else known[:1] or FORMS:
                text = form.replace(SLOT, right)
                trial.earned[form] = yield from score(trial, self._received(text))
                if trial.earned[form] > trial.right:
                    trial.form, trial.right = form, trial.earned[form]
                if not known and form.startswith(THOUGHT):
                    flat = self._received(text.replace(THOUGHT, THOUGHT.replace("\n", " ").strip()))
                    trial.on_one_line = max(trial.on_one_line, (yield from score(trial, flat)))
                if self._received(text) != text:
                    trial.unreachable = max(trial.unreachable, (yield from score(trial, text)))
                if trial.needs_a_service or time.monotonic() > deadline:
                    break
            else:
                for text in (trial.form.replace(SLOT, wrong), NO_ANSWER):
                    trial.wrong = max(trial.wrong, (yield from score(trial, self._received(text))))
                trial.empty = yield from score(trial, self._received(trial.form.replace(SLOT, "")))
            trials.append(trial)
            if time.monotonic() > deadline:
                trial.needs_a_service = True
                return

    def _received(self, text: str) -> str:
        return self.template.as_scored(text) if self.template else text

    def _outcome(self, arguments: dict[str, Any]) -> Any:
        try:
            result = self.function(**arguments)
            return score_in(asyncio.run(result) if inspect.iscoroutine(result) else result)
        except (Exception, SystemExit) as error:
            if host_failure(error):
                raise
            return error

    def try_rows(self, trials: list[Trial], given: Mapping[str, Any]) -> None:
        calls = self._trials(trials, given)
        with suppress(StopIteration):
            arguments = next(calls)
            while True:
                arguments = calls.send(self._outcome(arguments))

    def try_alone(self) -> None:
        self.try_rows(self.alone, {"extra_info": {"num_turns": 2, "rollout_reward_scores": {}}})

    def _keep(self, arguments: Mapping[str, Any], result: Any) -> Any:
        key = (str(arguments.get("solution_str")), str(arguments.get("ground_truth")))
        self.paid.setdefault(key, set()).add(score_in(result))
        return result

    def _is_the_first_call(self, positional: Any, arguments: Mapping[str, Any]) -> bool:
        first, self._called = not self._called, True
        return first and not positional and "solution_str" in arguments

    def call(self, *positional: Any, **arguments: Any) -> Any:
        """In the function's place. Its first call also tries the rows, and an error does not end the job."""
        if self._is_the_first_call(positional, arguments):
            self.try_rows(self.in_the_job, arguments)
        try:
            return self._keep(arguments, self.function(*positional, **arguments))
        except Exception as error:
            self.errors.append(error)
            return 0.0

    async def call_async(self, *positional: Any, **arguments: Any) -> Any:
        if self._is_the_first_call(positional, arguments):
            calls = self._trials(self.in_the_job, arguments)
            outcome: Any = None
            with suppress(StopIteration):
                while other := calls.send(outcome):
                    try:
                        outcome = score_in(await self.function(**other))
                    except Exception as error:
                        outcome = error
        try:
            return self._keep(arguments, await self.function(*positional, **arguments))
        except Exception as error:
            self.errors.append(error)
            return 0.0

    def form_for(self, row: Row) -> str:
        known = (trial.form for trial in self.alone if trial.row.source == row.source and trial.tells_apart)
        return next(known, self.job.request.answer or ALL_AT_ONCE)


def rows_to_try(rows: list[Row], firsts: list[Row]) -> list[Row]:
    """The first of each kind, and a few more of each data source of each file."""
    chosen = list(firsts)
    for row in rows:
        if (
            row not in chosen
            and sum((other.file, other.source) == (row.file, row.source) for other in chosen) < ROWS_PER_SOURCE
        ):
            chosen.append(row)
    return chosen


def stand_in(solution_str: str, ground_truth: Any, **_: Any) -> float:
    """For a reward that is not here."""
    return float(answers(ground_truth)[0] in solution_str and answers(ground_truth)[1] not in solution_str)
