"""Generated jobs that pass on a fork and on its base, and give other numbers. No law says which side is right."""

import math
from collections.abc import Iterable, Iterator, Mapping

from rlconform.engine.session import open_session
from rlconform.reports.schema import Entry
from rlconform.rules.sweep.choices import Job
from rlconform.rules.sweep.numbers import GRADIENT, MOVE, Numbers, differing
from rlconform.testing.options import Options

MOST_JOBS, REPEATS = 20, 2
ByJob = Mapping[Job, Numbers]


def numbers_in(entries: Iterable[Entry]) -> dict[Job, Numbers]:
    return {
        Job.named(each["id"]): each["numbers"] for each in entries if "numbers" in each and each["outcome"] == "passed"
    }


def _trains_otherwise(names: Iterable[str]) -> bool:
    """A gradient that was clipped has another norm only in the log."""
    return any(name.startswith((GRADIENT, MOVE)) or "grad_norm" in name for name in names)


def smallest_that_differ(fork: ByJob, base: ByJob) -> dict[Job, list[str]]:
    """Each with the names that differ in no part of it. All may follow from a part's other gradient."""
    found = dict[Job, list[str]]()
    for job in sorted(fork.keys() & base.keys(), key=lambda job: (len(job.choices), job.case.id)):
        parts = (part for part in found if part.entrypoint == job.entrypoint and part.choices < job.choices)
        explained = {name for part in parts for name in found[part]}
        names = [name for name in differing(base[job], fork[job]) if name not in explained]
        if names and not _trains_otherwise(explained):
            found[job] = names
    return found


def _unsteady(options: Options, earlier: ByJob) -> set[tuple[Job, str]]:
    """The numbers that come out otherwise when their jobs run again."""
    with open_session(options) as session:
        session.client.become_a_fork_server(for_jobs=True)
        repeats = [numbers_in(session.run([job.case for job in earlier])) for _ in range(REPEATS)]
    pairs = ((job, again.get(job, {})) for again in repeats for job in earlier)
    return {(job, name) for job, now in pairs for name in differing(earlier[job], now) + differing(now, earlier[job])}


def drifted(fork: ByJob, base: ByJob, sides: tuple[Options, Options], name: str) -> Iterator[tuple[str, Entry]]:
    """By id, what their entries gain. A job that draws random numbers, or races, differs from itself too."""
    found = dict([*smallest_that_differ(fork, base).items()][:MOST_JOBS])
    for numbers, options in zip((fork, base), sides, strict=True):
        unsteady = _unsteady(options, {job: numbers[job] for job in found}) if found else set()
        found = {job: names for job, names in found.items() if unsteady.isdisjoint((job, each) for each in names[:1])}
    for job, names in found.items():
        expected, observed = ({each: _shown(side[job].get(each)) for each in names[:3]} for side in (base, fork))
        what = "is not as on" if names[0] in fork[job] else "is logged only by"
        entry = Entry(outcome="failed", level="should", drifts=True, expected=expected, observed=observed)
        entry["harm"] = "biases" if _trains_otherwise(names) else "misleads"
        yield job.case.id, entry | {"reason": f"the {names[0]} {what} {name}"}


def _shown(number: float | None) -> float | str | None:
    return number and (float(f"{number:.4g}") if math.isfinite(number) else repr(number))
