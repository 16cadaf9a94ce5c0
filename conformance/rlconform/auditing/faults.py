"""The known faults that a real run's config meets."""

import functools
import json
from collections.abc import Iterator

from rlconform.findings.faults import Fault, faults_of
from rlconform.protocol.record import Record
from rlconform.protocol.request import Settings
from rlconform.protocol.settings import ACTOR
from rlconform.resources import FAULTS

ALIKE = 0.85  # The share of a release's keys that a config must have, to count as that release's or a fork's of it.


@functools.cache
def defaults() -> dict[str, Settings]:
    """By release of verl, those of the keys that trigger a fault or tell the releases apart."""
    return json.loads((FAULTS / "verl-defaults.json").read_bytes())


def deciding_keys() -> list[str]:
    triggers = {key for fault in faults_of("verl").values() for key in fault.trigger}
    return sorted(triggers.union(*defaults().values()))


def release_of(record: Record) -> str | None:
    """The listed one that it is, or whose config has the same keys. A log does not say its version."""
    stack, config = record.get("stack", {}), record.get("config", {})
    if stack.get("name") != "verl" or stack.get("version") in defaults():
        return stack.get("version") if stack.get("name") == "verl" else None
    has = {key for key in deciding_keys() if config.get(key) is not None}
    keys = {version: {key for key in own if own[key] is not None} for version, own in defaults().items()}
    nearest = min(keys, key=lambda version: len(keys[version] ^ has))
    return nearest if len(keys[nearest] & has) >= ALIKE * len(keys[nearest]) else None


def met_by(record: Record) -> Iterator[Fault]:
    """Those that `check` would look for, as far as a config decides them. A run that took a step met no crash."""
    if not (version := release_of(record)):
        return
    config, usual, stack = record["config"], defaults()[version], dict(record["stack"])
    facts = {"trainer": "rl", "fsdp": str(config.get(f"{ACTOR}.strategy")).startswith("fsdp")}
    changed = {key for key, value in config.items() if value != usual.get(key)}
    for fault in faults_of("verl").values():
        crashes = all(seen.startswith("raised") for each in fault.observed.values() for seen in each)
        decided = fault.check and fault.job.items() <= facts.items() and not (crashes and record["steps"])
        possible = version in fault.releases and ("libraries" not in stack or fault.can_occur_in(stack))
        if decided and possible and fault.is_triggered(config.get, changed):
            yield fault
