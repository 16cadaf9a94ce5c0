"""Whether the job's reward tells a right answer from a wrong one, on the thread where the stack calls it."""

import asyncio
import inspect
import math
import re
import socket
import sys
import time
from collections.abc import Callable, Generator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, ClassVar

from rlconform.adapting.blame import host_failure
from rlconform.backends.rehearsal.job import REWARD_PATH, UserJob, is_of_this_machine
from rlconform.backends.rehearsal.rows import Row
from rlconform.backends.rehearsal.template import CLOSING, OPENING, Template

SLOT, THOUGHT, NO_ANSWER = "{answer}", f"{OPENING}\nLet me see.\n{CLOSING}\n", "I do not know."
ANSWERS = [r"\boxed{{answer}}", "#### {answer}", "Answer: {answer}", "<answer>{answer}</answer>", "{answer}"]
ANSWERS += [r"<answer>\boxed{{answer}}</answer>"]
FORMS = [*ANSWERS, *(THOUGHT + form for form in ANSWERS)]
ALL_AT_ONCE = f"{THOUGHT}<answer>{SLOT}</answer>\n\\boxed{{{SLOT}}}\n#### {SLOT}\nAnswer: {SLOT}"
ROWS_PER_SOURCE, SECONDS = 3, 10
NAME_THE_FORM = "If a right answer has another form, name it, as in --answer 'The result is {answer}.'"

ASKED_FOR_A_SERVICE: list[str] = []  # A reward may swallow the error.


def _note_services(event: str, arguments: Any) -> None:
    if event == "socket.getaddrinfo" or (
        event == "socket.__new__" and arguments[1] in (socket.AF_INET, socket.AF_INET6)
    ):
        ASKED_FOR_A_SERVICE.append(event)


sys.addaudithook(_note_services)


def answers(truth: Any) -> tuple[str, str]:
    """A right one and a wrong one."""
    while isinstance(truth, dict | list) and truth:
        values = truth if isinstance(truth, list) else [truth.get("target", truth.get("answer")), *truth.values()]
        truth = next((value for value in values if value is not None), "")
    right = str(truth)
    if re.fullmatch(r"[A-Ha-h]", right):
        return right, chr(ord(right) ^ 3)
    return right, "808" if "7" in right else "717"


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
                if (earned := (yield from score(trial, self._received(text)))) > trial.right:
                    trial.form, trial.right = form, earned
                if self._received(text) != text:
                    trial.unreachable = max(trial.unreachable, (yield from score(trial, text)))
                if trial.needs_a_service or time.monotonic() > deadline:
                    break
            else:
                for text in (trial.form.replace(SLOT, wrong), NO_ANSWER):
                    trial.wrong = max(trial.wrong, (yield from score(trial, self._received(text))))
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

    def report(self, training: list[Row]) -> None:
        """The job's own calls decide. `training` has the rows of that split."""
        by_source: dict[Any, list[Trial]] = {}
        for trial in self.in_the_job or self.alone:
            by_source.setdefault(str(trial.row.source), []).append(trial)
        for source, trials in by_source.items():
            alone = [trial for trial in self.alone if str(trial.row.source) == source and self.in_the_job]
            works_alone = any(trial.tells_apart and not trial.errors for trial in alone)
            if any(trial.needs_a_service for trial in trials):
                self.job.skip(f"The scores of {source}: the reward asks a service, or takes over {SECONDS} s.")
            elif failing := [trial for trial in trials if trial.errors]:
                self._report_error(failing[0], works_alone)
            else:
                self._report_scores(source, trials, works_alone, any(trial.row in training for trial in trials))
        if self.errors and not any(trial.errors or trial.needs_a_service for trial in self.in_the_job):
            self.job.fail("reward", "an episode of the shrunk job", self.errors[0], False)

    def _report_error(self, trial: Trial, works_alone: bool) -> None:
        error, always = trial.errors[0], trial.right == trial.wrong == -math.inf
        if isinstance(error, ImportError) and is_of_this_machine(error) and not self.job[REWARD_PATH]:
            return self.job.skip(f"The scores of {trial.row.source}: {error}.")
        sure = always and (works_alone or _is_of_any_response(error) or not self.job[REWARD_PATH])
        return self.job.fail("reward", str(trial.row), error, sure)

    def _report_scores(self, source: str, trials: list[Trial], works_alone: bool, trains: bool) -> None:
        job, first = self.job, trials[0]
        works, shown = any(trial.tells_apart for trial in trials), first.form.replace(SLOT, answers(first.row.truth)[0])
        effect = "No sample of it is better than another." if trains else "Its validation score tells nothing."
        if lost := next((trial for trial in trials if trial.unreachable > trial.right + 1e-3), None):
            title = f"No response can earn the whole reward of {source}: {lost.right:g}, of {lost.unreachable:g}"
            job.report(trains and not works, title, *self._why_unreachable())
        elif not works and works_alone:
            title = f"Where the stack calls it, the reward of {source} pays a right answer no more than a wrong one"
            cause = "Alone, on the main thread, it does. A timeout by signal, as in math-verify, works only there."
            job.report(trains, title, f"{effect} {cause}", "Turn that timeout off, or score in a process of its own.")
        elif not works:
            truths = [trial.row.truth for trial in trials]
            plain = all(
                isinstance(truth, int | float | str) and not str(truth).startswith(("{", "[")) for truth in truths
            )
            if not plain and not job.request.answer and all(truths):
                return job.skip(f"The scores of {source}: no right answer follows from its ground truth.")
            known_form = job.request.answer or (
                not job[REWARD_PATH] and (len(trials) > 1 or type(truths[0]) is not str)
            )
            title = f"The reward of {source} pays a right answer no more than a wrong one"
            seen = f"For {first.row}, with the ground truth {first.row.truth!r:.60}, {shown!r:.80} earns "
            seen += f"{first.right:g}, and a wrong answer or none {first.wrong:g}."
            fix = "Mend the reward, or the type and the form of the ground truth." if known_form else NAME_THE_FORM
            job.report(bool(trains and known_form), title, f"{effect} {seen}", fix)
        return None

    def _why_unreachable(self) -> tuple[str, str]:
        if self.template and self.template.ending.endswith((OPENING, CLOSING)):
            cause = f"The reward pays for an opening {OPENING}, and the chat template puts that into the prompt."
            return cause, f"Let the reward do without it, or take it out of {self.template.custom_key}."
        cause = "The reward gets a response without its special tokens, and pays for one of those."
        return cause, "Let the reward do without it, or do not mark that token as special."


def _is_of_any_response(error: BaseException) -> bool:
    """An unknown data source, a missing column or a wrong signature, as against what a made-up response may cause."""
    wrong_call = isinstance(error, TypeError) and re.search(r"keyword argument|required .*argument", str(error))
    missing = isinstance(error, KeyError) and error.args[0] in ("reward_model", "ground_truth", "data_source", "score")
    return bool(wrong_call or missing or isinstance(error, NotImplementedError))


def rows_to_try(rows: list[Row], firsts: list[Row]) -> list[Row]:
    """The first of each kind, and a few more of each data source."""
    chosen = list(firsts)
    for row in rows:
        if row not in chosen and sum(other.source == row.source for other in chosen) < ROWS_PER_SOURCE:
            chosen.append(row)
    return chosen


def stand_in(solution_str: str, ground_truth: Any, **_: Any) -> float:
    """For a reward that is not here."""
    return float(answers(ground_truth)[0] in solution_str and answers(ground_truth)[1] not in solution_str)
