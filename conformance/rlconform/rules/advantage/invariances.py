"""What holds for any advantage estimator, a fork's own too."""

import math
import random
from dataclasses import replace
from typing import Any

from rlconform.oracles.advantages import ADVANTAGES
from rlconform.rules.advantage import estimators as known
from rlconform.rules.advantage.estimators import (
    ESTIMATORS,
    OPTIONS,
    at_live_tokens,
    by_position,
    estimate,
    fitted,
    ordinary,
    outputs,
    request,
    require_ids,
    require_token_advantages,
    with_options,
)
from rlconform.rules.shared.batches import (
    ANCHOR,
    INPUTS,
    Response,
    finite,
    group,
    live,
    require_token_rewards,
    responses,
    salted,
    spread,
)
from rlconform.rules.shared.offered import those_registered
from rlconform.rules.shared.settings import ESTIMATOR
from rlconform.testing import Backend, Scope, cases, expect, for_all, require, rule
from rlconform.testing.tolerances import ADVANTAGE

INVARIANCE = "An estimator is a function of the responses, not of how a batch happens to store them"


@rule("advantage.direction", source="The policy gradient theorem", keys=ESTIMATOR)
@cases(with_options(ESTIMATORS))
def direction(backend: Backend, estimator: str, option: str) -> None:
    """Of two responses that differ only in their reward, the better one gets the higher advantage.

    This is all that an estimator of a fork's own must share with the others. The invariances also hold for one that
    trains the wrong way.
    """
    batch = [Response(name, score, "111") for name, score in (("a", 0.0), ("a", 1.0), ("b", 0.5), ("b", -1.0))]
    sums = [sum(row) for row in estimate(backend, estimator, batch, OPTIONS[option])]
    for worse, better in ((sums[0], sums[1]), (sums[3], sums[2])):
        reason = "the response with the higher reward does not get the higher advantage"
        require(worse < better, reason, expected="the second is the higher", observed=[worse, better])


@rule("advantage.row-order", source=INVARIANCE, keys=ESTIMATOR)
@cases(with_options(ESTIMATORS))
def row_order(backend: Backend, estimator: str, option: str) -> None:
    """A response's advantage does not depend on the order of the rows.

    Trainers reorder a batch to balance its tokens over the ranks, so that a group's rows are not adjacent. Groups by
    position change places whole.
    """
    require_token_rewards(backend)

    def check(given: list[Response]) -> None:
        batch = fitted(backend, given)
        order = random.Random(len(batch)).sample(range(len(batch)), len(batch))
        if by_position(backend):
            names = [batch[row].group for row in order]
            order.sort(key=lambda row: names.index(batch[row].group))
        straight = estimate(backend, estimator, batch, OPTIONS[option])
        shuffled = estimate(backend, estimator, [batch[row] for row in order], OPTIONS[option])
        expect("advantages", shuffled, [straight[row] for row in order], ADVANTAGE)

    for_all(responses(), check, first=[INPUTS["ordinary"]], count=4)


SPELLINGS: dict[str, list[Any]] = {
    "uuids": [
        "9f1c2a1e-0000-4000-8000-00000000000a",
        "0b7d3c55-0000-4000-8000-00000000000b",
        "5e00aa10-0000-4000-8000-00000000000c",
    ],
    "integers": [7, 0, 1000],
    "negative": [-1, -2, 1],
    "numerals": ["1", "01", "10"],
}


@rule("advantage.group-ids", source=INVARIANCE, keys=ESTIMATOR)
@cases(estimator=ESTIMATORS, spelling=("uuids", "integers"))
@cases(estimator=ESTIMATORS, spelling=("negative", "numerals"), artificial="such group ids")
def group_ids(backend: Backend, estimator: str, spelling: str) -> None:
    """Group ids are only labels: any distinct values do.

    Used as indices, negative ids wrap around. Parsed as numbers, "1" and "01" become one group. No trainer makes
    such ids, so that those cases are a `should`.
    """
    require_ids(backend)
    batch = INPUTS["unequal-groups"]
    ids = [SPELLINGS[spelling]["abc".index(response.group)] for response in batch]
    expect(
        "advantages",
        estimate(backend, estimator, batch, {}, groups=ids),
        estimate(backend, estimator, batch, {}),
        ADVANTAGE,
    )


@rule("advantage.id-containers", level="should", source=INVARIANCE, keys=ESTIMATOR)
@cases(
    estimator=("rloo", "grpo", *known.TWINS),
    container=("list", "tensor", "tensors"),
    artificial="group ids in a list or a tensor",
)
def id_containers(backend: Backend, estimator: str, container: str) -> None:
    """Group ids in a list, in a tensor or in a list of tensors give what they give in an array, or are refused.

    A tensor is hashed by its identity, so that as the key of a dict each row is a group of its own.
    """
    require_ids(backend)
    batch = INPUTS["unequal-groups"]
    right = estimate(backend, estimator, batch, {})
    asked = request(backend, estimator, batch, {}, groups=["abc".index(r.group) for r in batch], container=container)
    reply = backend.attempt(
        asked, control=ordinary(estimator), cause=r"group|\b(index|u?ids?)\b", crashes=["AttributeError"]
    )
    if not reply.refusal:
        expect("advantages", at_live_tokens(batch, reply.answer["advantages"]), right, ADVANTAGE)


@rule("advantage.tiny-spread", source="A baseline and a positive scale keep the order of the rewards", keys=ESTIMATOR)
@cases(estimator=known.IGNORE_A_SHIFT)
def tiny_spread(backend: Backend, estimator: str) -> None:
    """Of two responses whose rewards differ by 1e-7, the better one does not get the lower advantage.

    The deviation is then below the ε that guards the division, and a slip in that guard turns the update around.
    """
    worse, better = estimate(backend, estimator, salted(group("a", [0.0, 1e-7], ["1"])), {})
    require(
        worse <= better,
        "the response with the higher reward gets the lower advantage",
        expected="the second is the higher",
        observed=[worse, better],
    )


@rule("advantage.other-groups", source=INVARIANCE, keys=ESTIMATOR)
@cases(lambda scope: (p for p in with_options(known.IGNORE_OTHER_GROUPS)(scope) if p["option"] != "whitened"))
def other_groups(backend: Backend, estimator: str, option: str) -> None:
    """Where the baseline is the group's own, other groups do not matter.

    A mean or a deviation over the whole batch mixes easy prompts with hard ones.
    """

    def check(given: list[Response]) -> None:
        batch = fitted(backend, [*(response for response in given if response.group != "anchor"), *ANCHOR])
        anchor = [response for response in batch if response.group == "anchor"]
        alone, among = (estimate(backend, estimator, rows, OPTIONS[option]) for rows in (anchor, batch))
        expect("advantages", among[-len(anchor) :], alone, ADVANTAGE)

    for_all(responses(), check, first=[INPUTS["ordinary"]], count=4)


@rule("advantage.reward-shift", source="A baseline cancels whatever is added to every reward", keys=ESTIMATOR)
@cases(with_options(known.IGNORE_A_SHIFT))
def reward_shift(backend: Backend, estimator: str, option: str) -> None:
    """Adding a constant to every reward changes nothing, in groups of two or more.

    Rewards of 0 and 1 must train as rewards of -1 and 0 do.
    """

    def check(given: list[Response]) -> None:
        batch = fitted(backend, given)
        shifted = [replace(response, score=response.score + 3) for response in batch]
        changed, plain = (estimate(backend, estimator, rows, OPTIONS[option]) for rows in (shifted, batch))
        expect("advantages", changed, plain, ADVANTAGE)

    for_all(responses(), check, first=[INPUTS["ordinary"]], count=4)


def with_masked_tokens(backend: Backend) -> list[Response]:
    """Tool output, or padding alone for a stack that has none."""
    return fitted(backend, INPUTS["ordinary" if backend.has_trait("no observations") else "observations"])


@rule("advantage.masked", source=INVARIANCE, keys=ESTIMATOR)
@cases(estimator=ESTIMATORS, junk=["finite"])
@cases(estimator=ESTIMATORS, junk=["nan"], artificial="a NaN at a masked position")
def masked(backend: Backend, estimator: str, junk: str) -> None:
    """What the masked positions hold does not matter, even if it is NaN.

    A critic gives values for padding and for tool output too, and a kernel may leave anything there. A NaN comes from
    no trainer itself, so that those cases are a `should`.
    """
    require_token_advantages(backend)
    batch, options = with_masked_tokens(backend), OPTIONS["discounted"]
    dirty = estimate(backend, estimator, batch, options, junk=math.nan if junk == "nan" else -7.0)
    expect("advantages", dirty, estimate(backend, estimator, batch, options), ADVANTAGE)


@rule("advantage.masked-zero", level="should", source="A masked token is not the policy's", keys=ESTIMATOR)
@cases(estimator=ADVANTAGES)
def masked_zero(backend: Backend, estimator: str) -> None:
    """Advantages and returns are zero at the masked positions.

    A loss or a metric that sums over a row is then right whether or not it applies the mask.
    """
    require_token_advantages(backend)
    batch = with_masked_tokens(backend)
    shapes = [response.shape for response in batch]
    for key, rows in outputs(backend.call(request(backend, estimator, batch, {}))).items():
        expect(key, rows, spread(shapes, live(shapes, rows)))


def token_aligned(scope: Scope) -> list[str]:
    return [name for name in ESTIMATORS(scope) if name not in known.COMPARE_BY_POSITION]


@rule("advantage.observations", source=INVARIANCE, keys=ESTIMATOR)
@cases(with_options(token_aligned))
def observations(backend: Backend, estimator: str, option: str) -> None:
    """Taking the observation spans and the padding out of the responses changes nothing.

    Otherwise a long tool result discounts or cuts off the reward of the call that asked for it.
    """
    require_token_rewards(backend)

    def check(given: list[Response]) -> None:
        batch = fitted(backend, given)
        compact = [replace(response, shape=response.shape.replace("0", "")) for response in batch]
        changed, plain = (estimate(backend, estimator, rows, OPTIONS[option]) for rows in (batch, compact))
        expect("advantages", changed, plain, ADVANTAGE)

    for_all(responses("observations"), check, first=[INPUTS["observations"]], count=3)


DEGENERATE = {
    "all-zero": salted(group("a", [0.0] * 4)),
    "one-token": salted(group("a", [1.0, 0.0], ("1", ""))),
    "no-token": salted(group("a", [0.0, 0.0], [""])),
    "one-token-each": salted(group("a", [1.0, 1.0], ["1"])),
    **{name: INPUTS[name] for name in ("groups-of-one", "equal-rewards", "empty-responses")},
}


@rule("advantage.finite", source="One NaN in a batch makes the whole gradient NaN", keys=ESTIMATOR)
@cases(estimator=ESTIMATORS, input=DEGENERATE)
@cases(estimator=those_registered("estimators", ["opo"]), input=("no-token", "empty-responses"), held_to="should")
def stays_finite(backend: Backend, estimator: str, input: str) -> None:
    """Degenerate groups give finite advantages and returns, at the masked positions too.

    Early in training whole batches are all wrong, and an aborted group has no token at all. A batch of fewer than two
    tokens has no variance, and may be refused. OPO's own formula is 0 / 0 for a group without a token: a `should`.
    """
    asked = request(backend, estimator, fitted(backend, DEGENERATE[input]), {})
    lone = input == "groups-of-one" and known.may_refuse_a_group_of_one(backend, estimator)
    may_refuse = input in ("one-token", "no-token") or lone
    cause = f"{known.SMALL_GROUP}|mask|token|variance"
    if may_refuse and backend.attempt(asked, control=ordinary(estimator), cause=cause).refusal:
        return
    for key, rows in outputs(backend.call(asked)).items():
        require(finite(rows), f"the {key} are not finite", expected="finite values", observed=rows)


@rule("advantage.mask-dtype", level="should", source=INVARIANCE, keys=ESTIMATOR)
@cases(estimator=ESTIMATORS, mask=("bool", "float32"), artificial="a mask that is not of integers")
def mask_dtype(backend: Backend, estimator: str, mask: str) -> None:
    """A mask of booleans or of floats gives what one of integers gives.

    All three reach an estimator, depending on which step made the mask.
    """
    require_token_rewards(backend)
    batch = with_masked_tokens(backend)
    expect(
        "advantages",
        estimate(backend, estimator, batch, {}, mask_dtype=mask),
        estimate(backend, estimator, batch, {}),
        ADVANTAGE,
    )


@rule(
    "advantage.inputs-kept",
    source="The rewards and values are used again, for metrics and for the critic's loss",
    keys=ESTIMATOR,
)
@cases(estimator=ESTIMATORS)
def inputs_kept(backend: Backend, estimator: str) -> None:
    """An estimator does not change its inputs.

    A sum over one token can be a view, so that normalising it in place overwrites the rewards.
    """
    require_token_rewards(backend)
    for batch in (fitted(backend, INPUTS["dense-rewards"]), salted(group("a", [1.0, 0.0, 0.5], ["1"]))):
        for mask in ("int64", "float32"):
            result = backend.call(request(backend, estimator, batch, {}, mask_dtype=mask))
            expect("set of inputs that were changed", result["changed"], [])
