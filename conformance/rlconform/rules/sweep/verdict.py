"""One verdict for every generated job."""

import re
from typing import Any

from rlconform.errors import BackendError, Deviation, Excused
from rlconform.protocol import NotAdapted, WrongEnvironment
from rlconform.rules.sweep.choices import GENERATED, Job
from rlconform.rules.sweep.features import feature_of
from rlconform.rules.sweep.jobs import STEPS, Draft
from rlconform.testing import Backend, Oracle, Workspace, cases, rule
from rlconform.testing.backend import Refusal
from rlconform.testing.evidence import current_evidence
from rlconform.testing.laws import hold_to_every_law

UPDATED = "[an update was made]"
NEEDS_A_DEVICE = re.compile(r"\b(cuda|nvidia|nvtx|triton|npu|accelerator|pin_memory)|_cuda_", re.IGNORECASE)
# The words with which a message names a feature.
WORDS = {"files": "file|format|json", "rows": "row|column|field|extra_info", "prompt": "prompt|content|message"}
WORDS |= {"model": "model|architecture", "tools": "tool|schema", "reward": "reward|score", "groups": r"group|\bn\b"}
WORDS |= {"on": "vllm|megatron|rank|world|parallel", "resumed": "resum|checkpoint", "exported": "sav|export|merg"}


@rule(GENERATED, source="The stack's own config, its documentation and the names in its code", harm="biases")
@cases(lambda _: [])
def generated(backend: Backend, oracle: Oracle, files: Workspace, entrypoint: str, choices: str) -> None:
    """A job runs to its end and obeys every law, or is refused before training by a message that names the cause.

    Most faults of real stacks wait behind a key, a pair of keys, a kind of row or a model that nobody has tried.
    """
    job = Job.named(f"{GENERATED}/{entrypoint}/{choices}")
    draft = Draft(job, files, oracle)
    draft.require_its_engines(backend)
    with draft.in_an_empty_folder():
        record = draft.record(backend, _answers(backend, draft))
        try:
            current_evidence().laws.update(hold_to_every_law(record, oracle))
        except Deviation as deviation:
            deviation.details |= _level(_is_promised(job), deviation.details["level"])
            raise
    if (steps := len(record["steps"])) != STEPS:
        raise (Excused if job.settings else Deviation)("wrong number of steps", STEPS, steps)


def _answers(backend: Backend, draft: Draft) -> list[Any]:
    answers: list[Any] = []
    for request in draft.requests():
        try:
            reply = backend.afresh().reply_to(request, patience=1 if request.engines else 0.5)
        except BackendError as error:
            if not draft.job.choices or "the host failed" in str(error):
                raise
            raise NotAdapted(f"the stand-ins do not take the job: {error}") from None
        if reply.refusal:
            raise _weighed(reply.refusal, draft.job, has_trained=bool(answers) or UPDATED in reply.output)
        answers.append(reply.answer)
    return answers


def _is_promised(job: Job) -> bool:
    """Then nothing in it may make no sense, or ask for another result than the laws do."""
    return not job.settings and all(each and each.is_promised for each in map(feature_of, job.choices))


def _level(is_sure: bool, level: str = "must") -> dict[str, str]:
    """What a base or a list has seen working makes sense, whatever it is."""
    return {"level": level} if is_sure else {"level": "should", "level_if_new": level}


def _weighed(refusal: Refusal, job: Job, has_trained: bool) -> Exception:
    crash = refusal.deviation()
    if not refusal.is_deliberate or not _names_a_choice(refusal, job):
        if job.choices and NEEDS_A_DEVICE.search(refusal.message):
            return WrongEnvironment(f"the job needs a real accelerator: {refusal}")
        crash.details |= _level(_is_promised(job) and not (job.choices and refusal.is_deliberate))
        return crash
    if has_trained:
        return Deviation(
            f"it refuses the job only once it has trained: {refusal}",
            "a refusal at the start",
            crash.observed,
            crash.details | _level(False),
        )
    return Excused(f"it refuses the job: {refusal}", crash.expected, crash.observed, crash.details)


def _names_a_choice(refusal: Refusal, job: Job) -> bool:
    """By a word of a key's name or of its section's, or by its value."""
    patterns = [WORDS.get(name, name.removesuffix("ed")) for name in (each.partition("=")[0] for each in job.features)]
    for key, value in job.settings.items():
        words = [*re.split("[._]", ".".join(key.split(".")[-2:])), *re.findall(r"[A-Za-z]\w+", str(value))]
        patterns += [re.escape(word) for word in words if word not in ("use", "True", "False", "None", "config")]
    return any(
        re.search(rf"(?<![a-z])({each})", f"{refusal.message} {refusal.line}", re.IGNORECASE) for each in patterns
    )
