"""What is wrong with a script, or with what its rehearsal showed, as findings."""

import re
from collections.abc import Iterator
from difflib import get_close_matches
from itertools import groupby
from pathlib import Path
from typing import Any, cast

from rlconform.checking.job import Job
from rlconform.protocol.rehearsal import PreflightError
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
    "step": ("The job fails in its first steps", "It fails once it has its devices."),
}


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
        yield _of_errors(job, list(group))
    yield from (problem(**mistake) for mistake in rehearsed.get("mistakes", ()))
    if absent := rehearsed["absent"]:
        paths = list(dict.fromkeys(path or "an empty path" for each in absent.values() for path in each))
        named = ", ".join(paths[:3]) + (" and others" if len(paths) > 3 else "")
        effect = f"Stand-ins took the place of {', '.join(absent)}. The job fails if its own hosts lack them too."
        title = f"{named} {'is' if len(paths) == 1 else 'are'} not on this machine"
        yield problem(False, title, effect, "Name a local copy after the script. A model needs no weights.")
    errors = " ".join(each["error"] for each in rehearsed["setbacks"])
    if unread := [key for key in job.composed["unread"] if f"'{key.rpartition('.')[2]}'" not in errors]:
        effect = "Such a key has no effect, or a worker refuses it. It may be misspelt, or from another release."
        yield problem(False, f"Nothing reads {', '.join(unread)}", effect)


def _of_errors(job: Job, alike: list[PreflightError]) -> Finding:
    first = alike[0]
    title, effect = FAILURES[first["stage"]]
    title = title.format(subject=first["subject"]) + (f", and on {len(alike) - 1} more" if len(alike) > 1 else "")
    if not first["sure"]:
        effect = "This machine, or a stand-in, may be the cause. Otherwise: " + effect[0].lower() + effect[1:]
    unknown = re.search(r"unexpected keyword argument '(\w+)'", first["error"]) if first["stage"] == "step" else None
    key = unknown and next((key for key in job.launch.given if key.endswith(f".{unknown[1]}")), None)
    title, fix = (f"A worker refuses {key}", "Correct the key, or remove it.") if key else (title, "")
    return problem(first["sure"], title, effect, fix, error=first["error"], source=first["place"])
