"""From the reward function to the batch."""

from collections.abc import Iterator

from rlconform.laws.explanations import ALL_ZERO, OTHER_ROWS, Explanation, explained
from rlconform.protocol import Unsupported
from rlconform.protocol.record import Record
from rlconform.testing import Oracle, agrees, expect, law
from rlconform.testing.records import SEE_CHECK, is_real
from rlconform.testing.tolerances import FLOAT32


def _causes(record: Record) -> Iterator[Explanation]:
    rows = [row for step in record["steps"] for row in step["rows"] if any(row["mask"])]
    seen, right = [sum(row["scores"]) for row in rows], [row.get("reward", sum(row["scores"])) for row in rows]
    if not any(value for row in rows for value in row["scores"]):
        yield ALL_ZERO
    if not agrees(seen, right, FLOAT32) and agrees(sorted(seen), sorted(right), FLOAT32):
        yield OTHER_ROWS


@law("law.scores", needs=["rows.scores"], source="verl's guide to reward functions", harm="ruins")
def scores(record: Record, oracle: Oracle) -> None:
    """A row has its own reward once, on its last trained token.

    A score on another row reinforces the wrong sample, and one on the padding after a response is lost.
    """
    if is_real(record):
        raise Unsupported(SEE_CHECK)
    rejects = record.get("settings", {}).get("rejects_tokens")
    for row in (row for step in record["steps"] for row in step["rows"] if any(row["mask"])):
        seen, reward = row["scores"], row.get("reward", sum(row["scores"]))
        last = max(place for place, bit in enumerate(row["mask"]) if bit or (rejects and seen[place]))
        with explained("The reward in the batch", "trainer", _causes(record)):
            expect("scores of the tokens", seen, [reward if t == last else 0.0 for t in range(len(seen))], FLOAT32)
