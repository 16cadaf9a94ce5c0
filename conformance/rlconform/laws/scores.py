"""From the reward function to the batch."""

from rlconform.protocol.record import Record
from rlconform.testing import Oracle, expect, law
from rlconform.testing.tolerances import FLOAT32


@law("law.scores", needs=["rows.scores"], source="verl's guide to reward functions", harm="ruins")
def scores(record: Record, oracle: Oracle) -> None:
    """A row has its own reward once, on its last trained token.

    A score on another row reinforces the wrong sample, and one on the padding after a response is lost.
    """
    rejects = record.get("settings", {}).get("rejects_tokens")
    for row in (row for step in record["steps"] for row in step["rows"] if any(row["mask"])):
        seen, reward = row["scores"], row.get("reward", sum(row["scores"]))
        last = max(place for place, bit in enumerate(row["mask"]) if bit or (rejects and seen[place]))
        expect("scores of the tokens", seen, [reward if t == last else 0.0 for t in range(len(seen))], FLOAT32)
