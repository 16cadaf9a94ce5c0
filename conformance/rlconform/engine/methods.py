"""A project exists to change the advantage, the loss or the sampling. What becomes of a case about the usual one."""

from rlconform.engine.reach import STEP
from rlconform.protocol.offers import Offers
from rlconform.reports.schema import Entry
from rlconform.testing.laws import OWN_METHOD

ADVICE = "If that is on purpose, pass --own {}. It is then held only to the general laws."


def allowing_for_a_method(entry: Entry, offers: Offers) -> Entry:
    """An entry has `methods` if it failed by a difference from their formula that is none of the usual mistakes.

    In a project that may be on purpose, as may a refusal of one of verl's options. Neither is a `must`, unless it is
    new since a base or a list.
    """
    methods = entry.get("methods", [])
    if declared := [method for method in methods if method in offers.get("own", ())]:
        return _not_applicable(entry, OWN_METHOD.format(declared[0]))
    if "entrypoint" not in offers or entry["rule"] == STEP or not (methods or "refused_by" in entry):
        return entry
    if entry["observed"] == "raised NotImplementedError":
        return _not_applicable(entry, f"the project refuses it: {entry['reason'].removeprefix('it raised ')}")
    advice = Entry(workaround=ADVICE.format(" or --own ".join(methods))) if methods else {}
    return entry | advice | {"level": "should", "level_if_new": entry["level"]}


def _not_applicable(entry: Entry, reason: str) -> Entry:
    kept = Entry(id=entry["id"], rule=entry["rule"], level=entry["level"], params=entry["params"])
    return kept | {"outcome": "unsupported", "reason": reason, "cause": "not-applicable"}
