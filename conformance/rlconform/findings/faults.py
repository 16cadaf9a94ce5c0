"""The confirmed faults of released stacks, and what each release was seen to do.

The files in `faults/` are generated: `STACK.json` from the faults' records in `tests/stacks`, and `STACK-VERSION.json`
from a run of the full tier.
"""

import functools
import json
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, Literal, TypedDict

from rlconform.protocol.offers import Offers
from rlconform.protocol.request import Settings
from rlconform.reports.observations import observation, same_observation
from rlconform.reports.schema import Entry
from rlconform.resources import FAULTS
from rlconform.rules.sweep.choices import GENERATED
from rlconform.stacks import STACKS
from rlconform.testing.catalog import Harm

Reach = Literal["default", "common", "rare"]  # Whether default settings meet it, popular recipes, or neither.


@dataclass(frozen=True, kw_only=True)
class Fault:
    name: str
    title: str
    effect: str  # On training.
    harm: Harm
    reach: Reach = "rare"
    trigger: Settings = field(default_factory=dict)  # A list is any of its values, and "*" any but the default.
    when: str = ""  # What else it takes, in words.
    cured_by: list[str] = field(default_factory=list)  # Kernels. With all of them installed, it does not occur.
    under: dict[str, str] = field(default_factory=dict)  # The libraries that it takes, as globs of their versions.
    workaround: str = ""
    source: str = ""  # The function that has it, after its class.
    # What `check` says to a job with the trigger: that is sure to meet it, or may. Otherwise it does not look for it.
    check: Literal["", "error", "warning"] = ""
    job: Settings = field(default_factory=dict)  # What else `check` requires: properties of `checking.job.Job`.
    sign: str = ""  # Words in the title of the finding that `audit` makes of it.
    observed: dict[str, set[str]] = field(default_factory=dict)  # By case id, over all releases.
    releases: set[str] = field(default_factory=set)  # The versions that have it.

    def explains(self, case: Entry) -> bool:
        """Only if the case fails just as it does in a release. A fork's own fault must not get this one's name."""
        ids = (
            [each for each in self.observed if _is_a_part_of(each, case["id"])]
            if case["rule"] == GENERATED
            else [case["id"]]
        )
        return any(same_observation(seen, observation(case)) for each in ids for seen in self.observed.get(each, ()))

    def is_triggered(self, value_of: Callable[[str], Any], changed: Collection[str]) -> bool:
        """`changed` has the keys that are not at their default."""
        return all(
            key in changed if wanted == "*" else fits(value_of(key), wanted) for key, wanted in self.trigger.items()
        )

    def can_occur_in(self, backend: dict[str, Any]) -> bool:
        return all(fnmatchcase(backend.get("libraries", {}).get(name, ""), glob) for name, glob in self.under.items())

    def is_cured_in(self, backend: dict[str, Any]) -> bool:
        """A worker hides the kernels, and so shows the fault all the same."""
        return bool(self.cured_by) and set(self.cured_by) <= set(backend.get("kernels", ()))


def _is_a_part_of(recorded: str, generated: str) -> bool:
    """Whether it is a generated job on the same trainer whose choices that one has too."""
    (start, _, few), (same_start, _, many) = recorded.rpartition("/"), generated.rpartition("/")
    return start == same_start and set(few.split(",")) <= set(many.split(","))


def fits(value: Any, wanted: Any) -> bool:
    """A switch that the stack lacks is off."""
    if isinstance(wanted, bool):
        return bool(value) == wanted
    return value in wanted if isinstance(wanted, list) else value == wanted


class Release(TypedDict):
    offers: Offers  # From which its cases follow. Those that are not named below pass.
    observed: dict[str, dict[str, str]]  # By fault and case id.
    elsewhere: dict[str, dict[str, str]]  # The same, on a GPU or under other libraries. These may pass too.
    unjudged: dict[str, list[str]]  # By rule, globs of what follows the rule in a case's id.


def release(name: str) -> Release:
    return {"elsewhere": {}} | json.loads((FAULTS / f"{name}.json").read_bytes())


@functools.cache
def faults_of(stack: str) -> dict[str, Fault]:
    """By name."""
    if stack not in STACKS:
        return {}
    tables = json.loads((FAULTS / f"{stack}.json").read_bytes())
    faults = {name: Fault(name=name, **table) for name, table in tables.items()}
    for version in STACKS[stack].listed:
        seen = release(f"{stack}-{version}")
        for name, cases in (*seen["observed"].items(), *seen["elsewhere"].items()):
            faults[name].releases.add(version)
            for case_id, observed in cases.items():
                faults[name].observed.setdefault(case_id, set()).add(observed)
    return faults
