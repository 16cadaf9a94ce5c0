"""One verdict for every generated job."""

import re
from dataclasses import dataclass
from typing import Any

from rlconform.errors import BackendError, Deviation, Excused
from rlconform.protocol import NotAdapted, Unsupported, WrongEnvironment
from rlconform.protocol.functions import functions_among
from rlconform.protocol.host import HOST_FAILURE
from rlconform.protocol.settings import job_settings
from rlconform.rules.sweep.choices import GENERATED, Job, name_of
from rlconform.rules.sweep.features import feature_of
from rlconform.rules.sweep.jobs import STEPS, Draft
from rlconform.rules.sweep.numbers import numbers_of
from rlconform.testing import Backend, Oracle, Workspace, cases, rule
from rlconform.testing.backend import Refusal
from rlconform.testing.evidence import as_a_control, current_evidence
from rlconform.testing.laws import LAWS, hold_to_every_law

ANOTHER_SETTING = r"requires? \S+=\w"
STEM = 5  # Letters.
UPDATED = "[an update was made]"
NEEDS_A_DEVICE = re.compile(
    r"CUDA|NVIDIA|NVTX|NPU|[Tt]riton|active drivers|with Gloo|(needs?|requires?) an? .*accelerator|_cuda|_flash_"
)
NEEDS_A_CLUSTER = "RaySystemError"
NEEDS_A_PACKAGE = re.compile(r"not installed|please install", re.IGNORECASE)
OF_THE_ALGORITHM = re.compile(r"algorithm|advantage|loss|reward|objective|entropy|kl|clip|mask|importance|freeze|optim")
CHANGES_NO_NUMBER = re.compile("offload|workers|checkpointing|chunk")
TWINS = {"v0": "v1", "v1": "v0"}
# The words with which a message names a feature, besides the feature's own.
WORDS = {
    "files": "file|format",
    "rows": "row|column|field",
    "prompt": "content|message",
    "model": "architecture",
    "tools": "tool|schema",
    "reward": "score",
    "ungrouped": "group",
    "on": "rank|world|parallel",
    "exported": "sav",
    "resumed": "resum|checkpoint",
    "validated": "validation|eval",
    "anchored": "kl|ref",
    "sampler": "sync|weight|skip",
}
NO_NAMES = ("use", "true", "false", "null", "config", "on", "no", "of", "in", "at", "to", "per", "with", "from")


@rule(GENERATED, source="The stack's own config, its documentation and the names in its code", harm="biases")
@cases(lambda _: [])
def generated(backend: Backend, oracle: Oracle, files: Workspace, entrypoint: str, choices: str) -> None:
    """A job runs to its end and obeys every law, or is refused before training by a message that names the cause.

    Otherwise whoever has that key, that kind of row or that model loses a run.
    """
    trial = Trial(Job.named(f"{GENERATED}/{entrypoint}/{choices}"), backend, oracle, files)
    with trial.draft() as draft:
        answers, refusal, has_trained = trial.run(draft)
        if refusal:
            raise trial.weighed(refusal, has_trained)
        record = draft.record(backend, answers)
        current_evidence().numbers = numbers_of(record)
        try:
            current_evidence().laws.update(hold_to_every_law(record, oracle))
        except Deviation as broken:
            raise trial.without_numbers(broken) from None
        except BackendError as error:
            raise _unless_plain(draft.job, error, "the oracles") from None
    if (steps := len(record["steps"])) != STEPS:
        raise (Deviation if trial.is_promised or trial.job == trial.job.root else Excused)(
            "wrong number of steps", STEPS, steps
        )


@dataclass(frozen=True)
class Trial:
    job: Job
    backend: Backend
    oracle: Oracle
    files: Workspace

    def draft(self, job: Job | None = None) -> Draft:
        draft = Draft(job or self.job, self.files, self.oracle)
        draft.require_its_stack(self.backend)
        return draft

    @property
    def is_promised(self) -> bool:
        """Then nothing in it may make no sense, or ask for another result than the laws do.

        A project promises less, and so does a trainer that is not the suite's own kind.
        """
        features = map(feature_of, self.job.choices)
        is_usual = "entrypoint" not in self.backend.offers and self.job.entrypoint == self.job.kind
        return is_usual and all(each and each.is_promised for each in features)

    def run(self, draft: Draft) -> tuple[list[Any], Refusal | None, bool]:
        """The answer to each start, and what it raised, with whether that came after an update."""
        answers: list[Any] = []
        for request in draft.requests():
            try:
                reply = self.backend.afresh().reply_to(request, patience=1 if request.engines else 0.5)
            except BackendError as error:
                raise _unless_plain(draft.job, error, "the stand-ins") from None
            if reply.refusal:
                return answers, reply.refusal, bool(answers) or UPDATED in reply.output
            answers.append(reply.answer)
        return answers, None, True

    def _functions_of(self, job: Job) -> set[str]:
        """Those that another job runs, if it gets to its end."""
        with as_a_control() as evidence:
            try:
                with self.draft(job) as draft:
                    return set() if self.run(draft)[1] else set(functions_among(evidence.ran))
            except Unsupported:
                return set()

    def _makes_sense(self) -> bool:
        """Its settings do, if they lead the stack's other trainer into other code and then to its end."""
        twin = Job(TWINS.get(self.job.entrypoint, ""), self.job.choices)
        features = map(feature_of, self.job.features)
        if not (self.job.settings and twin.entrypoint and all(each and each.is_promised for each in features)):
            return self.is_promised
        ran = self._functions_of(twin) if "v1" not in self.backend.offers["lacks"] else set()
        return bool(ran and ran - (self._functions_of(twin.only(twin.features)) or ran))

    def weighed(self, refusal: Refusal, has_trained: bool) -> Exception:
        crash, job = refusal.deviation(), self.job
        is_deliberate = refusal.is_deliberate or refusal.type == "ValidationError"
        if job.choices and (
            NEEDS_A_DEVICE.search(f"{refusal.message} {refusal.line}") or refusal.type == NEEDS_A_CLUSTER
        ):
            return WrongEnvironment(f"the job needs a real accelerator or cluster: {refusal}")
        if refusal.type == "PermissionError":
            return WrongEnvironment(f"the job writes outside of its folder, which it may not: {refusal}")
        if is_deliberate and NEEDS_A_PACKAGE.search(refusal.message):
            return WrongEnvironment(f"the job needs a package: {refusal}")
        if job != job.root and is_deliberate and not has_trained and _names_a_choice(refusal, job):
            return Excused(f"it refuses the job: {refusal}", crash.expected, crash.observed, crash.details)
        if (model := job.made_up_model) and (job == model or not self._functions_of(model)):
            return NotAdapted(f"it does not take the suite's tiny model, which has another's tokenizer: {refusal}")
        if job.choices and is_deliberate:
            fault = "only once it has trained" if has_trained else "without naming the cause"
            crash.reason = f"it refuses the job {fault}: {refusal}"
        crash.details |= _level("must", not (job.choices and is_deliberate) and self._makes_sense())
        return crash

    def without_numbers(self, broken: Deviation) -> Deviation:
        """A setting may draw random numbers. Two failures are the same if they break the same laws."""
        law = broken.details["law"]
        reason = f"{broken.reason}, expected {broken.expected[law]}, observed {broken.observed[law]}"
        details = broken.details | _level(broken.details["level"], self.is_promised)
        follows_a_formula = all(LAWS[each].rule.methods for each in broken.observed)
        kind = Excused if follows_a_formula and any(map(_may_be_a_method, self.job.settings)) else Deviation
        return kind(reason, "every law", f"it breaks {' and '.join(broken.observed)}", details)


def _unless_plain(job: Job, error: BackendError, whose: str) -> BaseException:
    """Nobody has written them for every setting."""
    if job == job.root or HOST_FAILURE.search(str(error)):
        return error
    return NotAdapted(f"{whose} do not take the job: {error}")


def _may_be_a_method(key: str) -> bool:
    """Whether it speaks of the algorithm, and a record has no place for it."""
    in_a_record = list[str]()
    job_settings(in_a_record.append)
    return bool(OF_THE_ALGORITHM.search(key)) and not CHANGES_NO_NUMBER.search(key) and key not in in_a_record


def _level(level: str, is_sure: bool) -> dict[str, str]:
    """What a base or a list has seen working makes sense, whatever it is."""
    return {"level": level} if is_sure else {"level": "should", "level_if_new": level}


def _names_a_choice(refusal: Refusal, job: Job) -> bool:
    """By a word of its name or value, or by a key that it sets or needs. A name of one word takes its section's."""
    words = [WORDS[name] for name in map(name_of, job.choices) if name in WORDS]
    words += [re.escape(key) for feature in map(feature_of, job.features) if feature for key in feature.config]
    words += [ANOTHER_SETTING] if job.settings else []
    for name, _, value in (choice.lower().partition("=") for choice in job.choices):
        parts = name.split(".")[-1 if "_" in name.rpartition(".")[2] else -2 :]
        words += [word[:STEM] for word in re.findall("[a-z][a-z0-9]+", f"{parts} {value}") if word not in NO_NAMES]
        words += ["iterable"] if "streamed" in value else []
    return any(re.search(f"(?<![a-z])({word})", f"{refusal.message} {refusal.line}", re.IGNORECASE) for word in words)
