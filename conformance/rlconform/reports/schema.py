"""The types of the report, which is plain JSON data. The manual's page on formats says what each key holds."""

from typing import Any, Literal, TypedDict

from rlconform.protocol.offers import Method
from rlconform.protocol.rehearsal import ShownEpisode
from rlconform.protocol.request import Settings
from rlconform.testing.catalog import Case, Harm, Level

Outcome = Literal["passed", "failed", "known", "unsupported", "error"]


class Entry(TypedDict, total=False):
    """Of one case. It always has the first five."""

    id: str
    rule: str
    level: Level
    params: dict[str, str]
    outcome: Outcome
    reason: str
    cause: str
    artificial: str
    input: list[dict[str, Any]]
    expected: Any
    observed: Any
    exhibit: dict[str, Any]
    raised_at: str
    raised_in: str
    called_from: str
    refused_by: str
    workaround: str
    law: str
    laws: list[str]
    explanation: str
    side: str
    harm: Harm
    methods: list[Method]
    level_if_new: Level
    stand_ins: list[str]
    tolerance_used: float
    devices: list[str]
    precision: dict[str, str]
    known: str
    change: str
    base: dict[str, str]
    stale: str
    excused: dict[str, Any]
    carried_over: bool
    drifts: bool
    numbers: dict[str, float]  # Of a generated job, until they have been compared with the base's.


class Finding(TypedDict, total=False):
    """It always has the first four."""

    title: str
    level: Level
    new: bool
    cases: list[str]
    silent: bool
    harm: Harm
    fault: str
    rule: str
    effect: str
    explanation: str
    side: str
    trigger: Settings
    when: str
    workaround: str
    source: str
    suspects: list[str]
    artificial: str
    certain: bool  # From here on, only in the reports of `check` and `audit`.
    error: str
    launches: list[int]
    run: str
    place: str
    step: int
    metric: str


class Gaps(TypedDict, total=False):
    step: int
    own_weights: bool
    tokens: int
    rounding: float
    off: dict[str, float | None]
    points: dict[str, list[Any]]


class Episode(TypedDict):
    step: int
    row: int
    prompt: list[Any]
    response: list[Any]
    mask: list[int]
    start: int
    first: int | None
    values: dict[str, list[float | None]]


class AuditedRun(TypedDict, total=False):
    name: str
    stack: str
    steps: list[int]
    rows: int
    laws: list[str]
    skipped: list[str]
    curves: dict[str, list[list[float]]]
    gaps: list[Gaps]
    episodes: list[Episode]


class Stage(TypedDict):
    name: str
    outcome: str
    note: str


class LaunchEntry(TypedDict, total=False):
    module: str
    arguments: list[str]
    checked: bool
    skipped: list[str]
    entrypoint: str
    devices: int
    cases: int
    data: dict[str, str]
    steps: int
    laws: list[str]
    episode: ShownEpisode


class Report(TypedDict, total=False):
    """It always has those up to `cases`."""

    schema: int
    rlconform: str
    backend: dict[str, Any]
    device: str
    tier: str
    strict: bool
    complete: bool
    findings: list[Finding]
    cases: list[Entry]
    not_judged: list[str]
    engines_left_out: dict[str, bool]
    unmatched: list[str]
    skipped: dict[str, Any]
    against: dict[str, Any]
    functions: dict[str, list[str]]
    sweep: dict[str, int]
    script: str
    launches: list[LaunchEntry]
    path: str
    runs: list[AuditedRun]
    stages: list[Stage]


def entry_of(case: Case) -> Entry:
    """What a report says of it before any outcome."""
    entry = Entry(id=case.id, rule=case.rule.id, level=case.level, params=case.params)
    return entry | {"artificial": case.artificial} if case.artificial else entry
