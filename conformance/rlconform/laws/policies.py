"""The trainer, the reference policy, the sampler and the export each hold the weights that they should."""

from collections.abc import Iterator
from typing import Any

from rlconform.laws import witness
from rlconform.laws.explanations import EARLIER_WEIGHTS, NO_ADAPTER, NO_TEMPERATURE, OFF_BY_ONE, Explanation, explained
from rlconform.protocol import NotAdapted, Unsupported
from rlconform.protocol.record import Record, RecordedStep, Row
from rlconform.protocol.request import Rows
from rlconform.testing import Oracle, Tolerance, agrees, expect, law, live, require
from rlconform.testing.records import is_real
from rlconform.testing.tolerances import LOG_PROBS

PLAIN_PASS = "A plain forward pass over each sample alone"
ON_POLICY = "A policy gradient is an expectation under the policy that is trained"
ASLEEP = "the sampler is asked while it sleeps, with no weight sync since the last update"
SCORED = ["model", "settings.temperature", "rows"]
OLD_POLICY = [*SCORED, "rows.old_log_probs"]
HANDED_ON = LOG_PROBS["bfloat16"]  # Weights may be sent or saved in it.


def _rows(step: RecordedStep) -> list[Row]:
    """In an order that does not depend on the stack."""
    return sorted((row for row in step["rows"] if any(row["mask"])), key=lambda r: (r.get("group", 0), r["response"]))


def _tolerance(record: Record) -> Tolerance:
    return LOG_PROBS[record["settings"].get("dtype", "float32")]


def _trainers(record: Record, rows: list[Row]) -> Rows:
    if record["settings"].get("old_policy") == "sampler":
        raise Unsupported("the job takes its old log-probabilities from the sampler")
    return [live(row, "old_log_probs") for row in rows]


def plain_pass(record: Record, oracle: Oracle, folder: str, rows: list[Row], **changes: Any) -> Any:
    """The log-probabilities of the trained tokens, or text that says why the checkpoint does not load."""
    samples = [{key: dict(row)[key] for key in ("prompt", "response", "images") if key in row} for row in rows]
    settings = record["settings"]
    options = {"temperature": settings["temperature"], "suppress": settings.get("suppresses_placeholders", False)}
    found = oracle.call("exports.log_probs", folder=folder, samples=samples, **options | changes)
    if isinstance(found, str):
        return found
    return [live({**row, "all": values}, "all") for row, values in zip(rows, found, strict=True)]


def causes(
    record: Record, oracle: Oracle, folder: str | None, rows: list[Row], seen: Rows, right: Rows, tolerance: Tolerance
) -> Iterator[Explanation]:
    """Of log-probabilities that are wrong. `folder` has the right weights, if they were kept."""
    earlier = dict.fromkeys([record["model"], *(step["weights"] for step in record["steps"] if "weights" in step)])
    for weights in (each for each in earlier if each != folder):
        if agrees(seen, plain_pass(record, oracle, weights, rows), tolerance):
            yield NO_ADAPTER if record["settings"].get("lora") and weights == record["model"] else EARLIER_WEIGHTS
    if folder and agrees(seen, plain_pass(record, oracle, folder, rows, temperature=1.0), tolerance):
        yield NO_TEMPERATURE
    for shift in (1, -1):  # The values may have moved, or the logits under their labels.
        late, early = (seen, right)[::shift]
        moved = any(row[1:] for row in right) and agrees([r[1:] for r in late], [r[:-1] for r in early], tolerance)
        if moved or (folder and agrees(seen, plain_pass(record, oracle, folder, rows, shift=shift), tolerance)):
            yield OFF_BY_ONE


def _expect_a_plain_pass(record: Record, oracle: Oracle, who: str, folder: str, rows: list[Row], seen: Rows) -> None:
    if isinstance(right := plain_pass(record, oracle, folder, rows), str):
        raise NotAdapted(f"the oracle cannot load the job's weights: {right}")
    with explained(who, "trainer", causes(record, oracle, folder, rows, seen, right, _tolerance(record))):
        expect(f"log-probabilities of {who.lower()}", seen, right, _tolerance(record))


def _expect_the_policy(record: Record, oracle: Oracle, who: str, what: str, folder: str, step: RecordedStep) -> None:
    """`folder` gives the log-probabilities with which the trainer began the step."""
    rows = _rows(step)
    right, seen = _trainers(record, rows), plain_pass(record, oracle, folder, rows)
    require(not isinstance(seen, str), f"{what} do not load", expected="the policy", observed=seen)
    side = "sampler" if who == "The sampler" else "trainer"
    with explained(who, side, causes(record, oracle, step.get("weights"), rows, seen, right, HANDED_ON)):
        if step.get("weights") != record["model"]:
            first = plain_pass(record, oracle, record["model"], rows)
            if agrees(first, right, HANDED_ON):
                raise NotAdapted("the update hardly moves the policy, so that old weights would pass for new ones")
            reason = f"{what} are those from before the update"
            require(not agrees(seen, first, HANDED_ON), reason, expected="the policy", observed="the first weights")
        expect(f"log-probabilities under {what}", seen, right, HANDED_ON)


@law("law.old-policy", needs=[*OLD_POLICY, "weights"], source=PLAIN_PASS)
def old_policy(record: Record, oracle: Oracle) -> None:
    """A step's old log-probabilities are those of the weights with which it began, at the sampling temperature.

    Otherwise its first update is not on-policy, and clipping starts at once.
    """
    if is_real(record):
        witness.hold_the_trainer(record, oracle, witness.ACTOR)
        return
    for step in record["steps"]:
        rows = _rows(step)
        _expect_a_plain_pass(record, oracle, "The actor", step["weights"], rows, _trainers(record, rows))


@law("law.reference-policy", needs=[*SCORED, "rows.ref_log_probs"], source=PLAIN_PASS)
def reference_policy(record: Record, oracle: Oracle) -> None:
    """At every step, the reference policy's log-probabilities are those of the first weights.

    A KL to anything else anchors the run elsewhere, or nowhere.
    """
    if is_real(record):
        witness.hold_the_trainer(record, oracle, witness.REFERENCE)
        return
    for rows in map(_rows, record["steps"]):
        seen = [live(row, "ref_log_probs") for row in rows]
        _expect_a_plain_pass(record, oracle, "The reference policy", record["model"], rows, seen)


@law("law.sampler-weights", needs=[*OLD_POLICY, "sampler_weights"], source=ON_POLICY, harm="ruins")
def sampler_weights(record: Record, oracle: Oracle) -> None:
    """Whenever the sampler is asked, it is awake and holds weights that give the trainer's log-probabilities.

    One that misses a tensor or an adapter goes on giving fluent text, and the run learns from another policy.
    """
    for step in record["steps"]:
        require(step["sampler_weights"], "nothing was sampled for a step", expected="a sample", observed="none")
        for folder in step["sampler_weights"]:
            require(folder, ASLEEP, expected="one that is awake", observed="asleep")
            _expect_the_policy(record, oracle, "The sampler", "the sampler's weights", str(folder), step)


@law("law.sampler-log-probs", needs=[*OLD_POLICY, "settings.real_sampler", "rows.rollout_log_probs"], source=ON_POLICY)
def sampler_log_probs(record: Record, oracle: Oracle) -> None:
    """The sampler reports the log-probabilities that the trainer computes, at every step.

    Otherwise the run learns from another policy's samples, or weighs them wrongly, as it does after top-p.
    """
    if is_real(record):
        witness.hold_the_sampler(record, oracle)
        return
    for step in record["steps"]:
        rows, tolerance = _rows(step), HANDED_ON if "sync_dtype" in record["settings"] else _tolerance(record)
        seen, right = [live(row, "rollout_log_probs") for row in rows], _trainers(record, rows)
        with explained(
            "The sampler", "sampler", causes(record, oracle, step.get("weights"), rows, seen, right, tolerance)
        ):
            expect("log-probabilities of the sampler", seen, right, tolerance)


@law("law.export", needs=[*OLD_POLICY, "export"], source="transformers' `from_pretrained`, and peft's", harm="ruins")
def export(record: Record, oracle: Oracle) -> None:
    """An export loads with no weight missing, and gives the log-probabilities of the policy that was trained.

    It is all that is left of a run.
    """
    for step in record["steps"]:
        _expect_the_policy(record, oracle, "The export", "the exported weights", step["export"], step)
