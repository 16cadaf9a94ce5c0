"""The papers' advantage formulas, as plain loops in float64. A response is the list of its live tokens' values."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from statistics import fmean, pstdev, stdev
from typing import Any

from rlconform.protocol.conventions import USUAL, Conventions, Whitening

Rows = list[list[float]]


@dataclass
class Problem:
    rewards: Rows
    values: Rows
    groups: list[Hashable]
    baselines: list[float]
    options: dict[str, Any]
    # The papers leave a group of one open: it has no baseline, so it keeps its reward or gets nothing.
    lone_keeps_reward: bool = True
    conventions: Conventions = field(default_factory=lambda: USUAL)

    def clamped(self, rows: Rows) -> Rows:
        bound = self.conventions["score_clamp"]
        return rows if bound is None else [[min(max(value, -bound), bound) for value in row] for row in rows]

    def group_of(self, row: int) -> list[int]:
        return [other for other, group in enumerate(self.groups) if group == self.groups[row]]

    def by_outcome(self, formula: Callable[[float, list[float], list[int]], float]) -> Rows:
        """`formula` takes a response's score, the scores of its group with its own first, and their lengths."""
        result = []
        for row, rewards in enumerate(self.rewards):
            members = [rewards, *(self.rewards[other] for other in self.group_of(row) if other != row)]
            lone = sum(rewards) if self.lone_keeps_reward else 0.0
            scores = [sum(member) for member in members]
            lengths = [len(member) for member in members]
            result.append([formula(scores[0], scores, lengths) if len(members) > 1 else lone for _ in rewards])
        return self.clamped(result)

    def scale(self, scores: list[float]) -> float:
        return stdev(scores) + self.conventions["epsilon"] if self.options.get("norm_adv_by_std_in_grpo", True) else 1.0


def whitened(rows: Rows, how: Whitening) -> Rows:
    flat = [value for row in rows for value in (row[:1] if how == "unbiased by response" else row)]
    mean, spread = fmean(flat), ((pstdev if how == "biased" else stdev)(flat) ** 2 + 1e-8) ** 0.5
    return [[(value - mean) / spread for value in row] for row in rows]


def discounted(values: list[float], factor: float) -> list[float]:
    return [sum(factor**step * value for step, value in enumerate(values[t:])) for t in range(len(values))]


def rloo(problem: Problem) -> Rows:
    return problem.by_outcome(lambda score, group, _: score - fmean(group[1:]))


def centred(problem: Problem) -> Rows:
    return problem.by_outcome(lambda score, group, _: fmean(score - other for other in group))


def grpo(problem: Problem) -> Rows:
    return problem.by_outcome(lambda score, group, _: fmean(score - other for other in group) / problem.scale(group))


def grpo_passk(problem: Problem) -> Rows:
    return problem.by_outcome(lambda score, group, _: (max(group) - max(group[1:])) / problem.scale(group))


def opo(problem: Problem) -> Rows:
    def formula(score: float, group: list[float], lengths: list[int]) -> float:
        return score - sum(length * other for length, other in zip(lengths, group, strict=True)) / sum(lengths)

    return problem.by_outcome(formula)


def gpg(problem: Problem) -> Rows:
    scores = [sum(row) for row in problem.rewards]
    if problem.options.get("gpg_counts") == "nonzero rewards":
        counted = sum(score != 0 for score in scores)
    else:
        groups = [[scores[other] for other in problem.group_of(row)] for row in range(len(scores))]
        counted = sum(len(set(group if len(group) > 1 else [0, *group])) > 1 for group in groups)
    scale = len(scores) / max(counted, 1) / problem.options.get("f_norm", 1.0)
    return [[scale * value for value in row] for row in centred(problem)]


def reinforce_returns(problem: Problem) -> Rows:
    return [discounted(row, problem.options.get("gamma", 1.0)) for row in problem.clamped(problem.rewards)]


def remax_returns(problem: Problem) -> Rows:
    return [discounted(row, 1.0) for row in problem.rewards]


def remax(problem: Problem) -> Rows:
    return [
        [value - greedy for value in row] for row, greedy in zip(remax_returns(problem), problem.baselines, strict=True)
    ]


def raw_gae(problem: Problem) -> Rows:
    gamma, lam = problem.options.get("gamma", 1.0), problem.options.get("lam", 1.0)
    return [
        discounted([rewards[t] + gamma * [*values, 0.0][t + 1] - values[t] for t in range(len(rewards))], gamma * lam)
        for rewards, values in zip(problem.clamped(problem.rewards), problem.values, strict=True)
    ]


def gae_returns(problem: Problem) -> Rows:
    rows = zip(raw_gae(problem), problem.values, strict=True)
    return [[advantage + value for advantage, value in zip(*row, strict=True)] for row in rows]


ADVANTAGES: dict[str, Callable[[Problem], Rows]] = {
    "rloo": rloo,
    "rloo_vectorized": rloo,
    "grpo": grpo,
    "grpo_vectorized": grpo,
    "grpo_passk": grpo_passk,
    "opo": opo,
    "gpg": gpg,
    "reinforce_plus_plus": lambda problem: whitened(reinforce_returns(problem), problem.conventions["whitening"]),
    "reinforce_plus_plus_baseline": lambda problem: whitened(centred(problem), problem.conventions["whitening"]),
    "remax": remax,
    "gae": lambda problem: whitened(raw_gae(problem), problem.conventions["whitening"]),
}
RETURNS = {"gae": gae_returns, "reinforce_plus_plus": reinforce_returns, "remax": remax_returns}


def advantages(name: str, problem: Problem) -> Rows:
    rows = ADVANTAGES[name](problem)
    return whitened(rows, problem.conventions["batch_whitening"]) if problem.options.get("whiten_advantages") else rows
