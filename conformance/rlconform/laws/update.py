"""From a batch to new weights."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from rlconform.laws import explanations
from rlconform.laws.explanations import Explanation, by_a_factor, explained
from rlconform.oracles.losses import KL_ALIASES, PER_RESPONSE, POLICY_LOSSES
from rlconform.protocol import Unsupported
from rlconform.protocol.record import Record, RecordedStep, Row
from rlconform.protocol.request import Settings
from rlconform.testing import Oracle, agrees, expect, law, live, require
from rlconform.testing.tolerances import GRADIENT

PLAIN_PASS = "A plain forward and backward pass over each sample alone"
NEEDS = ["settings.loss", "weights", "rows", "updates.gradient"]
# A row's fields, under the oracle's names.
FIELDS = {name: name for name in ("old_log_probs", "ref_log_probs", "advantages", "weights", "returns")}
FIELDS["old_values"] = "values"
SUBJECTS = {"actor": "The actor", "critic": "The critic", "sft": "The SFT trainer"}
NO_GRADIENT = 1e-6
FEW_ROWS = 4  # Up to so many, every way to fill the micro-batches is tried.


class PlainUpdate:
    """A step's first update, as the oracle computes it: as configured, or with a mistake."""

    def __init__(self, record: Record, step: RecordedStep, oracle: Oracle) -> None:
        self.settings, self.step, self.oracle = record["settings"], step, oracle
        self.rows, self.role = [row for row in step["rows"] if any(row["mask"])], self.settings.get("role", "actor")
        self.tolerance, self.update = GRADIENT[self.settings.get("dtype", "float32")], step["updates"][0]
        self.seen = [self.update["gradient"], *self.update.get("projections", [])]

    def compute(self, rows: list[Row], parts: Any = None, **changes: Any) -> dict[str, Any]:
        samples = [
            {key: dict(row)[key] for key in ("prompt", "response", "mask", "images", "teacher") if key in row}
            | {name: live(row, field) for name, field in FIELDS.items() if field in row}
            for row in rows
        ]
        settings = {**self.settings.get("conventions", {}), **self.settings["loss"], **changes}
        suppress = self.settings.get("suppresses_placeholders", False)
        model = {"path": self.step["weights"], "role": self.role, "suppress": suppress}
        return self.oracle.call("model.update", samples=samples, settings=settings, parts=parts, **model)

    def scaled(self, computed: dict[str, Any], factor: float = 1.0) -> list[list[float]]:
        """The stack's gradient and the computed one, after clipping and over the latter's norm."""
        norm = computed["gradient"][0] or 1.0
        clipped = min(norm * factor, self.settings.get("max_grad_norm", math.inf))
        return [[x / clipped for x in self.seen], [x / norm for x in computed["gradient"][: len(self.seen)]]]

    def reproduces(self, computed: dict[str, Any], *factors: float) -> bool:
        pairs = (self.scaled(computed, factor) for factor in (1.0, *factors))
        return any(agrees(seen, right, self.tolerance) for seen, right in pairs)

    def causes(self, right: dict[str, Any]) -> Iterator[Explanation]:
        rows = self.rows
        unmasked: Any = [row | {"mask": [1] * len(row["mask"])} for row in rows]
        counts = [sum(sum(row["mask"]) for row in batch) for batch in (unmasked, rows)]
        if unmasked != rows and self.reproduces(self.compute(unmasked), counts[0] / counts[1]):
            yield explanations.MASKED_TOKENS
        if self.reproduces(self.compute(rows, temperature=1.0)):
            yield explanations.NO_TEMPERATURE
        for parts in _micro_batches(len(rows), self.settings.get("micro_batch_size")):
            if self.reproduces(self.compute(rows, parts), 1 / len(parts)):  # Their means are summed, or averaged.
                yield explanations.MICRO_BATCH_MEANS
        if any(self.reproduces(self.compute(rows, shift=shift)) for shift in (1, -1)):
            yield explanations.OFF_BY_ONE
        seen, expected = self.scaled(right)
        for cause in by_a_factor(seen[1:], expected[1:], self.tolerance):
            yield replace(cause, sentence=cause.sentence.format("{}'s gradient"))


def _micro_batches(count: int, size: int | None) -> list[list[list[int]]]:
    """The ways to split the rows. A trainer may have reordered them, and under a token budget no size is known."""
    if count > FEW_ROWS:
        return [[list(range(count))[start : start + size] for start in range(0, count, size)]] if size else []
    splits: list[list[list[int]]] = [[]]
    for row in range(count):
        joined = [[*split[:n], [*part, row], *split[n + 1 :]] for split in splits for n, part in enumerate(split)]
        splits = joined + [[*split, [row]] for split in splits]
    return [split for split in splits if not size or {len(part) for part in split} == {size}]


def _has_one_gradient(loss: Settings) -> bool:
    """Stacks choose for themselves a mode against a loss's paper, a divisor that is unset, and the slope of |0|."""
    name, mode = loss.get("policy_loss.loss_mode", "vanilla"), loss.get("loss_agg_mode")
    against_the_paper = name in PER_RESPONSE and mode != "seq-mean-token-mean"
    no_divisor = mode == "seq-mean-token-sum-norm" and "loss_scale_factor" not in loss
    kl = loss.get("kl_loss_type", "k3").removesuffix("+")
    return (
        name in POLICY_LOSSES and KL_ALIASES.get(kl, kl) in ("k1", "k2", "k3") and not (against_the_paper or no_divisor)
    )


@law("law.gradient", needs=NEEDS, source=PLAIN_PASS, methods=("loss",))
def gradient(record: Record, oracle: Oracle) -> None:
    """A step's first update has the gradient of the configured loss on its batch, and reports that loss and norm.

    Otherwise each step moves the model elsewhere than its loss asks, and no curve shows it.
    """
    settings = record["settings"]
    if settings.get("lora") or not _has_one_gradient(settings["loss"]):
        raise Unsupported("the oracle has no adapter, and the settings do not decide every loss")
    for step in record["steps"]:
        if settings.get("mini_batch_size", math.inf) < len(step["rows"]):
            raise Unsupported("the record does not say which rows the first update had")
        plain = PlainUpdate(record, step, oracle)
        if not plain.rows:
            raise Unsupported("the batch has no trained token")
        if plain.role == "actor" and not all({"advantages", "old_log_probs"} <= row.keys() for row in plain.rows):
            raise Unsupported("the record has no advantages, or no old log-probabilities")
        right, update, tolerance = plain.compute(plain.rows), plain.update, plain.tolerance
        if max(right["gradient"][0], update["gradient"]) < NO_GRADIENT:
            raise Unsupported("the batch has no gradient but rounding")
        seen, expected = plain.scaled(right)
        with explained(SUBJECTS[plain.role], "trainer", plain.causes(right)):
            expect("gradient", seen, expected, tolerance)
        if "reported_norm" in update:
            ratio = update["reported_norm"] / right["gradient"][0]
            expect("reported gradient norm, over the right one", ratio, 1.0, tolerance)
        if "loss" in update:
            expect("reported loss", update["loss"], right["loss"], tolerance)


@law("law.moves", needs=["updates"], source="An optimizer's step", harm="ruins")
def moves(record: Record, oracle: Oracle) -> None:
    """A batch leads to an update. Each is finite, and one with a gradient and a learning rate moves the weights.

    A run whose optimizer never steps logs a loss and a gradient as any other does.
    """
    has_a_rate = record.get("settings", {}).get("learning_rate")
    for step in record["steps"]:
        require(step["updates"] or not step.get("rows"), "a step makes no update", expected="one", observed="none")
        for sizes in ([update.get("gradient", 0.0), update.get("move", 1.0)] for update in step["updates"]):
            require(all(map(math.isfinite, sizes)), "an update is not finite", expected="finite norms", observed=sizes)
            stuck = has_a_rate and sizes[0] and not sizes[1]
            require(not stuck, "an update leaves the weights as they were", expected="a move", observed="none")
