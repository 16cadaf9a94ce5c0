"""The papers' losses, as plain loops in float64. A response is the list of its live tokens' values.

A loss takes its input twice: as `x`, and as `frozen`, through which no gradient flows. Gradients are finite
differences.
"""

from collections.abc import Callable, Mapping
from math import exp, inf, log, prod
from statistics import fmean
from typing import Any

from rlconform.protocol.conventions import USUAL

Row = list[float]
Rows = list[Row]
Options = Mapping[str, Any]  # With the conventions among them.

DEFAULTS = {"clip_ratio": 0.2, "clip_ratio_c": 3.0, "tau_pos": 1.0, "tau_neg": 1.05, **USUAL}


def clip(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)


def value_and_gradient(loss: Callable[[Rows, Rows], float], x: Rows, step: float = 1e-6) -> tuple[float, Rows]:
    def moved(row: int, column: int, by: float) -> float:
        return loss(
            [[v + by if (r, c) == (row, column) else v for c, v in enumerate(values)] for r, values in enumerate(x)], x
        )

    slopes = [
        [(moved(r, c, step) - moved(r, c, -step)) / (2 * step) for c in range(len(row))] for r, row in enumerate(x)
    ]
    return loss(x, x), slopes


def aggregate(losses: Rows, mode: str, scale: float, tokens: int | None = None, rows: int | None = None) -> float:
    """`tokens` and `rows` count the whole batch, of which `losses` may be a part."""
    total = sum(map(sum, losses))
    tokens, rows = tokens or sum(map(len, losses)) or 1, rows or sum(map(bool, losses)) or 1
    return {
        "token-mean": total / tokens,
        "token-sum": total,
        "seq-mean-token-sum": total / rows,
        "seq-mean-token-sum-norm": total / rows / scale,
        "seq-mean-token-mean": sum(fmean(row) for row in losses if row) / rows,
    }[mode]


def _range(options: Options) -> tuple[float, float]:
    low, high = (options.get(f"clip_ratio_{side}") for side in ("low", "high"))
    return options["clip_ratio"] if low is None else low, options["clip_ratio"] if high is None else high


def _surrogate(ratio: float, advantage: float, options: Options) -> float:
    low, high = _range(options)
    return min(ratio * advantage, clip(ratio, 1 - low, 1 + high) * advantage)


def _gain(name: str, x: Row, frozen: Row, old: Row, advantages: Row, t: int, options: Options) -> float:
    """What token `t` of one response contributes to the objective."""
    (low, high), ratio, advantage = _range(options), exp(x[t] - old[t]), advantages[t]
    if name == "vanilla":
        gain = _surrogate(ratio, advantage, options)
        return max(gain, options["clip_ratio_c"] * advantage) if advantage < 0 else gain
    if name == "gspo" and options["gspo_gradient"] == "by sequence":
        return _surrogate(exp((sum(x) - sum(old)) / len(old)), advantage, options)
    if name == "gspo":
        of_sequence = exp((sum(frozen) - sum(old)) / len(old))
        return _surrogate(of_sequence * exp(x[t]) / exp(frozen[t]), advantage, options)
    if name == "cispo":
        floor = 0.0 if options["cispo_clip"] == "above" else 1 - low
        return clip(exp(frozen[t] - old[t]), floor, 1 + high) * advantage * x[t]
    if name == "sapo":
        tau = options["tau_pos"] if advantage > 0 else options["tau_neg"]
        return 4 / tau / (1 + exp(-tau * (ratio - 1))) * advantage
    if name == "geo_mean":
        logs = [min(x[k] - old[k], high) if advantages[k] > 0 else max(x[k] - old[k], -low) for k in range(len(x))]
        return exp(fmean(value if advantages[k] else 0.0 for k, value in enumerate(logs))) * fmean(advantages)
    return {"gpg": advantage * x[t]}[name]


POLICY_LOSSES = ("vanilla", "gspo", "cispo", "sapo", "geo_mean", "gpg")
PER_RESPONSE = ("gspo", "sapo", "geo_mean")


def policy_losses(
    name: str, x: Rows, frozen: Rows, old: Rows, advantages: Rows, weights: Rows, options: Options
) -> Rows:
    losses = []
    for *row, weight in zip(x, frozen, old, advantages, weights, strict=True):
        if name == "geo_mean":
            weight = [prod(weight) ** (1 / len(weight)) for _ in weight]
        gains = (_gain(name, row[0], row[1], row[2], row[3], t, {**DEFAULTS, **options}) for t in range(len(weight)))
        losses.append([-w * gain for w, gain in zip(weight, gains, strict=True)])
    return losses


KL_ALIASES = {"kl": "k1", "mse": "k2", "low_var_kl": "k3"}


def kl(name: str, x: float, frozen: float, reference: float, clamps: Mapping[str, float] = USUAL["kl_clamps"]) -> float:
    """The `+` forms have the value of their base, and the gradient of k2."""
    if name.endswith("+"):
        base = kl(name[:-1], frozen, frozen, reference, clamps)
        return base + kl("k2", x, x, reference, {}) - kl("k2", frozen, frozen, reference, {})
    difference = x - reference
    forms = {"k1": difference, "abs": abs(difference), "k2": difference**2 / 2}
    forms["k3"] = exp(min(-difference, 50)) - 1 + difference
    name = KL_ALIASES.get(name, name)
    return clip(forms[name], -clamps.get(name, inf), clamps.get(name, inf))


def value_error(prediction: float, old: float, target: float, cliprange: float) -> float:
    return max((prediction - target) ** 2, (clip(prediction, old - cliprange, old + cliprange) - target) ** 2) / 2


def log_softmax(logits: Row) -> Row:
    top = max(logits)
    return [value - top - log(sum(exp(other - top) for other in logits)) for value in logits]


def entropy(logits: Row) -> float:
    return -sum(exp(value) * value for value in log_softmax(logits) if exp(value))
