"""From the sampler to the trainer's batch."""

from rlconform.laws.explanations import MASKED_TOKENS, explained
from rlconform.protocol.record import Record, Row
from rlconform.testing import Oracle, expect, law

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
