"""A covering array, row by row, while it is still being found out which choices work and which do not go together."""

from collections import defaultdict
from itertools import combinations

from rlconform.rules.sweep.choices import Job, name_of

WIDTH = 10  # Of a wider row, too many have two choices that do not go together.


class Pairs:
    """On one trainer and engine. A factor is a choice with those that it needs."""

    def __init__(self, root: Job) -> None:
        self.root, self.count = root, 0  # Of its rows.
        self._factors = dict[str, tuple[frozenset[str], float]]()  # By choice, and with how much code it adds.
        self._met = defaultdict[str, set[str]](set)
        self._excluded = list[frozenset[str]]()
        self._uses = defaultdict[str, int](int)

    def add(self, choice: str, together: frozenset[str], weight: float) -> None:
        if weight > self._factors.get(choice, (together, 0))[1]:
            self._factors[choice] = together, weight

    def cover(self, job: Job) -> None:
        for choice in job.choices:
            self._met[choice] |= job.choices

    def exclude(self, job: Job) -> None:
        """It has its verdict, and would only hide the others' in a row."""
        self._excluded.append(job.choices)

    def progress(self) -> tuple[int, int]:
        """How many pairs are covered, and of how many."""
        pairs = [(a, b) for a, b in combinations(self._factors, 2) if name_of(a) != name_of(b)]
        return sum(b in self._met[a] for a, b in pairs), len(pairs)

    def row(self) -> Job | None:
        """It begins with the factor whose open pairs weigh most, and each next one is that which adds most."""
        weights = {choice: weight / (1 + self._uses[choice]) ** 0.5 for choice, (_, weight) in self._factors.items()}
        for first in sorted(weights, key=lambda choice: (-weights[choice], choice)):
            row, gain, chosen = self._joined(self.root, first), 0.0, [first]
            gains = dict.fromkeys(sorted(weights.keys() - {first}), 0.0)
            while row and gains and len(chosen) < WIDTH:
                for other in gains.keys() - self._met[chosen[-1]]:
                    gains[other] += weights[chosen[-1]] * weights[other]
                best = next(
                    (c for c in sorted(gains, key=lambda c: -gains[c]) if gains[c] and self._joined(row, c)), None
                )
                if not best:
                    break
                row, gain, chosen = self._joined(row, best), gain + gains.pop(best), [*chosen, best]
            if row and gain:
                for choice in chosen:
                    self._uses[choice] += 1
                self.count += 1
                return row
        return None

    def _joined(self, row: Job, choice: str) -> Job | None:
        joined = row.with_(self._factors[choice][0])
        return joined if joined and not any(each <= joined.choices for each in self._excluded) else None
