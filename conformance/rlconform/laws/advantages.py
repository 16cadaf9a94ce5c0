"""From rewards to advantages."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from statistics import fmean, stdev
from typing import Any

from rlconform.errors import Deviation
from rlconform.laws.explanations import (
    ALL_ZERO,
    GROUPS_BY_POSITION,
    OTHER_ROWS,
    Explanation,
    by_a_factor,
    explained,
    place_of,
)
from rlconform.oracles.advantages import ADVANTAGES, Problem, advantages
from rlconform.protocol import Unsupported
from rlconform.protocol.conventions import USUAL
from rlconform.protocol.record import Record, RecordedStep, Row
from rlconform.protocol.request import Rows
from rlconform.testing import Oracle, Tolerance, agrees, expect, law, live, require
from rlconform.testing.records import is_real
from rlconform.testing.tolerances import ADVANTAGE, REAL_ADVANTAGE, SMALLEST_SPREAD

NEEDS = ["settings.estimator", "settings.group_size", "rows.group", "rows.rewards", "rows.advantages"]
NEED_MORE = ("remax", "gpg")  # A greedy sample's reward, and a count on which stacks differ.
WITHIN_GROUPS = ("grpo", "grpo_vectorized", "rloo", "rloo_vectorized")


def _formula(record: Record, rows: list[Row], groups: list[Any]) -> Rows:
    settings = record["settings"]
    rewards, values = ([live(row, key) for row in rows if key in row] for key in ("rewards", "values"))
    options, conventions = settings.get("estimator_options", {}), USUAL | settings.get("conventions", {})
    problem = Problem(rewards, values, groups, [], options, conventions=conventions)
    return advantages(settings["estimator"], problem)


def usual_causes(seen: Rows, right: Rows, tolerance: Tolerance = ADVANTAGE) -> Iterator[Explanation]:
    """Of the advantages of the live tokens."""
    flat = [[value for row in rows for value in row] for rows in (seen, right)]
    if not any(flat[0]):
        yield ALL_ZERO
    yield from by_a_factor(flat[0], flat[1], tolerance)
    firsts = [[row[0] for row in rows if row] for rows in (seen, right)]
    if not agrees(firsts[0], firsts[1], tolerance) and agrees(sorted(firsts[0]), sorted(firsts[1]), tolerance):
        yield OTHER_ROWS


def _by_position(record: Record, rows: list[Row]) -> list[list[int]]:
    size, places = record["settings"]["group_size"], range(len(rows))
    return [[place // size for place in places], [place % (len(rows) // size) for place in places]]


def _causes(record: Record, rows: list[Row], seen: Rows, right: Rows) -> Iterator[Explanation]:
    for groups in _by_position(record, rows):
        if agrees(seen, _formula(record, rows, groups), ADVANTAGE):
            yield GROUPS_BY_POSITION
    yield from usual_causes(seen, right)


def _not_finite(step: RecordedStep) -> int | None:
    """The first row whose reward float32 cannot hold."""
    return next((place for place, row in enumerate(step["rows"]) if not abs(sum(row["rewards"])) < 4e38), None)


def _follow_it_in_a_real_run(record: Record) -> None:
    """On the whole groups whose spread is above rounding. A reward may be on any token, and a row may be masked."""
    settings, judged = record["settings"], False
    if settings["estimator"] not in WITHIN_GROUPS or settings["group_size"] < 2:
        raise Unsupported(f"the advantages of {settings['estimator']} depend on more than a group's rewards")
    for step in record["steps"]:
        rows: Any = [{"rewards": [sum(row["rewards"])], "mask": [1], "group": row["group"]} for row in step["rows"]]
        earned = defaultdict[int, list[float]](list)
        for row in rows:
            earned[row["group"]] += row["rewards"]
        whole = {group: own for group, own in earned.items() if len(own) == settings["group_size"]}
        clear = {group for group, own in whole.items() if stdev(own) > SMALLEST_SPREAD * max(abs(fmean(own)) / 100, 1)}
        places = [place for place, row in enumerate(step["rows"]) if row["group"] in clear and any(row["mask"])]
        seen, judged = {place: live(step["rows"][place], "advantages") for place in places}, judged or bool(places)

        def wrong(groups: list[Any], seen: Any = seen, rows: Any = rows) -> dict[int, float]:
            right = [values[0] for values in _formula(record, rows, groups)]
            return {n: right[n] for n in seen if not agrees(seen[n], [right[n]] * len(seen[n]), REAL_ADVANTAGE)}

        if found := wrong([row["group"] for row in rows]):
            causes = [GROUPS_BY_POSITION for groups in _by_position(record, rows) if not wrong(groups)]
            right = _formula(record, rows, [row["group"] for row in rows])
            causes += usual_causes([seen[n][:1] for n in places], [right[n] for n in places], REAL_ADVANTAGE)
            with explained("The advantage estimate", "trainer", causes):
                place = min(found)
                raise Deviation(
                    "wrong advantages", round(found[place], 4), round(seen[place][0], 4), place_of(step, place)
                )
    if not judged:
        raise Unsupported("no whole group has rewards that differ")


@law("law.advantages", needs=NEEDS, source="The estimators' papers, in float64", methods=("advantage",))
def follow_the_formula(record: Record, oracle: Oracle) -> None:
    """A batch's advantages follow from its rewards and its groups, by the formula of the configured estimator.

    Otherwise samples are reinforced by other amounts than the algorithm gives them, even if the estimator is right.
    """
    name, size = record["settings"]["estimator"], record["settings"]["group_size"]
    if name not in ADVANTAGES or name in NEED_MORE or record["settings"].get("rejects_tokens"):
        raise Unsupported(f"the record does not decide the advantages of {name}")
    if any(_not_finite(step) is not None for step in record["steps"]):
        raise Unsupported("a reward is not finite")
    if is_real(record):
        _follow_it_in_a_real_run(record)
        return
    for rows in (step["rows"] for step in record["steps"]):
        groups = [row["group"] for row in rows]
        if size < 2 or set(Counter(groups).values()) != {size} or (name == "gae" and "values" not in rows[0]):
            raise Unsupported("the batch has no whole groups, or no values")
        seen, right = [live(row, "advantages") for row in rows], _formula(record, rows, groups)
        with explained("The advantage estimate", "trainer", _causes(record, rows, seen, right)):
            expect("advantages", seen, right, ADVANTAGE)


@law("law.better-is-reinforced", needs=NEEDS[2:], source="A policy gradient ascends the reward", harm="ruins")
def better_is_reinforced(record: Record, oracle: Oracle) -> None:
    """Without a critic, the samples that earned more than their group's mean are reinforced more than the others.

    That holds for any method of a project's own. It is taken over a whole batch, so that a method may reorder a group.
    """
    if is_real(record) and record["settings"].get("estimator") == "grpo_passk":
        raise Unsupported("pass@k reinforces only a best sample that has no equal")
    for step in record["steps"]:
        if (place := _not_finite(step)) is not None:
            seen_reward = str(sum(step["rows"][place]["rewards"]))
            raise Deviation("a reward is not finite", "a number", seen_reward, place_of(step, place))
        rows = [row for row in step["rows"] if any(row["mask"])]
        if any("values" in row or row.get("scores", row["rewards"]) != row["rewards"] for row in rows):
            raise Unsupported("a critic or a KL penalty may outweigh a reward")
        earned = [sum(row["rewards"]) for row in rows]
        means = {
            row["group"]: fmean(e for e, r in zip(earned, rows, strict=True) if r["group"] == row["group"])
            for row in rows
        }
        above = [reward - means[row["group"]] for reward, row in zip(earned, rows, strict=True)]
        seen = [live(row, "advantages")[0] for row in rows]
        if any(abs(value) > 1e-6 for value in above):
            agreement = sum(a * b for a, b in zip(above, seen, strict=True))
            with explained("The advantage estimate", "trainer", [] if any(seen) else [ALL_ZERO]):
                reason = "better samples are not reinforced more"
                require(agreement > 0, reason, expected={"reward above the group's": above}, observed=seen)
