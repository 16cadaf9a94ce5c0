"""Two records of one job, as from a GPU and an NPU: the first stage at which they part by more than rounding.

Two devices sample other tokens from one seed. So log-probabilities are compared as far as two responses to a prompt are
alike, and the later stages on the rows and the groups that both records have.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from rlconform.laws.advantages import WITHIN_GROUPS
from rlconform.laws.witness import ACTOR, FEWEST_TOKENS, REFERENCE, SAMPLER, Party, Witness, mean_gap
from rlconform.protocol import Unsupported
from rlconform.protocol.record import Record, RecordedStep
from rlconform.reports.schema import Stage
from rlconform.testing import Oracle, agrees, live
from rlconform.testing.compare import first_difference
from rlconform.testing.tolerances import GRADIENT, LOG_PROBS, REAL_ADVANTAGE, ROUNDINGS_OF_TWO


def _stage(name: str, agree: bool | None, note: str) -> Stage:
    return {"name": name, "outcome": {True: "agree", False: "part", None: "not compared"}[agree], "note": note}


def _log_probs(party: Party, records: list[Record], steps: list[RecordedStep], oracle: Oracle) -> Stage:
    by_prompt, differences = defaultdict(list), {}
    for row in (row for row in steps[1]["rows"] if party.field in row):
        by_prompt[tuple(row["prompt"])].append(row)
    rows: Any = (row for row in steps[0]["rows"] if party.field in row)
    for row in rows:
        for other in by_prompt[tuple(row["prompt"])]:
            for t in range(first_difference(row["response"], other["response"])):
                if row["mask"][t] and other["mask"][t]:
                    key = hash((*row["prompt"], *row["response"][: t + 1]))
                    differences[key] = abs(row[party.field][t] - other[party.field][t])  # type: ignore[literal-required]
    name = f"{party.name[4:]}'s log-probabilities"
    if len(differences) < FEWEST_TOKENS:
        return _stage(name, None, f"they have {len(differences)} tokens in common, and that takes {FEWEST_TOKENS}")
    dtypes = {record["settings"].get("sampler_dtype" if party == SAMPLER else "dtype") for record in records}
    allowed, basis = (
        LOG_PROBS["float32" if dtypes == {"float32"} else "bfloat16"].absolute,
        "--model would measure that",
    )
    for record, step in zip(records, steps, strict=True) if "model" in records[0] else ():
        with suppress(Unsupported):
            measured = ROUNDINGS_OF_TWO * Witness(record, step, oracle).rounding(party, record["model"])
            allowed, basis = max(measured, allowed if basis == "measured" else 0), "measured"
    gap = mean_gap(list(differences.values()))
    note = f"apart by {gap:.2g} on {len(differences)} tokens, where rounding explains {allowed:.2g} ({basis})"
    return _stage(name, gap <= allowed, note)


def _by_tokens(step: RecordedStep, field: str, whole_groups: bool) -> dict[Any, float]:
    """An advantage depends on the other responses of its group too."""
    groups = defaultdict(list)
    for row in step["rows"]:
        groups[row.get("group")].append(tuple(row["response"]))
    return {
        (*row["prompt"], None, *row["response"], *(sorted(groups[row.get("group")]) if whole_groups else ())): float(
            sum(live(row, field))
        )
        for row in step["rows"]
        if field in row
    }


def stages(records: list[Record], oracle: Oracle) -> Iterator[Stage]:
    """Of the first step. After it, the two have other weights."""
    steps, (ours, theirs) = [record["steps"][0] for record in records], (dict(each["settings"]) for each in records)
    keys = [
        key for key in ours | theirs if ours.get(key) != theirs.get(key) and "dtype" not in key and "micro" not in key
    ]
    notes = [f"{key} is {ours.get(key)} and {theirs.get(key)}" for key in keys]
    if steps[0]["number"] != steps[1]["number"]:
        notes.append(f"they begin at steps {steps[0]['number']} and {steps[1]['number']}")
    yield _stage("settings", not notes, "; ".join(notes))
    prompts = [Counter(tuple(row["prompt"]) for row in step["rows"]) for step in steps]
    shared, partial = len(prompts[0].keys() & prompts[1].keys()), any(step.get("partial") for step in steps)
    yield _stage(
        "prompts",
        (bool(shared) or None) if partial else prompts[0] == prompts[1],
        f"{shared} of {len(prompts[0])} in common",
    )
    for party in (SAMPLER, ACTOR, REFERENCE):
        if all(party.field in step["rows"][0] for step in steps):
            yield _log_probs(party, records, steps, oracle)
    batches = [sorted((row["prompt"], row["response"]) for row in step["rows"]) for step in steps]
    one_batch = not partial and batches[0] == batches[1]
    for field in ("scores", "advantages"):
        if field == "advantages" and ours.get("estimator") not in WITHIN_GROUPS and not one_batch:
            yield _stage(field, None, "they depend on the whole batch")
            continue
        left, right = (_by_tokens(step, field, field == "advantages") for step in steps)
        same = [agrees(left[key], right[key], REAL_ADVANTAGE) for key in left.keys() & right.keys()]
        note = f"{sum(same)} of the {len(same)} rows in common agree" if same else "they sampled other responses"
        yield _stage(field, all(same) if same else None, note)
    norms = [step.get("metrics", {}).get("actor/grad_norm") for step in steps]
    if not (one_batch and all(norms)):
        yield _stage("gradient", None, "that takes one whole batch in both, with its norm")
    else:
        ratio = float(norms[0] or 0) / float(norms[1] or 0)
        yield _stage(
            "gradient", agrees(ratio, 1.0, GRADIENT["bfloat16"]), f"its norm is {norms[0]:.4g} and {norms[1]:.4g}"
        )
