"""The policies of a real run, with a plain forward pass as the third witness.

No fixed tolerance fits every model. The pass is made in float32 and again in the run's type, and the gap between those
two is what rounding does to these very tokens.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from rlconform.errors import Deviation
from rlconform.laws.explanations import (
    EARLIER_WEIGHTS,
    NO_ADAPTER,
    NO_TEMPERATURE,
    OFF_BY_ONE,
    Explanation,
    explained,
    place_of,
)
from rlconform.laws.samples import not_sampled
from rlconform.protocol import Unsupported, WrongEnvironment
from rlconform.protocol.record import Record, RecordedStep, Row
from rlconform.protocol.request import Rows
from rlconform.testing import Oracle
from rlconform.testing.tolerances import LOG_PROBS, ROUNDINGS, ROUNDINGS_OF_TWO

TOKENS, RESPONSE_TOKENS, FEWEST_TOKENS = 1200, 256, 24  # For a step's passes, of a row, and for a verdict.
OUTLIERS = 0.05  # The share of tokens that a gap leaves out. An MoE that takes another expert is far off on a few.


@dataclass(frozen=True)
class Party:
    name: str
    side: str
    field: str


SAMPLER = Party("The sampler", "sampler", "rollout_log_probs")
ACTOR = Party("The actor", "trainer", "old_log_probs")
REFERENCE = Party("The reference policy", "trainer", "ref_log_probs")


def mean_gap(differences: list[float]) -> float:
    if len(differences) < FEWEST_TOKENS or not all(map(math.isfinite, differences)):
        return math.inf
    return fmean(sorted(differences)[: math.ceil(len(differences) * (1 - OUTLIERS))])


def _sample_of(rows: list[Row]) -> Iterator[tuple[int, Any]]:
    """Rows from all over the batch, each with its place. Choosing those that look wrong would bias every gap."""
    tokens = trained = 0
    for place in sorted(range(len(rows)), key=lambda place: place * 0.618 % 1):
        row: Any = dict(rows[place])
        unsampled = not_sampled(rows[place])
        row["mask"] = [bit and t not in unsampled for t, bit in enumerate(row["mask"][:RESPONSE_TOKENS])]
        if any(row["mask"]) and row["prompt"] and (tokens < TOKENS or trained < 4 * FEWEST_TOKENS):
            row["response"] = row["response"][:RESPONSE_TOKENS]
            tokens, trained = tokens + len(row["prompt"] + row["response"]), trained + sum(row["mask"])
            yield place, row


class Witness:
    """Of one step. The oracle makes each pass once, however many ask for it."""

    def __init__(self, record: Record, step: RecordedStep, oracle: Oracle) -> None:
        self.record, self.settings, self.step, self.oracle = record, record["settings"], step, oracle
        self.rows = dict(sorted(_sample_of(step["rows"])))
        self.tokens = [(n, t) for n, row in enumerate(self.rows.values()) for t, bit in enumerate(row["mask"]) if bit]
        if not self.settings["temperature"] > 0:
            raise Unsupported("the job samples greedily")
        if len(self.tokens) < FEWEST_TOKENS:
            raise Unsupported(f"a step has fewer than {FEWEST_TOKENS} trained tokens")

    def of(self, party: Party) -> Rows:
        return [row[party.field][: len(row["response"])] for row in self.rows.values()]

    def has(self, party: Party) -> bool:
        excused = {ACTOR: self.settings.get("old_policy") == "sampler", REFERENCE: self.settings.get("other_reference")}
        return all(party.field in row for row in self.rows.values()) and not excused.get(party)

    def weights_of(self, party: Party) -> str | None:
        return self.record["model"] if party == REFERENCE else self.step.get("weights")

    def passes(self, folder: str, dtype: str = "float32") -> dict[str, Rows]:
        samples = [{key: row[key] for key in ("prompt", "response")} for row in self.rows.values()]
        sampling = {"top_p": self.settings.get("top_p", 1.0), "top_k": self.settings.get("top_k", 0)}
        sampling |= {"suppress": self.settings.get("suppresses_placeholders", False)}
        temperature = self.settings["temperature"]
        return self.oracle.call(
            "witness.log_probs", folder=folder, samples=samples, dtype=dtype, temperature=temperature, **sampling
        )

    def gap(self, left: Rows, right: Rows, shift: int = 0) -> float:
        places = ((n, t) for n, t in self.tokens if 0 <= t + shift < len(right[n]))
        return mean_gap([abs(left[n][t] - right[n][t + shift]) for n, t in places])

    def way_of(self, party: Party, folder: str) -> str:
        """An engine may report its log-probabilities before or after top-p, or be set to leave out the temperature."""
        if party != SAMPLER:
            return "truncated" if self.settings.get("truncates_in_training") else "plain"
        passes = self.passes(folder)
        ways = ["plain", "truncated", *["raw"] * self.settings.get("raw_log_probs", False)]
        return min((way for way in ways if way in passes), key=lambda way: self.gap(self.of(party), passes[way]))

    def right(self, party: Party, folder: str) -> Rows:
        return self.passes(folder)[self.way_of(party, folder)]

    def rounding(self, party: Party, folder: str) -> float:
        dtype = self.settings.get("sampler_dtype" if party == SAMPLER else "dtype", "bfloat16")
        rounded = self.gap(self.passes(folder, str(dtype))[self.way_of(party, folder)], self.right(party, folder))
        if not math.isfinite(rounded):
            raise Unsupported(f"a plain forward pass in {dtype} is not finite")
        return max(rounded, LOG_PROBS["float32"].absolute)

    def agrees(self, party: Party, folder: str) -> bool:
        near = self.gap(self.of(party), self.right(party, folder)) <= ROUNDINGS * self.rounding(party, folder)
        return near and not self._lacks_the_temperature(party, folder)

    def _has_earlier_weights(self, party: Party) -> Iterator[Explanation]:
        first = self.record["model"]
        kept = [step.get("weights") for step in self.record["steps"] if step["number"] < self.step["number"]][-2:]
        for weights in dict.fromkeys([first, *kept]):
            if weights and weights != self.weights_of(party) and self.agrees(party, weights):
                yield NO_ADAPTER if self.settings.get("lora") and weights == first else EARLIER_WEIGHTS

    def _lacks_the_temperature(self, party: Party, folder: str) -> bool:
        """Near 1, that can hide within rounding and still fit far better."""
        raw, right = (
            self.gap(self.of(party), rows) for rows in (self.passes(folder)["raw"], self.right(party, folder))
        )
        rounding = self.rounding(party, folder)
        return right > rounding and raw < min(right / 2, ROUNDINGS * rounding)

    def _causes(self, party: Party, folder: str) -> Iterator[Explanation]:
        seen, passes, allowed = self.of(party), self.passes(folder), ROUNDINGS * self.rounding(party, folder)
        if self._lacks_the_temperature(party, folder):
            yield NO_TEMPERATURE
        moved = [self.gap(seen, self.right(party, folder), shift) for shift in (1, -1)]
        for way in ("early", "late"):  # Those are large numbers, which round by more.
            size = self.gap(passes[way], [[0.0] * len(row) for row in seen])
            moved.append(self.gap(seen, passes[way]) - size / 2**5)
        if min(moved) <= allowed:
            yield OFF_BY_ONE
        yield from self._has_earlier_weights(party)

    def _deviation(self, reason: str, seen: Rows, right: Rows, allowed: float) -> Deviation:
        errors = {(n, t): abs(seen[n][t] - right[n][t]) for n, t in self.tokens}
        least = min(2 * allowed, max(filter(math.isfinite, errors.values()), default=0))
        n, t = next(place for place, error in errors.items() if not error < least)
        sizes = f"by {self.gap(seen, right):.2g} a token, where rounding explains up to {allowed:.2g}"
        expected, observed = ([round(value, 3) for value in rows[n][t : t + 6]] for rows in (right, seen))
        return Deviation(f"{reason} {sizes}", expected, observed, place_of(self.step, list(self.rows)[n], t))

    def hold_to_the_pass(self, party: Party, folder: str) -> None:
        if self.agrees(party, folder):
            return
        cause = next(self._causes(party, folder), None)
        others = [each for each in (SAMPLER, ACTOR, REFERENCE) if each != party and self.has(each)]
        others = [each for each in others if self.weights_of(each) == folder]
        is_vouched_for = any(self.agrees(each, folder) or any(self._causes(each, folder)) for each in others)
        if others and not (cause or is_vouched_for):
            raise WrongEnvironment(
                f"neither side gives the log-probabilities of {folder} at a temperature of "
                f"{self.settings['temperature']:g}. Are those the job's?"
            )
        reason, allowed = f"{party.name.lower()} is off a plain forward pass", ROUNDINGS * self.rounding(party, folder)
        deviation = self._deviation(reason, self.of(party), self.right(party, folder), allowed)
        deviation.details["certain"] = bool(cause or is_vouched_for)
        with explained(party.name, party.side, [cause] if cause else []):
            raise deviation

    def _expected_of_the_sampler(self) -> tuple[Rows, float]:
        """Without the step's weights, the actor's log-probabilities are all that it can be held to."""
        first = self.record["model"]
        plain, own = self.passes(first)["plain"], self.right(SAMPLER, first)
        rounding = max(self.rounding(party, first) for party in (SAMPLER, ACTOR))
        return self.of(ACTOR), ROUNDINGS_OF_TWO * rounding + 2 * self.gap(plain, own)

    def shows_a_sync(self) -> bool:
        """Whether the actor has moved so far that a sampler on the first weights would stand out."""
        actor, allowed = self._expected_of_the_sampler()
        return self.gap(actor, self.right(SAMPLER, self.record["model"])) > allowed

    def hold_the_sampler_to_the_actor(self) -> None:
        seen, (right, allowed) = self.of(SAMPLER), self._expected_of_the_sampler()
        if self.gap(seen, right) <= allowed:
            return
        deviation = self._deviation("the sampler and the actor are apart", seen, right, allowed)
        with explained(SAMPLER.name, SAMPLER.side, causes := list(self._has_earlier_weights(SAMPLER))):
            if causes:
                raise deviation
        raise deviation  # Either may be wrong.


def steps_to_score(steps: list[RecordedStep]) -> list[RecordedStep]:
    """The first two, and of a longer record the middle one and the last."""
    return [step for place, step in enumerate(steps) if place in (0, 1, len(steps) // 2, len(steps) - 1)]


def hold_the_trainer(record: Record, oracle: Oracle, party: Party) -> None:
    for witness in (Witness(record, step, oracle) for step in steps_to_score(record["steps"])):
        if record["settings"].get("inexact_trainer"):
            raise Unsupported("the job's trainer is quantised, or scores among the sampler's own candidates")
        if not witness.has(party):
            raise Unsupported(f"the job's settings give {party.name.lower()} other log-probabilities")
        witness.hold_to_the_pass(party, str(witness.weights_of(party)))


def hold_the_sampler(record: Record, oracle: Oracle) -> None:
    """A fault of the actor's own is not laid at the sampler's door in the steps that have no weights."""
    settings, actor_is_sound = record["settings"], True
    steps = [s for s in record["steps"] if s.get("weights") == record["model"] or not settings.get("may_be_stale")]
    if settings.get("inexact_sampler") or not steps:
        raise Unsupported("the job's sampler is quantised, has penalties or constraints, or is allowed to lag")
    steps = steps_to_score(steps)
    if settings.get("old_policy") == "sampler" and not any(step.get("weights") for step in steps):
        raise Unsupported("the record has neither a step's weights nor the actor's own log-probabilities")
    for witness in (Witness(record, step, oracle) for step in steps):
        if folder := witness.step.get("weights"):
            witness.hold_to_the_pass(SAMPLER, folder)
            actor_is_sound = witness.agrees(ACTOR, folder)
        elif actor_is_sound and witness.has(ACTOR):
            witness.hold_the_sampler_to_the_actor()
