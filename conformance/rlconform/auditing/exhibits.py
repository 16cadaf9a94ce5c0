"""What the report shows of a run, beside the verdicts: its curves, its gaps and its worst episodes."""

import math
from contextlib import suppress
from typing import Any

from rlconform.auditing.faults import release_of
from rlconform.errors import BackendError, Deviation
from rlconform.laws.witness import ACTOR, REFERENCE, SAMPLER, Witness, steps_to_score
from rlconform.protocol import Unsupported
from rlconform.protocol.record import Record, RecordedStep
from rlconform.reports.schema import AuditedRun, Episode, Gaps
from rlconform.testing import Oracle

CURVES = ["critic/score/mean", "actor/entropy", "actor/grad_norm", "actor/pg_loss", "actor/ppo_kl", "actor/kl_loss"]
CURVES += ["rollout_corr/kl", "training/rollout_probs_diff_mean", "response_length/mean", "train/loss"]
CURVES += ["actor/pg_clipfrac", "critic/advantages/max", "response_length/clip_ratio", "prompt_length/clip_ratio"]
POINTS, EPISODES, EPISODE_TOKENS = 400, 3, 600
PARTIES = {"sampler": SAMPLER, "actor": ACTOR, "reference": REFERENCE}


def about(name: str, record: Record) -> AuditedRun:
    stack, release = record.get("stack", {}), release_of(record)
    words = [stack.get("name"), stack.get("version"), stack.get("device") and f"on {stack['device']}"]
    if release and release != stack.get("version"):
        words.append(f"with the config of {release}")
    run = AuditedRun(name=name, stack=" ".join(filter(None, words)), steps=[], rows=0, curves={}, skipped=[])
    if stack.get("name") == "verl" and not release:
        run["skipped"].append("known faults: its config is not that of a release whose faults are listed")
    return run | {"gaps": [], "episodes": []}


def add_steps(run: AuditedRun, record: Record) -> None:
    """A curve that grows too long loses every other point."""
    for step in record["steps"]:
        number, metrics = step.get("number", 0), step.get("metrics", {})
        run["steps"], run["rows"] = [*(run["steps"] or [number])[:1], number], run["rows"] + len(step.get("rows", []))
        for name in (name for name in CURVES if math.isfinite(metrics.get(name, math.nan))):
            curve = run["curves"].setdefault(name, [])
            if len(curve) < POINTS // 2 or number - curve[-1][0] >= curve[1][0] - curve[0][0]:
                curve.append([number, metrics[name]])
            if len(curve) > POINTS:
                del curve[1::2]


def _finite(value: float) -> float | None:
    return float(f"{value:.5g}") if math.isfinite(value) else None


def _gaps(witness: Witness) -> Gaps:
    """Without a step's own weights, the pass is that of the first."""
    first = witness.record["model"]
    folder, has = witness.step.get("weights", first), {name: p for name, p in PARTIES.items() if witness.has(p)}
    gaps = Gaps(step=witness.step["number"], own_weights="weights" in witness.step, tokens=len(witness.tokens))
    gaps |= {"off": {}, "points": {}, "rounding": witness.rounding(ACTOR, folder)}
    for name, party in has.items():
        seen, right = witness.of(party), witness.right(party, first if party == REFERENCE else folder)
        gaps["off"][name] = _finite(witness.gap(seen, right))
        pairs = (
            [_finite(right[n][t]), _finite(seen[n][t])] for n, t in witness.tokens[:: len(witness.tokens) // POINTS + 1]
        )
        gaps["points"][name] = [pair for pair in pairs if None not in pair]
    return gaps


def _episode(step: RecordedStep, place: int, plain: list[float], first: int | None) -> Episode:
    row: Any = step["rows"][place]
    start = max((first or 0) - EPISODE_TOKENS // 2, 0)
    span = slice(start, start + EPISODE_TOKENS)
    columns = {name: row[party.field] for name, party in PARTIES.items() if party.field in row and party != REFERENCE}
    values = {name: list(map(_finite, column[span])) for name, column in (columns | {"forward pass": plain}).items()}
    tokens = {"prompt": row["prompt"][-EPISODE_TOKENS:], "response": row["response"][span], "mask": row["mask"][span]}
    return Episode(step=step["number"], row=place, start=start, first=first, values=values, **tokens)  # type: ignore[typeddict-item]


def _apart(row: Any) -> float:
    pairs = zip(row.get(SAMPLER.field, ()), row.get(ACTOR.field, ()), row["mask"], strict=False)
    return max((abs(a - b) for a, b, bit in pairs if bit), default=0.0)


def add_the_rows(run: AuditedRun, record: Record, oracle: Oracle, broken: list[Deviation]) -> None:
    """The rows that findings name come first, and then those on which the sampler and the actor are furthest apart."""
    steps, plain = {step["number"]: step for step in record["steps"] if step.get("rows")}, dict[Any, list[float]]()
    shows_a_sync = False
    can_score = "model" in record and "temperature" in record["settings"]
    for step in steps_to_score(list(steps.values())) if can_score else ():
        with suppress(Unsupported, BackendError):
            run["gaps"].append(_gaps(witness := Witness(record, step, oracle)))
            if "weights" in step:
                passed = zip(witness.rows, witness.passes(step["weights"])["plain"], strict=True)
                plain |= {(step["number"], place): values for place, values in passed}
            shows_a_sync |= witness.has(SAMPLER) and witness.has(ACTOR) and witness.shows_a_sync()
    if record["settings"].get("may_be_stale"):
        run["skipped"].append("weight sync: the job allows its sampler to lag")
    elif record["settings"].get("old_policy") == "sampler":
        if not any(gaps["own_weights"] for gaps in run["gaps"][1:]):
            run["skipped"].append("weight sync: in bypass mode that takes a later step's weights. Save a checkpoint")
    elif not shows_a_sync and any("sampler" in gaps["off"] for gaps in run["gaps"]):
        why = "the policy has moved too little for a failed one to show. Record more steps, with --steps"
        run["skipped"].append(f"weight sync: {why}")
    named = {(d.details["step"], d.details["row"]): d.details.get("token") for d in broken if "row" in d.details}
    places = [(number, place) for number, step in steps.items() for place in range(len(step["rows"]))]
    places.sort(key=lambda at: (at not in named, -_apart(steps[at[0]]["rows"][at[1]])))
    run["episodes"] = [_episode(steps[at[0]], at[1], plain.get(at, []), named.get(at)) for at in places[:EPISODES]]
    for episode in run["episodes"] if "model" in record else ():
        with suppress(Unsupported, BackendError):
            rows = [episode["prompt"], episode["response"]]
            episode["prompt"], episode["response"] = oracle.call("witness.spelled", folder=record["model"], rows=rows)
