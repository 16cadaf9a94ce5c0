"""The confirmed faults of released stacks: what `faults/STACK.toml` says of each, and the cases that show it."""

import functools
from dataclasses import dataclass, field

import tomli

from rlconform.protocol.request import Settings
from rlconform.reports.observations import observation, same_observation
from rlconform.reports.report import Entry
from rlconform.resources import PACKAGE, SHIPPED_LISTS

REACH = ("default", "common", "rare")


@dataclass(frozen=True, kw_only=True)
class Fault:
    """`faults/verl.toml` explains the fields."""

    name: str
    title: str
    effect: str
    reach: str = "rare"
    trigger: Settings = field(default_factory=dict)
    when: str = ""
    workaround: str = ""
    source: str = ""
    check: str = ""
    job: Settings = field(default_factory=dict)
    observed: dict[str, set[str]] = field(default_factory=dict)  # By case id, over all shipped lists.
    releases: set[str] = field(default_factory=set)  # The versions whose lists have it.

    def explains(self, case: Entry) -> bool:
        """Only if the case fails just as it does in a release. A fork's own fault must not get this one's name."""
        return any(same_observation(recorded, observation(case)) for recorded in self.observed.get(case["id"], ()))


def described(stack: str) -> dict[str, Fault]:
    """By name, with the worst first."""
    file = PACKAGE / "faults" / f"{stack}.toml"
    tables = tomli.loads(file.read_text("utf-8")) if file.is_file() else {}
    return {name: Fault(name=name, **table) for name, table in tables.items()}


@functools.cache
def faults_of(stack: str) -> dict[str, Fault]:
    """With their cases. In a shipped list, an entry's reason is its fault's title."""
    faults = described(stack)
    by_title = {fault.title: fault for fault in faults.values()}
    for file in sorted(SHIPPED_LISTS.glob(f"{stack}-*.toml"), reverse=True) if faults else []:
        for deviation in tomli.loads(file.read_text("utf-8"))["deviation"]:
            fault = by_title[deviation["reason"]]
            fault.releases.add(file.stem.partition("-")[2])
            for case_id, observed in deviation["cases"].items():
                fault.observed.setdefault(case_id, set()).add(observed)
    return faults
