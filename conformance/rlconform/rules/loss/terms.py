"""The other terms of a loss: aggregation, KL, the value loss, entropy and importance weights."""

import math
from dataclasses import replace
from statistics import fmean
from typing import Any

from rlconform.oracles import losses
from rlconform.protocol.maths import Aggregate, FromLogits, ImportanceWeights, Kl, KlController, ValueLoss
from rlconform.protocol.request import Rows
from rlconform.rules.shared.batches import MODES, WRONG_SHAPE, live, mask_of, require_signal, spread
from rlconform.rules.shared.settings import KL_IN_REWARD, KL_LOSS, LOSS
from rlconform.testing import Backend, agrees, cases, expect, require, rule
from rlconform.testing.tolerances import BFLOAT16, FLOAT32, LARGE_LOGITS

SHAPES, VALUES = ["111", "1", "10011"], [[1.0, -0.5, 2.0], [3.0], [0.25, 0.5, -1.0]]
AGGREGATES: dict[str, tuple[list[str], Rows, float, dict[str, Any]]] = {
    "ordinary": (SHAPES, VALUES, 9.0, {}),
    "masked-nan": (["10"], [[1.0]], math.nan, {}),
    "empty-response": (["", *SHAPES], [[], *VALUES], 9.0, {}),
    "part-of-a-batch": (
        SHAPES,
        VALUES,
        9.0,
        {"dp_size": 2, "batch_num_tokens": 20, "global_batch_size": 8, "loss_scale_factor": 16},
    ),
    "one-token": (["1"], [[2.0]], 0.0, {}),
    "batch-of-one-token": (["1"], [[2.0]], 0.0, {"batch_num_tokens": 1, "global_batch_size": 1}),
}


@rule(
    "loss.aggregation", source="verl's `agg_loss`; Yu et al., arXiv:2503.14476; Liu et al., arXiv:2503.20783", keys=LOSS
)
@cases(mode=MODES, input=[name for name in AGGREGATES if name != "masked-nan"])
@cases(mode=MODES, input=["masked-nan"], artificial="a NaN at a masked position")
def aggregation(backend: Backend, mode: str, input: str) -> None:
    """Each mode gives its formula over the live tokens, divided by the sizes of the whole batch.

    An empty response may count in a mean over responses or not.
    """
    backend.require_offered("modes", mode)
    shapes, values, junk, whole = AGGREGATES[input]
    if mode != "seq-mean-token-sum-norm":
        whole = {key: value for key, value in whole.items() if key != "loss_scale_factor"}
    result = backend.call(Aggregate(mode=mode, values=spread(shapes, values, junk), mask=mask_of(shapes), whole=whole))
    seen = [result["loss"], live(shapes, result["gradient"])]
    scale = whole.get("loss_scale_factor", max(map(len, shapes)))
    tokens = whole.get("batch_num_tokens")

    def reading(rows: int | None) -> list[Any]:
        return list(
            losses.value_and_gradient(
                lambda x, _: losses.aggregate(x, mode, scale, tokens, rows) * whole.get("dp_size", 1), values
            )
        )

    counting_empty = reading(whole.get("global_batch_size", len(shapes)))
    right = counting_empty if agrees(seen, counting_empty, FLOAT32) else reading(whole.get("global_batch_size"))
    expect("loss or gradient", seen, right, FLOAT32)


@rule("loss.aggregation-edges", level="should", source="A wrong input must not become a wrong number", keys=LOSS)
@cases(
    mode=("token-mean", "seq-mean-token-mean"),
    input=("nothing-live", "no-global-size", "wrong-shape"),
    artificial="a malformed batch",
)
@cases(mode=["token-meen"], input=["unknown-mode"])
def aggregation_edges(backend: Backend, mode: str, input: str) -> None:
    """A batch with no live token has a loss of zero. A call that cannot be right is refused.

    On several ranks, a mean that falls back on its own rank's count is wrong by the ranks' difference in length.
    """
    values, mask = spread(SHAPES, VALUES), mask_of(SHAPES)
    if input == "nothing-live":
        require_signal("gradients", backend.call(Aggregate(mode=mode, values=values, mask=mask, whole={}))["gradient"])
        expect("loss", backend.call(Aggregate(mode=mode, values=values, mask=[[0] * 5] * 3, whole={}))["loss"], 0.0)
        return
    control = Aggregate(mode="token-mean" if input == "unknown-mode" else mode, values=values, mask=mask, whole={})
    asked, cause = {
        "no-global-size": (replace(control, whole={"dp_size": 2}), "dp_size|batch_num_tokens|global_batch_size"),
        "wrong-shape": (replace(control, values=values[:1]), WRONG_SHAPE),
        "unknown-mode": (replace(control, mode=mode), f"{mode}|mode"),
    }[input]
    refusal = backend.attempt(asked, control=control, cause=cause).refusal
    require(refusal, "the call was accepted, and gave a number", expected="a refusal", observed=False)


KL_NAMES = [name + plus for name in ("kl", "k1", "abs", "mse", "k2", "low_var_kl", "k3") for plus in ("", "+")]


@rule("loss.kl", source="Schulman, Approximating KL Divergence (2020)", keys=KL_LOSS)
@cases(name=KL_NAMES, input=["ordinary"])
@cases(name=KL_NAMES, input=["far-apart"], artificial="a log-ratio beyond any clamp")
def kl(backend: Backend, name: str, input: str) -> None:
    """Every KL name gives its estimator. A `+` form has its base's value, and the gradient of k2.

    k1 and k3 have the right mean but not the right gradient, which is why the `+` forms exist.
    """
    policy, reference = [[-0.5, -2.0, -1.0, -3.0]], [-1.0, -0.25, -1.0, -2.875]
    if input == "far-apart":
        policy, reference = [[-100.0, -4.0, -3.0, -1.0]], [-1.0, -1.0, -0.5, -9.0]
    clamps = backend.conventions["kl_clamps"]
    if input == "far-apart" and losses.KL_ALIASES.get(name, name) == "k3" and "k3" not in clamps:
        policy[0][0] = -13.0  # Beyond the usual clamp, and within float32.
    seen = backend.call(Kl(name=name, log_probs=policy, ref_log_probs=[reference]))

    def each(x: Rows, frozen: Rows) -> list[float]:
        return [losses.kl(name, *token, clamps) for token in zip(x[0], frozen[0], reference, strict=True)]

    gradient = losses.value_and_gradient(lambda x, frozen: sum(each(x, frozen)), policy, 1e-5)[1]
    expect("KL or gradient", seen, {"kl": [each(policy, policy)], "gradient": gradient}, FLOAT32)


@rule("loss.kl-controller", source="Ziegler et al., arXiv:1909.08593, section 2.2", keys=KL_IN_REWARD)
@cases(controller=("fixed", "adaptive"))
def kl_controller(backend: Backend, controller: str) -> None:
    """A fixed β stays. An adaptive one moves with the KL's relative error, which is clipped to 20%.

    With the sign crossed, the penalty grows just when it is not needed.
    """
    updates, beta, right = [(0.5, 32), (0.0, 16), (0.11, 64), (0.09, 8)], 0.25, []
    for current, count in updates:
        if controller == "adaptive":
            beta *= 1 + losses.clip(current / 0.1 - 1, -0.2, 0.2) * count / 100
        right.append(beta)
    options = {"type": controller, "kl_coef": 0.25, "target_kl": 0.1, "horizon": 100}
    expect("β after each update", backend.call(KlController(options=options, updates=updates)), right, FLOAT32)


@rule("loss.value", source="Engstrom et al., arXiv:2005.12729")
@cases(mode=MODES, junk=["finite"])
@cases(mode=["token-mean"], junk=["nan"], artificial="a NaN at a masked position")
def value(backend: Backend, mode: str, junk: str) -> None:
    """The value loss is half the larger of the clipped and the unclipped squared error.

    With the smaller, or with the clip around the return, the critic can move without bound in one step.
    """
    backend.require_offered("modes", mode)
    shapes, old = ["1111", "101"], [[0.0, 1.0, -1.0, 0.5], [0.25, 2.0]]
    predictions, returns = [[0.125, 2.0, -2.0, 1.5], [-0.5, 1.0]], [[1.0, 3.0, -3.0, 0.0], [1.0, 0.5]]

    def errors(x: Rows, cliprange: float = 0.25) -> Rows:
        return [
            [losses.value_error(*token, cliprange) for token in zip(*rows, strict=True)]
            for rows in zip(x, old, returns, strict=True)
        ]

    fields = {"predictions": predictions, "old_values": old, "returns": returns}
    padded: dict[str, Any] = {
        key: spread(shapes, rows, math.nan if junk == "nan" else 9.0) for key, rows in fields.items()
    }
    seen = backend.call(ValueLoss(mode=mode, cliprange=0.25, mask=mask_of(shapes), **padded))
    right = losses.value_and_gradient(lambda x, _: losses.aggregate(errors(x), mode, 4), predictions)
    expect("loss or gradient", [seen["loss"], live(shapes, seen["gradient"])], list(right), FLOAT32)
    pairs = zip(sum(errors(predictions), []), sum(errors(predictions, math.inf), []), strict=True)  # noqa: RUF017
    expect("share of clipped tokens", seen["clipped"], fmean(bounded > free for bounded, free in pairs), FLOAT32)


@rule("loss.value-masked-gradient", level="should", source="A NaN in the gradient of any position reaches the weights")
@cases(artificial="a NaN at a masked position")
def value_masked_gradient(backend: Backend) -> None:
    """The value loss has a gradient of zero at a masked position that holds NaN.

    Selecting the live terms of a loss keeps its value finite, and not its gradient.
    """
    predictions, others = [[1.0, math.nan]], [[0.5, math.nan]]
    asked = ValueLoss(
        mode="token-mean", cliprange=0.25, mask=[[1, 0]], predictions=predictions, old_values=others, returns=others
    )
    ((live_token, masked),) = backend.call(asked)["gradient"]
    require(live_token, "the value loss has no gradient", expected="one at the live token", observed=live_token)
    expect("gradient", [[0.0, masked]], [[0.0, 0.0]])


LOGITS = {
    "ordinary": [[0.5, -1.0, 2.0, 0.0], [0.0, 0.0, 0.0, 0.0]],
    "large": [[128.0, 127.0, -128.0, 126.5], [-96.0, -96.5, -97.0, -128.0]],
    "bf16": [[0.5, -1.0, 2.0, 0.0], [1.0, 1.5, 0.25, -2.0]],
}


@rule("loss.logits", source="The definitions of the softmax and of entropy")
@cases(quantity=("log_probs", "entropy"), input=LOGITS)
def logits(backend: Backend, quantity: str, input: str) -> None:
    """Log-probabilities and entropy, and their gradients, follow from the logits, however large those are.

    An entropy without a gradient makes `entropy_coeff` a key with no effect.
    """
    check_from_logits(backend, quantity, input)


def check_from_logits(backend: Backend, quantity: str, input: str) -> None:
    labels, dtype = [2, 1], "bfloat16" if input == "bf16" else "float32"
    seen = backend.call(FromLogits(name=quantity, logits=LOGITS[input], labels=labels, dtype=dtype))

    def each(x: Rows) -> list[float]:
        return [
            losses.entropy(row) if quantity == "entropy" else losses.log_softmax(row)[label]
            for row, label in zip(x, labels, strict=True)
        ]

    right = {
        "values": each(LOGITS[input]),
        "gradient": losses.value_and_gradient(lambda x, _: sum(each(x)), LOGITS[input])[1],
    }
    expect(quantity, seen, right, {"bf16": BFLOAT16, "large": LARGE_LOGITS}.get(input, FLOAT32))


@rule("loss.importance-weights", source="Ionides, Truncated Importance Sampling (2008)")
@cases(level=("token", "sequence"))
def importance_weights(backend: Backend, level: str) -> None:
    """An importance weight is the ratio of the trainer's probability to the sampler's, truncated, and has no gradient.

    With a gradient, the update would optimise the mismatch between the two.
    """
    shapes, differences = ["111", "101", "1"], [[0.25, 1.0, -0.5], [-0.25, -0.5], [0.125]]
    old = spread(shapes, [[value - 2 for value in row] for row in differences], -0.5)
    options = {"rollout_is": level, "rollout_is_threshold": 1.5}
    seen = backend.call(
        ImportanceWeights(
            options=options,
            old_log_probs=old,
            rollout_log_probs=[[-2.0] * 3] * 3,
            mask=mask_of(shapes),
        )
    )
    right = [[min(math.exp(sum(row) if level == "sequence" else value), 1.5) for value in row] for row in differences]
    expect("weights", live(shapes, seen["weights"]), right, FLOAT32)
    expect("presence of a gradient", seen["requires_grad"], False)
