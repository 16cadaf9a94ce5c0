"""From the sampler to the trainer's batch."""

import math
from itertools import groupby
from statistics import fmean, median

from rlconform.errors import Deviation
from rlconform.laws.explanations import MASKED_TOKENS, explained, place_of
from rlconform.protocol import Unsupported
from rlconform.protocol.record import Record, Row
from rlconform.testing import Oracle, expect, law, live
from rlconform.testing.tolerances import SURPRISE, SURPRISE_A_TOKEN

SAMPLER = "What the sampler was given, and what it answered"


def _sampled(record: Record, row: Row) -> dict[int, list[float]]:
    """The places of the response that hold a sample, each with the log-probabilities that the sampler gave it."""
    stream, places = row["prompt"] + row["response"], dict[int, list[float]]()
    for sample in record["samples"]:
        start = len(sample["context"])
        kept = sample["ids"][: max(len(stream) - start, 0)]  # The budget may have cut it.
        if stream[: start + len(kept)] == sample["context"] + kept:
            for place, log_prob in enumerate(sample["log_probs"][: len(kept)], start - len(row["prompt"])):
                places.setdefault(place, []).append(log_prob)
    return places


@law("law.mask", needs=["samples", "rows"], source=SAMPLER, harm="ruins")
def mask(record: Record, oracle: Oracle) -> None:
    """A row's mask is 1 on the sampler's own ids, in the context in which they were sampled, and on nothing else.

    A policy gradient is about the policy's own choices. Trained on a tool's output, it learns to make that up.
    """
    rejects = record.get("settings", {}).get("rejects_tokens")
    for row in (row for step in record["steps"] for row in step["rows"]):
        sampled = _sampled(record, row)
        right = [int(place in sampled and (bit or not rejects)) for place, bit in enumerate(row["mask"])]
        only_too_many = all(bit >= wanted for bit, wanted in zip(row["mask"], right, strict=True))
        with explained("The actor", "trainer", [MASKED_TOKENS] if sampled and only_too_many else []):
            expect("mask", row["mask"], right)


@law("law.sampled-log-probs", needs=["samples", "rows.rollout_log_probs"], source=SAMPLER)
def sampled_log_probs(record: Record, oracle: Oracle) -> None:
    """The batch has the sampler's own log-probability for each sampled token.

    Importance weights and the metrics of mismatch are computed from them.
    """
    for row in (row for step in record["steps"] for row in step["rows"]):
        sampled, seen = _sampled(record, row), row["rollout_log_probs"]
        right = [value if value in sampled.get(t, [value]) else sampled[t][0] for t, value in enumerate(seen)]
        expect("log-probabilities of the sampler in the batch", seen, right)


def not_sampled(row: Row) -> set[int]:
    """Trained tokens that no sampler wrote. Stacks fill in 0 for them, and the trainer finds them far from certain."""
    if "rollout_log_probs" not in row or "old_log_probs" not in row:
        return set()
    found, filled = (
        set[int](),
        [bit and not value for bit, value in zip(row["mask"], row["rollout_log_probs"], strict=True)],
    )
    for is_filled, group in groupby(range(len(filled)), filled.__getitem__):
        places = list(group)
        surprises = [row["old_log_probs"][place] for place in places]
        if is_filled and places[1:] and sum(surprises) < SURPRISE and fmean(surprises) < SURPRISE_A_TOKEN:
            found.update(places)
    return found


@law(
    "law.sampled-tokens",
    needs=["settings.real_run", "rows.rollout_log_probs", "rows.old_log_probs"],
    source=SAMPLER,
    harm="ruins",
)
def sampled_tokens(record: Record, oracle: Oracle) -> None:
    """Each trained token of a real run has a log-probability from the sampler.

    One without is a tool's output or a template's text, which the policy then learns to make up.
    """
    settings = record["settings"]
    is_narrow = settings.get("top_k") == 1 or settings.get("top_p", 1) < 0.6 or not settings.get("temperature", 1)
    if is_narrow or settings.get("inexact_sampler"):
        raise Unsupported("the job's sampler may be certain of tokens that the policy is not")
    for step in record["steps"]:
        pairs = (
            pair
            for row in step["rows"]
            for pair in zip(live(row, "rollout_log_probs"), live(row, "old_log_probs"), strict=True)
        )
        if not median([abs(a - b) for a, b in pairs if a] or [math.inf]) < -SURPRISE_A_TOKEN:
            raise Unsupported("the sampler and the actor disagree on the other tokens too")
        for place, row in enumerate(step["rows"]):
            if found := not_sampled(row):
                reason = f"{len(found)} trained tokens of a row have no log-probability from the sampler"
                with explained("The actor", "trainer", [MASKED_TOKENS]):
                    raise Deviation(reason, "a mask of 0", "a mask of 1", place_of(step, place, min(found)))
