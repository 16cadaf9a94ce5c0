"""From rewards to advantages."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from rlconform.laws.explanations import GROUPS_BY_POSITION, Explanation, by_a_factor, explained
from rlconform.oracles.advantages import ADVANTAGES, Problem, advantages
from rlconform.protocol import Unsupported
from rlconform.protocol.conventions import USUAL
from rlconform.protocol.record import Record, Row
from rlconform.testing import Oracle, agrees, expect, law, live
from rlconform.testing.tolerances import ADVANTAGE

NEEDS = ["settings.estimator", "settings.group_size", "rows.group", "rows.rewards", "rows.advantages"]
NEED_MORE = ("remax", "gpg")  # A greedy sample's reward, and a count on which stacks differ.


def _formula(record: Record, rows: list[Row], groups: list[Any]) -> list[float]:
    settings = record["settings"]
    rewards, values = ([live(row, key) for row in rows if key in row] for key in ("rewards", "values"))
    options, conventions = settings.get("estimator_options", {}), USUAL | settings.get("conventions", {})
    problem = Problem(rewards, values, groups, [], options, conventions=conventions)
    return [value for row in advantages(settings["estimator"], problem) for value in row]


def _causes(record: Record, rows: list[Row], seen: list[float], right: list[float]) -> Iterator[Explanation]:
    size, places = record["settings"]["group_size"], range(len(rows))
    for groups in ([place // size for place in places], [place % (len(rows) // size) for place in places]):
        if agrees(seen, _formula(record, rows, groups), ADVANTAGE):
            yield GROUPS_BY_POSITION
    yield from by_a_factor(seen, right, ADVANTAGE)


@law("law.advantages", needs=NEEDS, source="The estimators' papers, in float64")
def follow_the_formula(record: Record, oracle: Oracle) -> None:
    """A batch's advantages follow from its rewards and its groups, by the formula of the configured estimator.

    Otherwise samples are reinforced by other amounts than the algorithm gives them, even if the estimator is right.
    """
    name, size = record["settings"]["estimator"], record["settings"]["group_size"]
    if name not in ADVANTAGES or name in NEED_MORE or record["settings"].get("rejects_tokens"):
        raise Unsupported(f"the record does not decide the advantages of {name}")
    for rows in (step["rows"] for step in record["steps"]):
        groups = [row["group"] for row in rows]
        if size < 2 or set(Counter(groups).values()) != {size} or (name == "gae" and "values" not in rows[0]):
            raise Unsupported("the batch has no whole groups, or no values")
        seen, right = [value for row in rows for value in live(row, "advantages")], _formula(record, rows, groups)
        with explained("The advantage estimate", "trainer", _causes(record, rows, seen, right)):
            expect("advantages", seen, right, ADVANTAGE)
