"""From a batch to what the job reports of it."""

from collections.abc import Callable, Iterable
from statistics import fmean, variance

from rlconform.protocol import Unsupported
from rlconform.protocol.record import Record, Row
from rlconform.testing import Oracle, expect, law, live
from rlconform.testing.tolerances import SAME_RUN

DEFINITIONS = "verl's documentation of its metrics"
Metrics = dict[str, float]


def all_live(rows: list[Row], field: str) -> list[float]:
    return [value for row in rows for value in live(row, field)]


def summary(name: str, values: Iterable[float]) -> Metrics:
    values = list(values)
    return {f"{name}/mean": fmean(values), f"{name}/max": max(values), f"{name}/min": min(values)}


def _lengths(rows: list[Row]) -> Metrics:
    prompts, responses = [len(row["prompt"]) for row in rows], [len(row["response"]) for row in rows]
    if min(prompts) < 2:  # The whole conversation is its response, and what it calls a length is its own affair.
        return {}
    others: Metrics = {"perf/total_num_tokens": sum(prompts + responses), "response/aborted_ratio": 0}
    others |= summary("response_length_non_aborted", responses)
    return summary("prompt_length", prompts) | summary("response_length", responses) | others


def _values(rows: list[Row]) -> Metrics:
    values, returns = all_live(rows, "values"), all_live(rows, "returns")
    errors = [wanted - value for wanted, value in zip(returns, values, strict=True)]
    explained = {"critic/vf_explained_var": 1 - variance(errors) / variance(returns)} if len(set(returns)) > 1 else {}
    return summary("critic/values", values) | explained


# By the field of a row that each follows from.
RECOMPUTED: dict[str, Callable[[list[Row]], Metrics]] = {
    "scores": lambda rows: summary("critic/score", (sum(row["scores"]) for row in rows)),
    "rewards": lambda rows: summary("critic/rewards", (sum(row["rewards"]) for row in rows)),
    "advantages": lambda rows: summary("critic/advantages", all_live(rows, "advantages")),
    "returns": lambda rows: summary("critic/returns", all_live(rows, "returns")),
    "values": _values,
    "prompt": _lengths,
}


def expect_reported(seen: Metrics, right: Metrics) -> None:
    """A stack need not report them all."""
    if not (shared := sorted(seen.keys() & right.keys())):
        raise Unsupported(f"the stack has no metric {next(iter(right))}")
    expect("metrics", {key: seen[key] for key in shared}, {key: float(right[key]) for key in shared}, SAME_RUN)


@law("law.metrics", needs=["metrics", "rows"], source=DEFINITIONS, harm="misleads")
def follow_from_the_batch(record: Record, oracle: Oracle) -> None:
    """A step's metrics of scores, rewards, advantages, returns, values and lengths are those of its batch.

    People steer a run by them.
    """
    for step in record["steps"]:
        rows, right = step["rows"], Metrics()
        if step.get("partial"):
            raise Unsupported("the record has only a part of the batch")
        if not all(any(row["mask"]) for row in rows):
            raise Unsupported("stacks differ in whether a row without a trained token counts")
        for field in (field for field in RECOMPUTED if field in rows[0]):
            right |= RECOMPUTED[field](rows)
        expect_reported(step["metrics"], right)
