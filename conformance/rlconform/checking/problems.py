"""What is wrong with a script, or with what its rehearsal showed, as findings."""

import re
from collections.abc import Iterator
from difflib import get_close_matches
from itertools import groupby
from pathlib import Path
from typing import Any, cast

from rlconform.checking.job import Job
from rlconform.protocol.rehearsal import PreflightError
from rlconform.protocol.settings import MODEL
from rlconform.reports.schema import Finding
from rlconform.scripts.capture import Capture

# For each stage of a rehearsal, a title and an effect.
FAILURES = {
    "start": ("The stack does not start with these settings", "The job fails before it loads any weights."),
    "file": ("{subject} cannot be read", "The job fails as it starts."),
    "row": ("The dataset fails on {subject}", "The job fails when it reaches such a row."),
    "template": ("The chat template fails on {subject}", "No such row can be sampled."),
    "reward function": ("The reward function in {subject} does not load", "The job fails as it starts."),
    "reward": ("The reward fails on {subject}", "The job fails after its first rollout of such a row."),
}
TEXT_FOR_FALSE = re.compile(r"""no|off|n|(["'])(false|no|off)\1""", re.IGNORECASE)
SWITCH = re.compile(r"(^|\.)(use_|enable|trust_|ignore_eos|shuffle|filter_)\w*$|_offload$")


def problem(certain: bool, title: str, effect: str, workaround: str = "", **parts: Any) -> Finding:
    parts |= {"effect": effect, "workaround": workaround, "harm": certain and "ruins"}
    head = Finding(title=title, level="must" if certain else "should", certain=certain, new=True, cases=[])
    return head | cast(Finding, {key: part for key, part in parts.items() if part})


def of_the_script(script: Path, capture: Capture) -> Iterator[Finding]:
    if b"\r\n" in script.read_bytes():
        effect = "bash takes a carriage return for part of each line's last word."
        yield problem(True, "The script has Windows line endings", effect, "Save it with LF line endings.")
    if capture.strays:
        effect = "The trainer gets neither it nor the overrides after it."
        fix = "End the line before it with a backslash, and put no space or comment after that."
        yield problem(True, f"`{capture.strays[0]}` runs as a command of its own", effect, fix)
    if capture.status != 0:
        effect = f"What it would launch after that is not checked. {capture.errors}"
        yield problem(False, f"The script {capture.ending} here", effect)
    for path in dict.fromkeys(capture.absent):
        effect = "The script was followed without it. If it sets variables, give those with --env."
        yield problem(False, f"{path} is not on this machine", effect)


def of_the_rehearsal(job: Job) -> Iterator[Finding]:
    rehearsed = job.rehearsed
    for key, names in rehearsed["unknown_names"].items():
        near = get_close_matches(str(job[key]), names, n=1)
        fix = f"Set {key}={near[0]}." if near else f"Choose one of {', '.join(names)}."
        yield problem(True, f"The stack knows no {key}={job[key]}", "The job fails once it has its devices.", fix)
    for _, group in groupby(rehearsed["setbacks"], lambda error: (error["stage"], error["error"][:30])):
        yield _of_errors(list(group))
    for key, paths in rehearsed["absent"].items():
        named = " and ".join(path or "an empty path" for path in paths[:3]) + (" and others" if len(paths) > 3 else "")
        effect = "It was not checked. The job fails if its own hosts lack it too."
        if key.endswith("model.path"):
            effect = f"Its template, and the faults of its architecture, were not checked. Name a local copy as {key}."
        yield problem(False, f"{key}: {named} is not on this machine", effect)
    for key in job.composed["unread"]:
        yield problem(False, f"Nothing reads {key}", "It has no effect. It may be misspelt, or from another release.")
    for key, text in job.launch.given.items():
        if SWITCH.search(key) and TEXT_FOR_FALSE.fullmatch(text):
            yield problem(
                True, f"{key}={text} turns it on", "The value is text, and any text is true.", f"Set {key}=false."
            )
    yield from _of_the_rows(job)


def _of_errors(alike: list[PreflightError]) -> Finding:
    first = alike[0]
    title, effect = FAILURES[first["stage"]]
    title = title.format(subject=first["subject"]) + (f", and on {len(alike) - 1} more" if len(alike) > 1 else "")
    if not first["sure"]:
        effect = "This machine, or a stand-in, may be the cause. Otherwise: " + effect[0].lower() + effect[1:]
    return problem(first["sure"], title, effect, error=first["error"], source=first["place"])


def _of_the_rows(job: Job) -> Iterator[Finding]:
    rows, batch = job.rehearsed["training_rows"], job.size("data.train_batch_size")
    if rows is not None and rows < batch:
        title = f"The training files have {rows} rows, and a batch takes {batch}"
        yield problem(True, title, "Not one step can be made.", "Add rows, or lower data.train_batch_size.")
    lengths, limit = job.rehearsed["prompt_lengths"], job.size("data.max_prompt_length")
    if over := [length for length in lengths if length > limit]:
        title = f"{len(over)} of the {len(lengths)} sampled prompts are longer than data.max_prompt_length"
        fix = f"Set data.max_prompt_length={max(over)} or more"
        if not job["data.filter_overlong_prompts"]:
            effect = "They lose their beginning, or stop the job."
            yield problem(False, title, effect, f"{fix}, or data.filter_overlong_prompts=true.")
        elif len(over) * 2 > len(lengths):
            yield problem(False, title, "The filter leaves most of the data out.", f"{fix}.")
    if (
        job.launch.given.get("data.trust_remote_code", "").lower() == "true"
        and job[f"{MODEL}.trust_remote_code"] is False
    ):
        effect, fix = "The workers load the model without its own code.", f"Set {MODEL}.trust_remote_code=true."
        yield problem(False, "data.trust_remote_code does not reach the model", effect, fix)
