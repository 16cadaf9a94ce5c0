"""Whether a run looked at what it was asked to: the trainer's step, and the user's own files and cases."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from rlconform.protocol.engines import ENGINES
from rlconform.reports.report import has_verdict
from rlconform.reports.schema import Entry
from rlconform.rules.sweep.choices import GENERATED
from rlconform.testing.catalog import Case, Scope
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


def worth_reporting(tried: Sequence[Entry], needed: set[str]) -> list[Entry]:
    """Of the plainest jobs that a run added: those that failed, and those that it needed and did not see."""
    stuck = [entry for entry in _stuck(tried, lenient=False) if entry["id"] in needed]
    return [entry for entry in tried if entry["outcome"] == "failed" or entry in stuck]


def not_judged(options: Options, cases: Sequence[Case], entries: Sequence[Entry]) -> list[str]:
    """A sentence for each thing without which the run is no pass, whatever a base or a list accepts."""
    gaps = [*_trainers(options, entries), *_named(options, cases, entries), *_engines(options, cases, entries)]
    generated = [entry for entry in entries if entry["rule"] == GENERATED]
    if options.sweeps and generated and not any(e["outcome"] == "passed" and "excused" not in e for e in generated):
        reason = generated[0].get("excused", generated[0])["reason"]
        gaps.append(f"No generated job ran to its end: {reason.rstrip('.')}. Use --tier full.")
    return gaps


def engines_left_out(scope: Scope, cases: Sequence[Case], entries: Sequence[Entry]) -> dict[str, bool]:
    """The stack's real engines on which a whole run had no verdict, each with whether it is installed."""
    judged = {name for name, own in _by_engine(cases, entries).items() if any(map(has_verdict, own))}
    names = scope.offers.get("engines", []) if scope.options.selects_all else []
    return {name: name in scope.offers["installed"] for name in names if name not in judged}


def _by_engine(cases: Sequence[Case], entries: Sequence[Entry]) -> dict[str, list[Entry]]:
    engines = {case.id: case.rule.engines for case in cases}
    return {name: [entry for entry in entries if name in engines.get(entry["id"], ())] for name in ENGINES}


def _engines(options: Options, cases: Sequence[Case], entries: Sequence[Entry]) -> Iterator[str]:
    for name, own in _by_engine(cases, entries).items():
        if name in options.engine and own and not any(map(has_verdict, own)):
            yield f"No case on {ENGINES[name].title} got a verdict: {own[0]['reason']}."


def _stuck(steps: Sequence[Entry], lenient: bool) -> list[Entry]:
    """Once one trainer has taken a step, another may be absent, and SFT out of reach."""
    others = [entry for entry in steps if entry["outcome"] != "passed"]
    existing = [entry for entry in others if entry.get("cause") != "not-applicable"]
    if len(others) == len(steps) and not lenient:
        return existing or others
    return [entry for entry in existing if entry["params"]["entrypoint"] in RL_TRAINERS or "cause" not in entry]


def _trainers(options: Options, entries: Sequence[Entry]) -> Iterator[str]:
    skipped = any(glob.startswith(f"{STEP}/") for glob in options.skip)
    if stuck := _stuck([entry for entry in entries if entry["rule"] == STEP], lenient=skipped):
        names, first = " or ".join(entry["params"]["entrypoint"] for entry in stuck), max(stuck, key=has_verdict)
        skip, reason = STEP if len(stuck) > 1 else first["id"], first["reason"].rstrip(".")
        yield f"No step of the {names} trainer was seen: {reason}. To do without, pass --skip {skip}."


def _named(options: Options, cases: Sequence[Case], entries: Sequence[Entry]) -> Iterator[str]:
    names = {case.id: case.id if case.id in options.case else case.own for case in cases}
    by_name = defaultdict(list)
    for entry in entries:
        if names.get(entry["id"]) and entry.get("cause") != "not-applicable":
            by_name[names[entry["id"]]].append(entry)
    for name, own in by_name.items():
        if not any(map(has_verdict, own)):
            yield f"{name} got no verdict: {own[0]['reason']}."
