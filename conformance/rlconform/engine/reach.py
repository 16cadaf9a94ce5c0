"""Whether a run looked at what it was asked to: the trainer's step, and the user's own files and cases."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from rlconform.reports.report import Entry, has_verdict
from rlconform.testing.catalog import Case
from rlconform.testing.options import Options

STEP = "update.step"
RL_TRAINERS = ("v0", "v1")

Trainers = Mapping[str, Mapping[str, bool]]  # By case id, the entrypoints that it asked, and whether for a step.


def plainest_jobs(
    options: Options, everything: Sequence[Case], entries: Sequence[Entry], trainers: Trainers
) -> tuple[list[Case], set[str]]:
    """That of each trainer which raised or was out of reach. With the ids of those from which a case wanted a step."""
    unanswered = [e for e in entries if "raised_at" in e or e.get("cause") in ("not-adapted", "environment")]
    asked = {pair for entry in unanswered for pair in trainers[entry["id"]].items()}
    wanted = {f"{STEP}/{entrypoint}" for entrypoint, _ in asked} - {entry["id"] for entry in entries}
    cases = [case for case in everything if case.id in wanted and not any(map(case.matches, options.skip))]
    return cases, {f"{STEP}/{entrypoint}" for entrypoint, for_a_step in asked if for_a_step}


def not_judged(options: Options, cases: Sequence[Case], entries: Sequence[Entry]) -> list[str]:
    """A sentence for each thing without which the run is no pass, whatever a base or a list accepts."""
    return [*_trainers(options, entries), *_named(options, cases, entries)]


def _trainers(options: Options, entries: Sequence[Entry]) -> Iterator[str]:
    steps = {entry["params"]["entrypoint"]: entry for entry in entries if entry["rule"] == STEP}
    stuck = {name: entry for name, entry in steps.items() if entry["outcome"] != "passed"}
    skipped = any(glob.startswith(f"{STEP}/") for glob in options.skip)
    if len(stuck) < len(steps) or skipped:  # Then a trainer may be absent, and SFT out of reach.
        stuck = {name: entry for name, entry in stuck.items() if entry.get("cause") != "not-applicable"}
        stuck = {name: entry for name, entry in stuck.items() if name in RL_TRAINERS or has_verdict(entry)}
    if stuck:
        names, first = " or ".join(stuck), max(stuck.values(), key=has_verdict)
        skip = STEP if len(stuck) > 1 else first["id"]
        yield f"No step of the {names} trainer was seen: {first['reason']}. To do without, pass --skip {skip}."


def _named(options: Options, cases: Sequence[Case], entries: Sequence[Entry]) -> Iterator[str]:
    names = {case.id: case.id if case.id in options.case else case.own for case in cases}
    by_name = defaultdict(list)
    for entry in entries:
        if names.get(entry["id"]) and entry.get("cause") != "not-applicable":
            by_name[names[entry["id"]]].append(entry)
    for name, own in by_name.items():
        if not any(map(has_verdict, own)):
            yield f"{name} got no verdict: {own[0]['reason']}."
