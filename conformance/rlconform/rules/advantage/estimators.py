"""What the advantage rules share: what is known of each estimator, and the call."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import cycle, islice
from typing import Any

from rlconform.oracles.advantages import ADVANTAGES, Problem
from rlconform.protocol import Unsupported
from rlconform.protocol.maths import Advantage, Advantages
from rlconform.protocol.request import Rows, Settings
from rlconform.rules.shared.batches import (
    INPUTS,
    Response,
    live,
    mask_of,
    offered,
    require_observations,
    require_signal,
    require_token_rewards,
    spread,
)
from rlconform.testing import Backend, Scope

ESTIMATORS = offered("estimators", ADVANTAGES)

# Which laws suit which estimator. One that is in no set gets the laws that hold for all.
IGNORE_OTHER_GROUPS = ("rloo", "rloo_vectorized", "grpo", "grpo_vectorized", "grpo_passk", "opo", "remax")
IGNORE_A_SHIFT = (*IGNORE_OTHER_GROUPS[:-1], "reinforce_plus_plus_baseline")
COMPARE_BY_POSITION = ("optimal_token_baseline",)  # Documented for single turns only.
NEED_A_GROUP = ("grpo_passk",)  # May refuse a group of one.
SMALL_GROUP = r"group|samples|responses|generations"  # In the refusal of one.
TWINS = {"rloo_vectorized": "rloo", "grpo_vectorized": "grpo"}

OPTIONS: dict[str, dict[str, Any]] = {
    "default": {},
    "no-std": {"norm_adv_by_std_in_grpo": False},
    "discounted": {"gamma": 0.75, "lam": 0.5},
    "whitened": {"whiten_advantages": True},
}
TAKES = {"no-std": ("grpo", "grpo_vectorized", "grpo_passk"), "discounted": ("gae", "reinforce_plus_plus")}


def with_options(names: Any) -> Any:
    """Each estimator with each option that it takes. One that we have no formula for is given them all."""

    def grid(scope: Scope) -> Iterator[dict[str, str]]:
        for name in names(scope) if callable(names) else names:
            taken = [option for option in OPTIONS if name in TAKES.get(option, [name]) or name not in ADVANTAGES]
            if name != "rloo" or "whiten_advantages" not in scope.offers.get("options", ()):
                taken.remove("whitened")  # It follows any estimator alike.
            yield from ({"estimator": name, "option": option} for option in taken)

    return grid


def baseline(response: Response) -> float:
    """The greedy response's reward, which is the same for the whole group."""
    return 0.25 if str(response.group) < "b" else -0.75


def problem(
    backend: Backend, batch: Sequence[Response], options: dict[str, Any], lone_keeps_reward: bool = True
) -> Problem:
    series = [response.rewards for response in batch], [response.series(5) for response in batch]
    groups, baselines = [response.group for response in batch], [baseline(response) for response in batch]
    return Problem(*series, groups, baselines, options, lone_keeps_reward, backend.conventions)


def by_position(backend: Backend) -> bool:
    return backend.conventions["groups"] == "by position"


def fitted(backend: Backend, batch: list[Response]) -> list[Response]:
    """The nearest batch that the stack's own pipeline can produce."""
    if backend.conventions["rewards"] == "by response":
        batch = [replace(response, score=sum(response.rewards), dense=0.0) for response in batch]
    if not by_position(backend):
        return batch
    groups = [[r for r in batch if r.group == name] for name in dict.fromkeys(r.group for r in batch)]
    if min(map(len, groups)) == 1:
        return [replace(response, group=f"{response.group}{row}") for row, response in enumerate(batch)]
    return [response for members in groups for response in islice(cycle(members), max(map(len, groups)))]


def may_refuse_a_group_of_one(backend: Backend, estimator: str) -> bool:
    """By position all groups are then of one, and have no baseline."""
    return estimator in NEED_A_GROUP or by_position(backend)


def require_ids(backend: Backend) -> None:
    require_token_rewards(backend)
    if by_position(backend):
        raise Unsupported("the stack has no ids for its groups")


def require_token_advantages(backend: Backend) -> None:
    require_token_rewards(backend)
    if backend.conventions["advantages"] == "by response":
        raise Unsupported("the stack has one advantage for each response, and so none at a masked position")


def _request(name: str, batch: Sequence[Response], options: Settings, junk: float = 0.0) -> Advantage:
    shapes = [response.shape for response in batch]
    return Advantage(
        name=name,
        options=options,
        route="function",
        mask=mask_of(shapes),
        # Stacks may put a score on an observation, so that a finite number there is a reward.
        rewards=spread(shapes, [response.rewards for response in batch], junk if math.isnan(junk) else 0.0),
        lengths=list(map(len, shapes)),
        groups=[response.group for response in batch],
        values=spread(shapes, [response.series(5) for response in batch], junk),
        baselines=[baseline(response) for response in batch],
        old_log_probs=spread(shapes, [[value - 1.25 for value in response.series(3)] for response in batch], junk),
    )


def ordinary(name: str) -> Advantage:
    """The control for a refusal."""
    return _request(name, INPUTS["ordinary"], {})


def request(
    backend: Backend, name: str, batch: Sequence[Response], options: Settings, junk: float = 0.0, **changes: Any
) -> Advantage:
    """For an estimator that tells responses apart at all. `junk` lies in the masked positions."""
    backend.require_offered("estimators", name)
    require_observations(backend, [response.shape for response in batch])
    require_signal("advantages", at_live_tokens(INPUTS["ordinary"], backend.call(ordinary(name))["advantages"]))
    return replace(_request(name, batch, options, junk), **changes)


def at_live_tokens(batch: Sequence[Response], rows: Rows) -> Rows:
    return live([response.shape for response in batch], rows)


def estimate(backend: Backend, name: str, batch: Sequence[Response], options: Settings, **changes: Any) -> Rows:
    """The advantages of the live tokens."""
    return at_live_tokens(batch, backend.call(request(backend, name, batch, options, **changes))["advantages"])


def outputs(answer: Advantages) -> dict[str, Rows]:
    """A stack without a critic may have no returns."""
    returns = {"returns": answer["returns"]} if "returns" in answer else {}
    return {"advantages": answer["advantages"], **returns}
