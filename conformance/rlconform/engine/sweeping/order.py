"""The jobs that wait, the most promising first."""

import heapq
import itertools
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from rlconform.engine.sweeping.leads import Leads, terms_of
from rlconform.rules.sweep.choices import Job, is_a_setting

COSTS = {"on=vllm": 5, "on=megatron": 3, "on=two-ranks": 3, "on=megatron-two-ranks": 5}  # In plain jobs.
AIMED, UNREAD, A_GUESS, TRIED = 100, 0.01, 0.4, 0.25


def cost_of(job: Job) -> int:
    return max([1, *(COSTS.get(choice, 1) for choice in job.choices)])


class Candidate(NamedTuple):
    job: Job
    choice: str  # The one that is new in it. Empty for a job that ran before an edit.
    ran: frozenset[str]  # Without that.


class Order:
    def __init__(self, leads: Leads, lit: Iterable[str]) -> None:
        """`lit` has the functions that some case has run."""
        self.leads, self._lit = leads, set(lit)
        self._tried, self._visits = Counter[object](), Counter[str]()
        self._heap, self._count = list[tuple[float, int, Candidate]](), itertools.count()

    def add(self, candidate: Candidate) -> None:
        heapq.heappush(self._heap, (-self._promise(candidate), next(self._count), candidate))

    def note(self, ran: frozenset[str]) -> None:
        self._lit |= ran
        self._visits.update(ran & self.leads.changed)

    def note_trying(self, candidate: Candidate) -> None:
        self._tried[self._kind_of(candidate)] += 1

    def _kind_of(self, candidate: Candidate) -> object:
        """A key's value is the same trial in any section, and on any trainer in which the same functions read it."""
        name, value = terms_of(candidate.choice)[0], candidate.choice.partition("=")[2]
        readers = self.leads.readers[name] & candidate.ran if is_a_setting(candidate.choice) else ()
        return name, value, frozenset(readers) if "_" in name else candidate.choice

    def pop(self) -> Candidate | None:
        """A promise only fades, so that it is weighed anew only at the top."""
        while self._heap:
            *_, candidate = heapq.heappop(self._heap)
            promise = self._promise(candidate)
            if not self._heap or promise >= -self._heap[0][0]:
                return candidate
            heapq.heappush(self._heap, (-promise, next(self._count), candidate))
        return None

    def reach(self, ran: frozenset[str]) -> float:
        """Of a job that runs these, into the changed functions. Each counts for less with every job that has run it."""
        return sum(1 / (1 + self._visits[name]) ** 0.5 for name in ran & self.leads.changed)

    def _promise(self, candidate: Candidate) -> float:
        job, choice, ran = candidate
        aim = max((self.leads.aim(each, ran) for each in ([choice] if choice else job.choices)), default=0)
        if not (self.leads.changed <= self._lit or ran.isdisjoint(self.leads.near - self.leads.changed)):
            aim = max(aim, 0.1)  # It runs a caller, and some changed function has not run yet.
        promise = 1 + AIMED * (4 * aim + min(self.reach(ran), 1))
        if not choice:
            return (3 + promise) / cost_of(job)
        if is_a_setting(choice):
            promise += min(len(self.leads.opens(choice, ran) - self._lit), 4)
            promise *= 1 if self.leads.is_read(choice, ran) else UNREAD
            promise *= 1 if aim == 1 or terms_of(choice)[1] or choice.endswith(("=true", "=false")) else A_GUESS
        else:
            promise += 4
        promise *= 0.9 if job.entrypoint == "v0" else 1  # Where there is a newer trainer, that is the default.
        return promise * TRIED ** min(self._tried[self._kind_of(candidate)], 4) / cost_of(job) ** 0.5
