"""Advantage estimators against their papers."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from rlconform.laws.advantages import usual_causes
from rlconform.laws.explanations import explained
from rlconform.oracles import losses
from rlconform.oracles.advantages import ADVANTAGES, RETURNS, advantages, discounted
from rlconform.protocol import NotAdapted
from rlconform.protocol.request import Rows
from rlconform.rules.advantage.estimators import (
    ESTIMATORS,
    NEED_A_GROUP,
    OPTIONS,
    SMALL_GROUP,
    TAKES,
    TWINS,
    at_live_tokens,
    by_position,
    estimate,
    fitted,
    may_refuse_a_group_of_one,
    ordinary,
    outputs,
    problem,
    request,
    with_options,
)
from rlconform.rules.shared.batches import (
    ANCHOR,
    INPUTS,
    WRONG_SHAPE,
    Response,
    group,
    live,
    options_of,
    require_token_rewards,
    responses,
    salted,
    spread,
    with_defaults,
)
from rlconform.rules.shared.offered import declared, default_trainer
from rlconform.rules.shared.settings import ESTIMATOR, KL_IN_REWARD
from rlconform.testing import Backend, Scope, Tolerance, agrees, cases, expect, for_all, require, rule
from rlconform.testing.golden import Golden
from rlconform.testing.tolerances import ADVANTAGE, BFLOAT16, LARGE_REWARDS

PAPERS = "Each estimator's paper, as cited in rlref.algorithms.advantages"
TOLERANCES = {"large-rewards": LARGE_REWARDS, "bf16": BFLOAT16, "bf16-dense": BFLOAT16}
DTYPES: dict[str, dict[str, Any]] = {name: {"dtype": "bfloat16"} for name in ("bf16", "bf16-dense")}
USUAL_DEFAULTS = {"gamma": 1.0, "lam": 1.0, "norm_adv_by_std_in_grpo": True}  # Those of the goldens.
GENERATED = ("ordinary", "unequal-groups", "observations", "dense-rewards")


def expect_formula(
    backend: Backend, seen: Rows, name: str, batch: list[Response], options: dict[str, Any], tolerance: Tolerance
) -> None:
    """Any one of the sound readings will do: of a group of one, and of what GPG counts."""
    readings = [
        advantages(name, problem(backend, batch, {**options, "gpg_counts": counts}, keeps))
        for counts in (["informative groups", "nonzero rewards"] if name == "gpg" else [None])
        for keeps in (True, False)
    ]
    expect(
        "advantages",
        seen,
        next((right for right in readings if agrees(seen, right, tolerance)), readings[0]),
        tolerance,
    )


@rule("advantage.formula", source=PAPERS, keys=ESTIMATOR, methods=("advantage",))
@cases(with_options(ADVANTAGES), input=[name for name in INPUTS if name not in DTYPES])
@cases(estimator=("grpo", "grpo_vectorized"), option=["default"], input=["equal-rewards"], held_to="should")
@cases(with_options(ADVANTAGES), input=DTYPES, artificial="bfloat16 rewards")
def formula(backend: Backend, golden: Golden, estimator: str, option: str, input: str) -> None:
    """Advantages and returns are those of the paper's formula in float64, on each class of input that training meets.

    Equal rewards give 0. GRPO's own formula in float32 divides their rounded mean by a tiny deviation, so that there it
    is a `should`. bfloat16 rewards, which no trainer produces, should be widened before they are summed.
    """
    options, tolerance = OPTIONS[option], TOLERANCES.get(input, ADVANTAGE)
    in_effect = with_defaults(backend, options)
    usual = all(in_effect.get(key, value) == options.get(key, value) for key, value in USUAL_DEFAULTS.items())
    usual = usual and option != "whitened" and backend.is_usual("groups", "rewards", "whitening")

    def check(given: list[Response]) -> None:
        batch = fitted(backend, given)
        asked = request(backend, estimator, batch, options, **DTYPES.get(input, {}))
        may_refuse = input in ("groups-of-one", "one-success") and may_refuse_a_group_of_one(backend, estimator)
        if may_refuse and backend.attempt(asked, control=ordinary(estimator), cause=SMALL_GROUP).refusal:
            return
        seen = {key: at_live_tokens(batch, rows) for key, rows in outputs(backend.call(asked)).items()}
        expect_formula(backend, seen["advantages"], estimator, batch, in_effect, tolerance)
        if estimator in RETURNS and "returns" in seen:
            expect("returns", seen["returns"], RETURNS[estimator](problem(backend, batch, in_effect)), tolerance)
        if given is INPUTS["dense-rewards"] and usual:
            golden(f"advantage/{TWINS.get(estimator, estimator)}-{option}", seen["advantages"], tolerance)

    for_all(responses(input), check, first=[INPUTS[input]], count=5 if input in GENERATED else 0)


@rule("advantage.conventions", level="should", source=PAPERS, keys=ESTIMATOR)
@cases(estimator=[name for name in ADVANTAGES if name not in NEED_A_GROUP], input=["groups-of-one"])
@cases(estimator=["gpg"], input=("ordinary", "equal-rewards"))
def conventions(backend: Backend, estimator: str, input: str) -> None:
    """A group of one keeps its reward, and GPG scales by the share of responses whose group has unequal rewards.

    With one sample a prompt, an estimator that gives 0 trains nothing. Counting zero rewards in place of equal ones
    makes the step size depend on where the reward's scale starts.
    """
    batch = fitted(backend, INPUTS[input])
    if input == "groups-of-one" and may_refuse_a_group_of_one(backend, estimator):
        asked = request(backend, estimator, batch, {})
        if backend.attempt(asked, control=ordinary(estimator), cause=SMALL_GROUP).refusal:
            return
    right = ADVANTAGES[estimator](problem(backend, batch, with_defaults(backend, {})))
    expect("advantages", estimate(backend, estimator, batch, {}), right, ADVANTAGE)


@rule(
    "advantage.precision",
    level="should",
    source="Differences between float32 numbers this close are exact",
    keys=ESTIMATOR,
)
@cases(estimator=[name for name in ADVANTAGES if name not in ("gae", "remax")])
def precision(backend: Backend, estimator: str) -> None:
    """Rewards near a million that differ by about 1 get their advantages to the usual tolerance.

    A mean that is rounded at the scale of the rewards is off by several percent of their spread.
    """
    batch = salted(group("a", [1e6, 1e6 + 1, 1e6 + 3.5]))
    seen = estimate(backend, estimator, batch, {})
    expect_formula(backend, seen, estimator, batch, with_defaults(backend, {}), ADVANTAGE)


# On each, the choices for that convention give different advantages.
DISTINGUISHING = {
    "groups": ("rloo", [Response(name, score) for name, score in zip("abab", (1.0, 0.0, 0.5, 2.0), strict=True)]),
    "rewards": ("reinforce_plus_plus", list(group("a", [1.0, 1.5, 0.5], dense=-0.25))),
    "epsilon": ("grpo", list(group("a", [0.0, 1e-9, 4e-9]))),
    "score_clamp": ("rloo", list(group("a", [0.0, 1.0, 3e6]))),
}


def _declared(scope: Scope) -> list[str]:
    if not scope.offers:
        return list(DISTINGUISHING)
    return [
        name
        for name in declared(scope)
        if name in DISTINGUISHING and DISTINGUISHING[name][0] in scope.offers.get("estimators", ())
    ]


@rule("advantage.declared", source="The adapter's own `conventions`")
@cases(convention=_declared)
def declared_conventions(backend: Backend, convention: str) -> None:
    """A stack has the convention that its adapter declares, also where ordinary batches do not show it.

    The other rules take the declaration as the truth, and send only batches that fit it.
    """
    estimator, given = DISTINGUISHING[convention]
    options = with_defaults(backend, {"norm_adv_by_std_in_grpo": True})
    read = given
    if convention == "groups" and by_position(backend):
        read = [replace(response, group=row // 2) for row, response in enumerate(given)]
    right = advantages(estimator, problem(backend, fitted(backend, read), options))
    seen = estimate(backend, estimator, given, options_of(backend, {"norm_adv_by_std_in_grpo": True}))
    size = max(abs(value) for row in right for value in row)
    scaled = [[[value / size for value in row] for row in rows] for rows in (seen, right)]
    expect("advantages, over the largest right one", scaled[0], scaled[1], ADVANTAGE)


KEYWORDS: dict[str, dict[str, Any]] = {"none": {}, "no-std": OPTIONS["no-std"], "f-norm": {"f_norm": 4.0}}


@rule("advantage.keywords", source="The estimators' own signatures", keys=ESTIMATOR, methods=("advantage",))
@cases(estimator=[name for name in ADVANTAGES if name != "gae"], keywords=["none"])
@cases(estimator=TAKES["no-std"], keywords=["no-std"])
@cases(estimator=["gpg"], keywords=["f-norm"])
def by_keywords(backend: Backend, estimator: str, keywords: str) -> None:
    """Called without a config, an estimator follows its keyword arguments and their defaults, or asks for the config.

    Recipes and notebooks call it so, and must get the numbers that the trainer gets.
    """
    batch, options = INPUTS["dense-rewards"], KEYWORDS[keywords]
    asked = request(backend, estimator, batch, options, route="keywords")
    reply = backend.attempt(asked, control=ordinary(estimator), cause="config", crashes=("AttributeError", "TypeError"))
    if not reply.refusal:
        expect_formula(backend, at_live_tokens(batch, reply.answer["advantages"]), estimator, batch, options, ADVANTAGE)


@rule("advantage.equivalent", source="verl offers the vectorised forms as drop-in replacements", keys=ESTIMATOR)
@cases(with_options(TWINS), input=("ordinary", "unequal-groups", "empty-responses"))
@cases(with_options(TWINS), input=["groups-of-one"], held_to="should")
def equivalent(backend: Backend, estimator: str, option: str, input: str) -> None:
    """A vectorised estimator gives what its plain twin gives.

    A user who changes the name for speed must get the same run. The papers leave a group of one open.
    """
    fast, plain = (estimate(backend, name, INPUTS[input], OPTIONS[option]) for name in (estimator, TWINS[estimator]))
    expect(f"advantages, against {TWINS[estimator]}", fast, plain, ADVANTAGE)


# A trainer draws the same number of samples for each prompt.
ROLLOUT = salted(
    [*group("a", [1.0, 0.0, 0.5], ("111", "10011", "1")), *group("b", [-1.0, 2.0, 0.0], ("1", "1111", "101"))]
)


def rollout_for(backend: Backend) -> list[Response]:
    if backend.has_trait("no observations"):
        return [replace(response, shape=response.shape.replace("0", "")) for response in ROLLOUT]
    return ROLLOUT


def _one_of_each_kind(scope: Scope) -> Iterator[dict[str, str]]:
    """Those that need an option, a critic or a greedy sample, and those that we have no formula for."""
    usual = [("grpo", "no-std"), ("grpo_vectorized", "no-std"), ("gae", "discounted"), ("remax", "default")]
    if "entrypoint" in scope.offers:  # A project's trainer may call them by a list of its own.
        usual[1:2] = [(name, "default") for name in ("grpo", "rloo", "reinforce_plus_plus")]
    for name, option in [*usual, *((name, "default") for name in ESTIMATORS(scope) if name not in ADVANTAGES)]:
        yield {"estimator": name, "option": option}


def _expect_of_the_trainer(what: str, seen: Rows, right: Rows) -> None:
    with explained("The advantage estimate", "trainer", usual_causes(seen, right) if what == "advantages" else ()):
        expect(what, seen, right, ADVANTAGE)


@rule(
    "advantage.dispatch",
    source="The trainer's own call must reach the estimator with all of its inputs and options",
    keys=ESTIMATOR,
    methods=("advantage",),
)
@cases(_one_of_each_kind, entrypoint=default_trainer)
@cases(estimator=["grpo"], option=["no-std"], entrypoint=["v0"])
@cases(estimator=["gae"], option=["discounted"], entrypoint=["v0"])
@cases(with_options(ESTIMATORS), entrypoint=("v0", "v1"), tier="full")
def dispatch(backend: Backend, estimator: str, option: str, entrypoint: str) -> None:
    """Every registered name gives the same through the trainer as it does when called directly.

    Options get lost on the way, fields are never fetched, and prompts are repeated in one order and grouped in another.
    """
    batch = rollout_for(backend)
    direct = request(backend, estimator, batch, OPTIONS[option])
    through, right = outputs(backend.call(replace(direct, route=entrypoint))), outputs(backend.call(direct))
    for key in (key for key in right if key in through):
        _expect_of_the_trainer(key, at_live_tokens(batch, through[key]), at_live_tokens(batch, right[key]))


@rule(
    "advantage.kl-in-reward",
    source="Ziegler et al., arXiv:1909.08593",
    keys=KL_IN_REWARD,
    given={"algorithm.use_kl_in_reward": True},
    methods=("advantage",),
)
@cases(entrypoint=["v0"], kl=["kl"], controller=["adaptive"])
@cases(entrypoint=["v1"], kl=["low_var_kl"], controller=["adaptive"])
@cases(entrypoint=("v0", "v1"), kl=("kl", "low_var_kl"), controller=("fixed", "adaptive"), tier="full")
def kl_in_reward(backend: Backend, entrypoint: str, kl: str, controller: str) -> None:
    """With `use_kl_in_reward`, each live token's reward loses β times its KL, and β adapts only afterwards.

    A penalty on tool output, or with the wrong sign, is invisible in every metric.
    """
    batch = rollout_for(backend)
    shapes = [response.shape for response in batch]
    old, reference = ([[value - 1.25 for value in response.series(step)] for response in batch] for step in (3, 7))
    penalties = [
        [losses.kl(kl, o, o, r, backend.conventions["kl_clamps"]) for o, r in zip(*rows, strict=True)]
        for rows in zip(old, reference, strict=True)
    ]
    control = {"type": controller, "kl_coef": 0.5, "horizon": 12, "target_kl": 0.01}
    options = {
        "use_kl_in_reward": True,
        "kl_penalty": kl,
        **{f"kl_ctrl.{key}": value for key, value in control.items()},
    }
    fields: dict[str, Any] = {"route": entrypoint, "ref_log_probs": spread(shapes, reference, -3.0)}
    seen = backend.call(request(backend, "rloo", batch, options, **fields))

    def less(rows: Rows, charges: Rows) -> Rows:
        return [[r - 0.5 * k for r, k in zip(*pair, strict=True)] for pair in zip(rows, charges, strict=True)]

    plain = problem(backend, batch, {})
    right = advantages("rloo", replace(plain, rewards=less(plain.rewards, penalties)))
    if backend.conventions["kl_in_reward"] == "after the baseline":
        right = less(advantages("rloo", plain), [discounted(row, 1.0) for row in penalties])
    _expect_of_the_trainer("advantages", live(shapes, seen["advantages"]), right)
    mean = sum(sum(row) / len(row) for row in penalties) / len(batch)
    adapted = 0.5 * (1 + losses.clip(mean / 0.01 - 1, -0.2, 0.2) * len(batch) / 12) if controller == "adaptive" else 0.5
    if seen["kl"] is None:
        raise NotAdapted("the stack has no metric `actor/reward_kl_penalty`")
    expect("KL and next β", [seen["kl"], seen["kl_coef"]], [mean, adapted], ADVANTAGE)


BAD_INPUTS: dict[str, dict[str, Any]] = {
    "nan-reward": {"rewards": [[0.0, 0.0, 1.0], [float("nan"), 0.0, 0.0]]},
    "wrong-shape": {"rewards": [[1.0], [0.0]]},
    "missing-group": {"groups": ["anchor"]},
    "nan-baseline": {"baselines": [0.0, float("nan")]},
    "missing-baseline": {"baselines": [0.0]},
}


@rule("advantage.bad-input", level="should", source="A wrong input must not become a wrong number", keys=ESTIMATOR)
@cases(estimator=("rloo", "grpo"), input=("nan-reward", "wrong-shape", "missing-group"), artificial="a malformed batch")
@cases(estimator=("gae", "remax"), input=("nan-reward", "wrong-shape"), artificial="a malformed batch")
@cases(estimator=["remax"], input=("nan-baseline", "missing-baseline"), artificial="a malformed batch")
def bad_input(backend: Backend, estimator: str, input: str) -> None:
    """A reward that is not finite, or a tensor of the wrong shape, is refused.

    One NaN spreads over its group, and an optimizer that skips such steps then hides it. Broadcasting hides a shape.
    """
    require_token_rewards(backend)
    asked = request(backend, estimator, ANCHOR, {}, **BAD_INPUTS[input])
    cause = "nan|finite" if input.startswith("nan") else WRONG_SHAPE
    refusal = backend.attempt(asked, control=ordinary(estimator), cause=cause).refusal
    require(refusal, "the input was accepted, and gave numbers", expected="a refusal", observed=False)
