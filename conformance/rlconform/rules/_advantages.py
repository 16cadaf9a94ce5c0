"""What the advantage rules share: what is known of each estimator, and the call."""

from collections.abc import Iterator, Sequence
from typing import Any

from rlconform.catalog import Scope
from rlconform.client import Backend, Reply
from rlconform.oracles.advantages import ADVANTAGES, Problem
from rlconform.rules._batches import (
    Response,
    Rows,
    live,
    mask_of,
    offered,
    require_observations,
    require_offered,
    spread,
)

ESTIMATORS = offered("estimators", ADVANTAGES)

# Which laws suit which estimator. One that is in no set gets the laws that hold for all.
IGNORE_OTHER_GROUPS = ("rloo", "rloo_vectorized", "grpo", "grpo_vectorized", "grpo_passk", "opo", "remax")
IGNORE_A_SHIFT = (*IGNORE_OTHER_GROUPS[:-1], "reinforce_plus_plus_baseline")
COMPARE_BY_POSITION = ("optimal_token_baseline",)  # Documented for single turns only.
NEED_A_GROUP = ("grpo_passk",)  # May refuse a group of one.
TWINS = {"rloo_vectorized": "rloo", "grpo_vectorized": "grpo"}

OPTIONS: dict[str, dict[str, Any]] = {
    "default": {},
    "no-std": {"norm_adv_by_std_in_grpo": False},
    "discounted": {"gamma": 0.75, "lam": 0.5},
}
TAKES = {"no-std": ("grpo", "grpo_vectorized", "grpo_passk"), "discounted": ("gae", "reinforce_plus_plus")}


def with_options(names: Any) -> Any:
    """Each estimator with each option that it takes. One that we have no formula for is given them all."""

    def grid(scope: Scope) -> Iterator[dict[str, str]]:
        for name in names(scope) if callable(names) else names:
            taken = [option for option in OPTIONS if name in TAKES.get(option, [name]) or name not in ADVANTAGES]
            yield from ({"estimator": name, "option": option} for option in taken)

    return grid


def baseline(response: Response) -> float:
    """The greedy response's reward, which is the same for the whole group."""
    return 0.25 if str(response.group) < "b" else -0.75


def problem(batch: Sequence[Response], options: dict[str, Any], lone_keeps_reward: bool = True) -> Problem:
    series = [response.rewards for response in batch], [response.series(5) for response in batch]
    return Problem(*series, [r.group for r in batch], [baseline(r) for r in batch], options, lone_keeps_reward)


def attempt(
    backend: Backend, name: str, batch: Sequence[Response], options: dict[str, Any], junk: float = 0.0, **changes: Any
) -> Reply:
    """`junk` lies in the masked positions.

    Of the rewards only if it is NaN: stacks may put a score on an observation.
    """
    require_offered(backend, "estimators", name)
    shapes = [response.shape for response in batch]
    require_observations(backend, shapes)
    fields = {
        "rewards": spread(shapes, [response.rewards for response in batch], 0.0 if junk == junk else junk),
        "mask": mask_of(shapes),
        "lengths": list(map(len, shapes)),
        "groups": [response.group for response in batch],
        "values": spread(shapes, [response.series(5) for response in batch], junk),
        "baselines": [baseline(response) for response in batch],
        "old_log_probs": spread(shapes, [[value - 1.25 for value in response.series(3)] for response in batch], junk),
    }
    return backend.attempt("advantage", name=name, options=options, **{"route": "function", **fields, **changes})


def estimate(backend: Backend, name: str, batch: Sequence[Response], options: dict[str, Any], **changes: Any) -> Rows:
    """The advantages of the live tokens."""
    return live([r.shape for r in batch], attempt(backend, name, batch, options, **changes).accepted()["advantages"])
