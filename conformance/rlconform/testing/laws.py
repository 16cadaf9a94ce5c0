"""Laws: what holds of any record. One is written as a rule is, and takes a record and the oracles."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from rlconform.errors import BackendError, Deviation
from rlconform.protocol import NotAdapted, Unsupported
from rlconform.protocol.offers import Method
from rlconform.protocol.record import JobSettings, Record, RecordedStep, Row, WeightUpdate
from rlconform.protocol.shapes import hints
from rlconform.testing.backend import Oracle
from rlconform.testing.catalog import Harm, Level, Rule, check_declaration

OWN_METHOD = "the project has its own {}, which is held only to the general laws"
SECTIONS = {"settings": JobSettings, "rows": Row, "updates": WeightUpdate}
PARTS = {*hints(Record), *hints(RecordedStep)}
PARTS |= {f"{section}.{name}" for section, kind in SECTIONS.items() for name in hints(kind)}


@dataclass(frozen=True)
class Law:
    rule: Rule  # Its `check` takes the record and the oracles.
    needs: Sequence[str]

    def steps_of(self, record: Record) -> list[RecordedStep]:
        """Those that have all that it needs."""
        return [step for step in record.get("steps", []) if all(_has({**record, **step}, part) for part in self.needs)]

    def __call__(self, record: Record, oracle: Oracle) -> None:
        """The function sees only those steps. Without any, the law is not judged."""
        if not (steps := self.steps_of(record)):
            raise NotAdapted(f"no step of the job's record has all of {', '.join(self.needs)}")
        try:
            self.rule.check(record | {"steps": steps}, oracle)
        except Deviation as deviation:
            deviation.details.setdefault("methods", list(self.rule.methods))
            if own := set(deviation.details["methods"]).intersection(record.get("settings", {}).get("own", ())):
                raise Unsupported(OWN_METHOD.format(min(own))) from None
            raise


def _has(step: dict[str, Any], part: str) -> bool:
    section, _, name = part.partition(".")
    if not name:
        return bool(step.get(section)) if section == "rows" else section in step
    items = [step.get(section, {})] if section == "settings" else step.get(section, [])
    return bool(items) and all(name in item for item in items)


LAWS: dict[str, Law] = {}


def law(
    id: str,
    *,
    needs: Sequence[str],
    source: str = "",
    level: Level = "must",
    harm: Harm | None = None,
    methods: tuple[Method, ...] = (),
) -> Callable[[Callable[[Record, Oracle], None]], Law]:
    """`needs` names parts of a record or of its steps, such as `model`, `settings.temperature` and `rows.scores`."""
    check_declaration(id, level, harm, LAWS)
    if unknown := sorted(set(needs) - PARTS):
        raise ValueError(f"{id} needs {unknown[0]!r}, which no record has. The parts are {', '.join(sorted(PARTS))}")
    return lambda check: LAWS.setdefault(id, Law(Rule(id, level, source, check, harm, methods=methods), needs))


def verdicts(record: Record, oracle: Oracle) -> dict[str, Deviation | None]:
    """For each law that can be judged, by its id: how the record breaks it, or None."""
    found: dict[str, Deviation | None] = {}
    for id, each in LAWS.items():
        try:
            each(record, oracle)
            found[id] = None
        except Deviation as deviation:
            found[id] = deviation
        except Unsupported:
            pass
    return found


def hold_to_every_law(record: Record, oracle: Oracle) -> list[str]:
    """Returns the ids of those that were judged. The failure shows each that is broken, so that none hides another."""
    found = verdicts(record, oracle)
    if not (broken := {id: deviation for id, deviation in found.items() if deviation}):
        return list(found)
    first = min(broken, key=lambda id: (bool(broken[id].details["methods"]), LAWS[id].rule.level != "must"))
    expected, observed = ({id: vars(broken[id])[side] for id in broken} for side in ("expected", "observed"))
    details = broken[first].details | {"law": first, "level": LAWS[first].rule.level}
    raise Deviation(broken[first].reason, expected, observed, details)


def explain_by_a_law(failure: Deviation, records: Iterable[Callable[[], Record]], oracle: Oracle) -> None:
    """A rule's own failure most likely follows from a ruinous mistake that a law finds in its job."""
    if {"explanation", "raised_at", "law"} & failure.details.keys():
        return
    with suppress(BackendError, Deviation):
        for broken in (each for record in records for each in verdicts(record(), oracle).values() if each):
            if broken.details.get("harm") == "ruins":
                failure.details |= {key: broken.details[key] for key in ("explanation", "side", "harm", "methods")}
                return
