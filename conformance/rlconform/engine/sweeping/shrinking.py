"""Delta debugging of a job that does not simply pass. Each smaller job is a case of its own."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from rlconform.reports.schema import Entry
from rlconform.rules.sweep.choices import Job


class Symptom(NamedTuple):
    """A smaller job takes a job's place if it goes wrong in the same place, and no less gravely."""

    place: str
    gravity: int


Symptoms = Mapping[Job, Symptom | None]  # None for a plain pass.


def symptom(entry: Entry) -> Symptom | None:
    if entry["outcome"] == "passed" and "excused" not in entry:
        return None
    shown = entry.get("excused", entry)
    place = shown.get("raised_at") or (shown["observed"] if "law" in shown else shown["reason"][:60])
    return Symptom(place, (entry["outcome"] in ("failed", "error")) * (1 + (entry["level"] == "must")))


def _smaller(job: Job) -> Iterator[tuple[Job, int]]:
    """Without a half of its choices, a quarter, and so on. With how many it lacks."""
    choices, size = sorted(job.choices), len(job.choices)
    while size > 1:
        size = (size + 1) // 2
        for start in range(0, len(choices), size):
            yield job.only(choices[:start] + choices[start + size :]), size
    if len(choices) == 1:
        yield job.only([]), 1


def next_to_try(job: Job, symptoms: Symptoms, fits: Callable[[Job], bool]) -> Job | None:
    """None if every job with one choice less is known. A part of one that passes is taken to pass."""
    passing = [other.choices for other, seen in symptoms.items() if not seen and other.entrypoint == job.entrypoint]
    for smaller, lacks in _smaller(job):
        is_open = smaller not in symptoms and (smaller.root == job.root or fits(smaller))
        if is_open and (lacks == 1 or not any(smaller.choices <= each for each in passing)):
            return smaller
    return None


def has_a_smaller_one(job: Job, symptoms: Symptoms) -> bool:
    if not (own := symptoms[job]):
        return False
    parts = (
        seen for other, seen in symptoms.items() if other.entrypoint == job.entrypoint and other.choices < job.choices
    )
    return any(seen and seen.place == own.place and seen.gravity >= own.gravity for seen in parts)
