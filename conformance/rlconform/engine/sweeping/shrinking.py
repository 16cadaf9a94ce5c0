"""Delta debugging of a job that does not simply pass. Each smaller job is a case of its own."""

from collections.abc import Callable, Iterator, Mapping

from rlconform.reports.schema import Entry
from rlconform.rules.sweep.choices import Job


def symptom(entry: Entry) -> str | None:
    """What a smaller job has to show to take this one's place. None for a plain pass."""
    if entry["outcome"] == "passed" and "excused" not in entry:
        return None
    shown = entry.get("excused", entry)
    return shown.get("raised_at") or shown.get("law") or shown["reason"][:60]


def _smaller(job: Job) -> Iterator[tuple[Job, int]]:
    """Without a half of its choices, a quarter, and so on. With how many it lacks."""
    choices, size = sorted(job.choices), len(job.choices)
    while size > 1:
        size = (size + 1) // 2
        for start in range(0, len(choices), size):
            yield job.only(choices[:start] + choices[start + size :]), size
    if len(choices) == 1:
        yield job.only([]), 1


def next_to_try(job: Job, symptoms: Mapping[Job, object], fits: Callable[[Job], bool]) -> Job | None:
    """None if every job with one choice less is known. A part of one that passes is taken to pass."""
    passing = [other.choices for other, seen in symptoms.items() if not seen and other.entrypoint == job.entrypoint]
    for smaller, lacks in _smaller(job):
        is_open = smaller not in symptoms and (smaller.root == job.root or fits(smaller))
        if is_open and (lacks == 1 or not any(smaller.choices <= each for each in passing)):
            return smaller
    return None


def has_a_smaller_one(job: Job, symptoms: Mapping[Job, object]) -> bool:
    alike = (other for other, seen in symptoms.items() if seen == symptoms[job] and other.entrypoint == job.entrypoint)
    return any(other.choices < job.choices for other in alike)
