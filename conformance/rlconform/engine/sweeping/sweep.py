"""One sweep: what has been found out, and what follows from it."""

import time
from collections.abc import Iterable, Mapping

from rlconform.engine.plugin import Result
from rlconform.engine.sweeping.leads import terms_of
from rlconform.engine.sweeping.order import AIMED, Candidate, Order, cost_of
from rlconform.engine.sweeping.pairs import Pairs
from rlconform.engine.sweeping.shrinking import Symptom, has_a_smaller_one, next_to_try, symptom
from rlconform.rules.sweep.choices import Job, is_a_setting, name_of
from rlconform.testing.catalog import Case

SHARE_OF_ROWS = 0.35  # Of the effort, with their shrinking, while choices wait to be tried alone.
LEAST_ALONE = 20  # Jobs before the first row.


class Sweep:
    def __init__(self, menus: Mapping[Job, list[str]], order: Order, skips: Iterable[str], minutes: float) -> None:
        """`menus` has the choices for the plainest job on each trainer and engine."""
        self.menus, self._order, self._skips = menus, order, list(skips)
        self._deadline = time.monotonic() + 60 * minutes
        self.results, self._symptoms = dict[Job, Result](), dict[Job, Symptom | None]()
        self._taken, self._first, self._shrinking = set[Job](), list(menus), list[Job]()
        self._pairs, self._seen = {root: Pairs(root) for root in menus}, {root: set[str]() for root in menus}
        self._on_the_menu = {root: set(choices) for root, choices in menus.items()}
        self._listed = list[Job]()
        self._effort = {"alone": 0, "rows": 0}

    def insist_on(self, jobs: Iterable[Job]) -> None:
        """They run before any other, whatever the budget, and are reported as they are."""
        self._listed += jobs
        self._first += self._listed

    def take(self) -> list[Case]:
        """A failure is shrunk even after the budget is spent."""
        in_time = time.monotonic() < self._deadline
        job = self._to_shrink(in_time) or self._owed() or (self._next() if in_time else None)
        self._taken.update([job] if job else [])
        return [job.case] if job else []

    def _is_new(self, job: Job) -> bool:
        return job not in self._taken and not self.is_skipped(job)

    def is_skipped(self, job: Job) -> bool:
        return any(job.case.matches(glob) for glob in self._skips)

    def _to_shrink(self, in_time: bool) -> Job | None:
        for job in self._shrinking[:]:
            smaller = None if has_a_smaller_one(job, self._symptoms) else next_to_try(job, self._symptoms, self._fits)
            if not smaller or not self._is_new(smaller):
                if not smaller or smaller not in self._taken:
                    self._settle(job)
            elif in_time or self.results[job].entry["outcome"] == "failed":
                self._effort["rows" if len(job.choices) > 3 else "alone"] += cost_of(smaller)
                return smaller
        return None

    def _fits(self, job: Job) -> bool:
        """Without its engine, a job may have a key that is only that one's."""
        return job.root not in self.menus or job.choices - job.root.choices <= self._on_the_menu[job.root]

    def _settle(self, job: Job) -> None:
        self._shrinking.remove(job)
        if not has_a_smaller_one(job, self._symptoms):
            for root in (root for root in self.menus if root.entrypoint == job.entrypoint):
                self._pairs[root].exclude(job)

    def _owed(self) -> Job | None:
        while self._first:
            if self._is_new(job := self._first.pop(0)):
                return job
        return None

    def _next(self) -> Job | None:
        alone, rows = self._effort.values()
        wants_a_row = alone >= LEAST_ALONE and rows < SHARE_OF_ROWS * (alone + rows)
        return (wants_a_row and self._row()) or self._alone() or self._row()

    def _alone(self) -> Job | None:
        while candidate := self._order.pop():
            job = candidate.job
            if self._is_new(job) and not (candidate.choice and self._has_a_failing_part(job)):
                self._order.note_trying(candidate)
                self._effort["alone"] += cost_of(job)
                return job
        return None

    def _has_a_failing_part(self, job: Job) -> bool:
        """One that is refused alone may be right with others."""
        parts = (job.only(job.choices - {choice}) for choice in job.choices)
        return any(part in self.results and self.results[part].entry["outcome"] != "passed" for part in parts)

    def _row(self) -> Job | None:
        """On the trainer and engine whose rows have cost least, the slow engines' counting twice."""

        def cost(pairs: Pairs) -> float:
            is_changed = not self._seen[pairs.root].isdisjoint(self._order.leads.changed)
            return (pairs.count + 1) * cost_of(pairs.root) ** 2 / (AIMED if is_changed else 1)

        for pairs in sorted(self._pairs.values(), key=cost):
            if (job := pairs.row()) and self._is_new(job):
                self._effort["rows"] += cost_of(job)
                return job
        return None

    def learn(self, result: Result) -> int:
        """Returns how many jobs are known."""
        job, ran = Job.named(result.entry["id"]), result.ran
        self._taken.add(job)
        self.results[job], self._symptoms[job] = result, symptom(result.entry)
        self._order.note(ran)
        if self._symptoms[job]:
            self._shrinking.append(job)
        elif job.root in self.menus:
            self._pairs[job.root].cover(job)
            self._offer_as_a_factor(job, ran)
            self._go_on_from(job, ran)
        return len(self.results)

    def _offer_as_a_factor(self, job: Job, ran: frozenset[str]) -> None:
        """On each trainer that has its choices. That also tries them there sooner than they would be alone."""
        own = job.choices - job.root.choices
        for choice in own if len(own) <= 3 else ():
            if before := self.results.get(job.only(job.choices - {choice})):
                added = ran - before.ran
                weight = 1 + min(len(added), 16) ** 0.5 + 8 * min(self._order.reach(added), 1)
                weight += 24 * self._order.leads.aim(choice, before.ran)
                weight *= 1 if self._order.leads.is_read(choice, ran) else 0.1
                for root in (root for root in self.menus if root.choices >= job.root.choices):
                    if own <= self._on_the_menu[root]:
                        self._pairs[root].add(choice, own, weight / len(own))

    def _go_on_from(self, job: Job, ran: frozenset[str]) -> None:
        """With the settings that the functions read which it was the first to run, and those of their sections."""
        root, readers = job.root, self._order.leads.readers
        if job != root and (root not in self.results or len(job.choices - root.choices) > 3):
            return
        new = ran - self._seen[root]
        names = " ".join(name.rpartition(":")[2].lower() for name in new)
        known = " ".join(name.rpartition(":")[2].lower() for name in self._seen[root]) if new else ""
        self._seen[root] |= new
        for choice in self.menus[root] if new else ():
            in_its_section = any(word in names and word not in known for word in name_of(choice).split(".")[:-1])
            is_read = is_a_setting(choice) and (in_its_section or not readers[terms_of(choice)[0]].isdisjoint(new))
            if (job == root or is_read) and (longer := job.with_([choice])):
                self._order.add(Candidate(longer, choice, ran))

    def worth_reporting(self) -> list[Result]:
        """Of those that do not simply pass, only the smallest."""
        kept = {job for job in self.results if not has_a_smaller_one(job, self._symptoms)}
        kept |= self.results.keys() & self._listed
        return [self.results[job] for job in sorted(kept, key=lambda job: (len(job.choices), job.case.id))]

    def progress(self) -> dict[str, int]:
        roots = [root for root in self.menus if not self._symptoms.get(root)]
        alone = [root.with_([choice]) for root in roots for choice in self.menus[root]]
        pairs = [self._pairs[root].progress() for root in roots]
        return {
            "jobs": len(self.results),
            "alone": sum(job in self.results for job in alone),
            "all_alone": len(alone),
            "pairs": sum(covered for covered, _ in pairs),
            "all_pairs": sum(count for _, count in pairs),
        }
