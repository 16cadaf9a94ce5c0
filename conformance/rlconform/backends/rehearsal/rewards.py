"""What the job's reward pays for right and wrong answers, on the thread where the stack calls it."""

import asyncio
import inspect
import math
import os
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Generator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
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
LETTERS = dict(zip("01234", "ABCDE", strict=True))
ROWS_PER_SOURCE, SECONDS = 3, 10

REFUSED: list[str] = []  # What the sandbox keeps from the user's code, which may swallow the error.
WRITABLE = (str(Path(tempfile.gettempdir()).parent), "/dev/")


def _note_refusals(event: str, given: Any) -> None:
    if event == "open" and isinstance(given[0], str | os.PathLike) and given[2] & (os.O_WRONLY | os.O_RDWR):
        if not (path := os.path.realpath(given[0])).startswith(WRITABLE) and "__pycache__" not in path:
            REFUSED.append(path)
    elif event == "socket.getaddrinfo" or (event == "socket.__new__" and given[1] in (socket.AF_INET, socket.AF_INET6)):
        REFUSED.append(event)


sys.addaudithook(_note_refusals)


def answers(truth: Any) -> tuple[str, str]:
    """A right one, and a wrong one of the same length."""
    while isinstance(truth, dict | list) and truth:
        values = truth if isinstance(truth, list) else [truth.get("target", truth.get("answer")), *truth.values()]
        truth = next((value for value in values if value is not None), "")
    right = str(truth)
    return right, right.translate(NEXT_LETTER) if right != right.translate(NEXT_LETTER) else "7" * max(len(right), 1)


def score_in(result: Any) -> float:
    if isinstance(result, Mapping) and "score" not in result:
        raise TypeError(f"the reward has the keys {list(result)}, and no number under `score`")
    score = result["score"] if isinstance(result, Mapping) else result
    if isinstance(score, str) or not hasattr(score, "__float__") or not math.isfinite(score):
        raise TypeError(f"the reward is {score!r:.100}, and no number")
    return float(score)


@dataclass
class Trial:
    """What a row's answers earned."""

    row: Row
    answers: tuple[str, str]
    form: str = ALL_AT_ONCE
    right: float = -math.inf
    wrong: float = -math.inf
    earned: dict[str, float] = field(default_factory=dict)  # By form, for the right answer.
    empty: float = -math.inf  # With nothing in the answer's place.
    on_one_line: float = -math.inf  # The most with a thought that has no line break.
    unreachable: float = -math.inf  # The most for a response that cannot get to the reward as it is written.
    errors: list[BaseException] = field(default_factory=list)
    needs_more: bool = False  # Such as a service, or more time.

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
            row, asked = trial.row, len(REFUSED)
            extra = {**(given.get("extra_info") or {}), **(row.values.get("extra_info") or {})}
            own = {"data_source": row.source, "ground_truth": row.truth, "extra_info": extra, "solution_str": text}
            outcome = yield {**given, **own}
            trial.needs_more |= len(REFUSED) > asked
            if isinstance(outcome, BaseException):
                trial.errors.append(outcome)
                return -math.inf
            return outcome

        def attempt(trial: Trial, forms: list[str]) -> Generator[dict[str, Any], Any, None]:
            right, wrong = trial.answers
            for form in forms:
                text = form.replace(SLOT, right)
                trial.earned[form] = yield from score(trial, self._received(text))
                if trial.earned[form] > trial.right:
                    trial.form, trial.right = form, trial.earned[form]
                if forms is FORMS and form.startswith(THOUGHT):
                    flat = self._received(text.replace(THOUGHT, THOUGHT.replace("\n", " ").strip()))
                    trial.on_one_line = max(trial.on_one_line, (yield from score(trial, flat)))
                if self._received(text) != text:
                    trial.unreachable = max(trial.unreachable, (yield from score(trial, text)))
                trial.needs_more |= time.monotonic() > deadline
                if trial.needs_more:
                    return
            for text in (trial.form.replace(SLOT, wrong), NO_ANSWER):
                trial.wrong = max(trial.wrong, (yield from score(trial, self._received(text))))
            trial.empty = yield from score(trial, self._received(trial.form.replace(SLOT, "")))

        for row in self.rows:
            known = [each.form for each in trials if each.row.source == row.source and each.tells_apart]
            forms = [named] if named else known[:1] or FORMS
            yield from attempt(trial := Trial(row, answers(row.truth)), forms)
            if not trial.tells_apart and str(row.truth) in LETTERS:  # It may be the index of a choice.
                yield from attempt(choice := Trial(row, answers(LETTERS[str(row.truth)])), forms)
                trial = choice if choice.tells_apart else trial
            trials.append(trial)
            if time.monotonic() > deadline:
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

    def responses(self, row: Row) -> tuple[str, tuple[str, str]]:
        """The form that pays, and the answers for it."""
        known = [trial for trial in self.alone if trial.row.source == row.source and trial.tells_apart]
        as_a_letter = known and known[0].answers != answers(known[0].row.truth)
        form = known[0].form if known else self.job.request.answer or ALL_AT_ONCE
        return form, answers(LETTERS.get(str(row.truth), row.truth) if as_a_letter else row.truth)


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
