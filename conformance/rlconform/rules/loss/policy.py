"""Policy losses: their values and gradients, and what holds for any of them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from hypothesis import strategies as st

from rlconform.oracles import losses
from rlconform.oracles.losses import PER_RESPONSE
from rlconform.protocol import NotAdapted, Unsupported
from rlconform.protocol.maths import Loss, LossWithMetrics, PolicyLoss
from rlconform.protocol.request import Rows
from rlconform.rules.shared.batches import (
    MODES,
    finite,
    live,
    mask_of,
    offered,
    options_of,
    require_signal,
    spread,
    with_defaults,
)
from rlconform.rules.shared.settings import LOSS
from rlconform.testing import Backend, Scope, Tolerance, agrees, cases, expect, for_all, require, rule
from rlconform.testing.golden import Golden
from rlconform.testing.tolerances import BFLOAT16, FLOAT32

PAPERS = "Each loss's paper, as cited in rlref.algorithms.policy_losses"
LOSSES = offered("losses", losses.POLICY_LOSSES)
# Their papers weigh every response equally. A stack may keep to that, or follow `loss_agg_mode`.
# They treat a set share of the batch's tokens apart, and so depend on the batch by design.
SELECT_TOKENS = ("clip_cov", "kl_cov")
# Documented to compute their importance weights themselves.
OWN_WEIGHTS = ("bypass_mode", "dppo", "rollout_is", "vespo")

ASYMMETRIC = {"clip_ratio": 0.3, "clip_ratio_low": 0.1, "clip_ratio_high": 0.4, "clip_ratio_c": 2.0}
OPTIONS: dict[str, dict[str, Any]] = {
    "default": {},
    "asymmetric": {**ASYMMETRIC, "tau_pos": 0.5, "tau_neg": 2.0},
    "symmetric": {"clip_ratio": 0.35, "clip_ratio_low": None, "clip_ratio_high": None},
}
READ_BY = {"clip_ratio_c": "vanilla", "tau_pos": "sapo", "tau_neg": "sapo"}  # The others are for any loss.
# On both sides of each clip in OPTIONS, on none of them, and exact in bfloat16.
LOG_RATIOS = [0.0, -0.0625, 0.125, -0.15625, 0.25, -0.3125, 0.375, -0.75, 0.875, 1.25]


@dataclass(frozen=True)
class Row:
    shape: str
    advantage: float
    log_ratios: tuple[float, ...]
    slope: float = 0.0  # By which the advantage grows from token to token, as GAE's does.


@dataclass(frozen=True)
class Tokens:
    rows: tuple[Row, ...]
    weighted: bool = False

    def column(self, value: Any) -> Rows:
        return [[value(row, t) for t in range(row.shape.count("1"))] for row in self.rows]

    @property
    def shapes(self) -> list[str]:
        return [row.shape for row in self.rows]

    @property
    def fields(self) -> dict[str, Rows]:
        return {
            "log_probs": self.column(lambda row, t: -1.5 - t / 4 + row.log_ratios[t % len(row.log_ratios)]),
            "old_log_probs": self.column(lambda row, t: -1.5 - t / 4),
            "advantages": self.column(lambda row, t: row.advantage + row.slope * t),
            "weights": self.column(
                lambda row, t: (0.5, 1.5, 0.75)[(t + len(row.log_ratios)) % 3] if self.weighted else 1.0
            ),
        }


BOTH_SIDES = Tokens(
    (
        *(Row("1" * 10, advantage, tuple(LOG_RATIOS)) for advantage in (1.0, -0.5)),
        *(Row("11", advantage, (ratio,)) for advantage in (0.25, -2.0) for ratio in (-0.75, -0.15625, 0.25, 1.25)),
    )
)
RAGGED = Tokens((Row("111", 1.0, (0.125, 0.875)), Row("1", -0.5, (-0.75,)), Row("10011", -2.0, (0.0, 1.25, -0.0625))))
INPUTS = {
    "clips": BOTH_SIDES,
    "on-policy": Tokens((Row("111", 1.0, (0.0,)), Row("1", -0.5, (0.0,)), Row("11", 0.0, (0.0,)))),
    "token-advantages": Tokens((Row("1111", -1.0, (0.375, -0.3125), 0.75), Row("101", 0.5, (0.125,), -1.0))),
    "weights": replace(RAGGED, weighted=True),
    "empty-response": Tokens((*RAGGED.rows, Row("", 1.0, (0.0,)))),
    "bf16": RAGGED,
}
ROW = st.builds(
    Row,
    st.sampled_from(["1", "11", "101", "1110"]),
    st.sampled_from([1.0, -1.0, 0.5, -2.0]),
    st.lists(st.sampled_from(LOG_RATIOS), min_size=1, max_size=3).map(tuple),
)
GENERATED = st.lists(ROW, min_size=1, max_size=3).map(lambda rows: Tokens(tuple(rows)))


def options_for(backend: Backend, loss: str, options: dict[str, Any]) -> dict[str, Any]:
    return options_of(backend, {key: value for key, value in options.items() if READ_BY.get(key, loss) == loss})


def _request(name: str, tokens: Tokens, mode: str, options: Any = (), junk: float = 0.0) -> PolicyLoss:
    fields = {key: spread(tokens.shapes, rows, junk) for key, rows in tokens.fields.items()}
    return PolicyLoss(
        name=name,
        mode=mode,
        options=dict(options),
        mask=mask_of(tokens.shapes),
        log_probs=fields["log_probs"],
        old_log_probs=fields["old_log_probs"],
        advantages=fields["advantages"],
        weights=fields["weights"] if tokens.weighted else None,
    )


def ask(
    backend: Backend, name: str, tokens: Tokens, mode: str, options: Any = (), junk: float = 0.0, **changes: Any
) -> LossWithMetrics:
    """Of a loss that has a gradient at all. `junk` lies in the masked positions."""
    backend.require_offered("losses", name)
    backend.require_offered("modes", mode)
    plain = INPUTS["on-policy"]
    require_signal("gradients", live(plain.shapes, backend.call(_request(name, plain, mode))["gradient"]))
    return backend.call(replace(_request(name, tokens, mode, options, junk), **changes))


def measure(
    backend: Backend, name: str, tokens: Tokens, mode: str = "token-mean", *arguments: Any, **changes: Any
) -> Loss:
    """With the gradient at the live tokens."""
    answer = ask(backend, name, tokens, mode, *arguments, **changes)
    return {"loss": answer["loss"], "gradient": live(tokens.shapes, answer["gradient"])}


def expect_formula(seen: Loss, name: str, tokens: Tokens, mode: str, options: Any, tolerance: Tolerance) -> None:
    x, *others = tokens.fields.values()
    width = max(map(len, tokens.shapes))

    def reading(mode: str, rows: int | None) -> dict[str, Any]:
        def loss(x: Rows, frozen: Rows) -> float:
            return losses.aggregate(
                losses.policy_losses(name, x, frozen, others[0], others[1], others[2], options), mode, width, rows=rows
            )

        return dict(zip(seen, losses.value_and_gradient(loss, x), strict=True))

    # An empty response may count in a mean over responses or not.
    modes = dict.fromkeys(["seq-mean-token-mean", mode] if name in PER_RESPONSE else [mode])
    readings = (reading(mode, rows) for mode in modes for rows in {None, None if all(tokens.shapes) else len(x)})
    right = next((right for right in readings if agrees(seen, right, tolerance)), None)
    expect("loss or gradient", seen, right or reading(next(iter(modes)), None), tolerance)


@rule("loss.formula", source=PAPERS, keys=LOSS, methods=("loss",))
@cases(loss=losses.POLICY_LOSSES, option=OPTIONS, input=["clips"])
@cases(loss=losses.POLICY_LOSSES, option=["asymmetric"], input=INPUTS)
def formula(backend: Backend, golden: Golden, loss: str, option: str, input: str) -> None:
    """A policy loss and its gradient are those of the paper's formula in float64, on both sides of every clip.

    A misplaced stop-gradient leaves the value right, and a crossed pair of bounds shows only off-policy.
    """
    tolerance, dtype = (BFLOAT16, "bfloat16") if input == "bf16" else (FLOAT32, "float32")
    mode = "seq-mean-token-mean" if loss in PER_RESPONSE else "token-mean"

    options = options_for(backend, loss, OPTIONS[option])

    def check(tokens: Tokens) -> None:
        seen = measure(backend, loss, tokens, mode, options, dtype=dtype)
        expect_formula(seen, loss, tokens, mode, with_defaults(backend, options), tolerance)
        usual = options_of(backend, ASYMMETRIC) == ASYMMETRIC and (loss != "cispo" or backend.is_usual("cispo_clip"))
        if tokens is BOTH_SIDES and option == "asymmetric" and usual:
            golden(f"loss/{loss}", seen, tolerance)

    for_all(GENERATED, check, first=[INPUTS[input]], count=6 if input == "clips" else 0)


@rule("loss.mode", source="verl's `loss_agg_mode`", keys=LOSS, methods=("loss",))
@cases(loss=losses.POLICY_LOSSES, mode=MODES)
def follows_mode(backend: Backend, loss: str, mode: str) -> None:
    """A loss is aggregated as `loss_agg_mode` says, unless its paper fixes the mode.

    The modes weigh long and short responses differently, and length is what RL most readily learns.
    """
    expect_formula(measure(backend, loss, RAGGED, mode), loss, RAGGED, mode, with_defaults(backend, {}), FLOAT32)


@rule("loss.per-response", level="should", source=PAPERS, keys=LOSS)
@cases(loss=("sapo", "geo_mean"))
def per_response(backend: Backend, loss: str) -> None:
    """SAPO and GMPO weigh every response equally under the default mode too, as their papers do.

    A user who sets only the loss's name expects the paper's algorithm.
    """
    expect(
        "loss or gradient",
        measure(backend, loss, RAGGED),
        measure(backend, loss, RAGGED, "seq-mean-token-mean"),
        FLOAT32,
    )


def batch_independent(scope: Scope) -> list[str]:
    return [name for name in LOSSES(scope) if name not in SELECT_TOKENS]


@rule("loss.masked", source="A masked token is not the policy's", keys=LOSS)
@cases(loss=LOSSES, mode=("token-mean", "seq-mean-token-mean"), junk=["finite"])
@cases(loss=LOSSES, mode=("token-mean", "seq-mean-token-mean"), junk=["nan"], artificial="a NaN at a masked position")
def masked(backend: Backend, loss: str, mode: str, junk: str) -> None:
    """What the masked positions hold changes neither the loss nor the gradient, which is zero there.

    Multiplying by the mask does not remove a NaN. That comes from no trainer itself, so that those cases are a
    `should`.
    """
    tokens = RAGGED if backend.has_trait("no importance weights") else INPUTS["weights"]
    dirty = ask(backend, loss, tokens, mode, junk=math.nan if junk == "nan" else 1.5)
    clean = measure(backend, loss, tokens, mode)
    expect("loss", dirty["loss"], clean["loss"], FLOAT32)
    expect("gradient", live(tokens.shapes, dirty["gradient"]), clean["gradient"], FLOAT32)
    if junk == "finite":
        expect("gradient", dirty["gradient"], spread(tokens.shapes, clean["gradient"]), FLOAT32)


@rule(
    "loss.masked-gradient",
    level="should",
    source="A NaN in the gradient of any position reaches the weights",
    keys=LOSS,
)
@cases(loss=LOSSES, artificial="a NaN at a masked position")
def masked_gradient(backend: Backend, loss: str) -> None:
    """The gradient is zero at a masked position that holds NaN.

    Selecting the live terms of a loss keeps its value finite, and not its gradient.
    """
    gradient = ask(backend, loss, RAGGED, "token-mean", junk=math.nan)["gradient"]
    expect("gradient", gradient, spread(RAGGED.shapes, live(RAGGED.shapes, gradient)))


@rule("loss.duplicate", source="A mean does not grow with the batch", keys=LOSS)
@cases(loss=batch_independent, mode=[mode for mode in MODES if mode != "token-sum"])
def duplicate(backend: Backend, loss: str, mode: str) -> None:
    """A batch that holds every response twice has the same loss.

    Otherwise the learning rate is tied to the batch size.
    """
    twice = Tokens(RAGGED.rows * 2)
    expect("loss", measure(backend, loss, twice, mode)["loss"], measure(backend, loss, RAGGED, mode)["loss"], FLOAT32)


@rule("loss.split", source="Gradient accumulation and data parallelism add up the micro-batches' losses", keys=LOSS)
@cases(loss=batch_independent, mode=MODES)
def split(backend: Backend, loss: str, mode: str) -> None:
    """Given the sizes of the whole batch, the losses of its parts add up to the loss of the whole.

    A loss that averages over its own micro-batch has a gradient that grows with the number of micro-batches.
    """
    scale = {"loss_scale_factor": 8} if mode == "seq-mean-token-sum-norm" else {}
    whole = {"batch_num_tokens": 7, "global_batch_size": 3, **scale}
    parts = [
        measure(backend, loss, Tokens(rows), mode, whole={**whole, "dp_size": 2})
        for rows in (RAGGED.rows[:1], RAGGED.rows[1:])
    ]
    right = measure(backend, loss, RAGGED, mode, whole=scale)["loss"]
    expect("mean of two ranks' losses", fmean(part["loss"] for part in parts), right, FLOAT32)


@rule("loss.weights", source="Importance sampling multiplies each token's term by its weight", keys=LOSS)
@cases(loss=lambda scope: [name for name in LOSSES(scope) if name not in OWN_WEIGHTS])
def weights(backend: Backend, loss: str) -> None:
    """Importance weights of one half, on every token, halve the loss and the gradient.

    A loss that drops the argument turns rollout correction off without a word.
    """
    halved = measure(backend, loss, RAGGED, weights=spread(RAGGED.shapes, RAGGED.column(lambda *_: 0.5), 0.5))
    plain = measure(backend, loss, RAGGED)
    expect(
        "loss or gradient",
        halved,
        {"loss": plain["loss"] / 2, "gradient": [[g / 2 for g in row] for row in plain["gradient"]]},
        FLOAT32,
    )


@rule("loss.on-policy", source="The policy gradient theorem", keys=LOSS)
@cases(loss=LOSSES)
def on_policy(backend: Backend, loss: str) -> None:
    """On the policy that sampled, every loss makes a token likelier exactly if its advantage is positive.

    This is all that a loss of a fork's own must share with the others.
    """
    tokens = INPUTS["on-policy"]
    signs = [[(g < 0) - (g > 0) for g in row] for row in measure(backend, loss, tokens)["gradient"]]
    expect("direction of the update", signs, tokens.column(lambda row, _: (row.advantage > 0) - (row.advantage < 0)))


@rule("loss.extreme-ratio", level="should", source="exp(89) overflows float32", keys=LOSS)
@cases(loss=LOSSES, artificial="a ratio that overflows float32")
def extreme_ratio(backend: Backend, loss: str) -> None:
    """A token whose log-probability has moved by 100 leaves the loss and the gradient finite.

    A sampler and a trainer can disagree this much on a single token, which then costs the whole update.
    """
    rows = tuple(Row("1", advantage, (ratio,)) for advantage in (1.0, -1.0) for ratio in (0.0, -100.0))
    seen = measure(backend, loss, Tokens(rows), old_log_probs=[[-101.5], [-1.5]] * 2)
    require(
        finite(list(seen.values())), "the loss or its gradient is not finite", expected="finite values", observed=seen
    )


def clipped_shares(name: str, tokens: Tokens) -> Iterator[tuple[str, float]]:
    ratios = [
        [math.exp(value) for value in row]
        for row in tokens.column(lambda row, t: row.log_ratios[t % len(row.log_ratios)])
    ]
    if name == "gspo":
        ratios = [[math.prod(row) ** (1 / len(row))] * len(row) for row in ratios]
    pairs = [pair for rows in zip(ratios, tokens.fields["advantages"], strict=True) for pair in zip(*rows, strict=True)]
    beyond = ((r > 1.4 and (a > 0 or name == "cispo")) or (r < 0.9 and (a < 0 or name == "cispo")) for r, a in pairs)
    yield "actor/pg_clipfrac", fmean(beyond)
    if name == "vanilla":
        yield "actor/pg_clipfrac_lower", fmean(r > 2 and a < 0 for r, a in pairs)
        yield "actor/ppo_kl", fmean(-math.log(r) for r, _ in pairs)


@rule("loss.diagnostics", level="should", source="verl's metric names", keys=LOSS)
@cases(loss=("vanilla", "gspo", "cispo"))
def diagnostics(backend: Backend, loss: str) -> None:
    """The reported share of clipped tokens, and the reported KL to the sampling policy, are the real ones.

    They are how a user sees that a run has gone too far off-policy.
    """
    tokens = Tokens((*BOTH_SIDES.rows, Row("111", 1.0, (0.875,))))  # More are clipped than would be on the other side.
    if options_of(backend, ASYMMETRIC) != ASYMMETRIC:
        raise Unsupported("the stack has no separate bounds for its clips")
    metrics = ask(backend, loss, tokens, "token-mean", ASYMMETRIC)["metrics"]
    right = dict(clipped_shares(loss, tokens))
    if metrics is None:
        raise NotAdapted("the stack does not report under verl's metric names")
    expect("metrics", {key: metrics.get(key) for key in right}, right, FLOAT32)
