"""A project exists to change the advantage, the loss or the sampling. What becomes of a case about the usual one."""

from rlconform.engine.reach import STEP
from rlconform.protocol.offers import Offers
from rlconform.reports.schema import Entry
from rlconform.testing.laws import OWN_METHOD

# Cases about what a project need not offer.
OPTIONAL = ("device.choice/", "wiring.use-shm/", "config.effect/v0/algorithm.")
NEEDS_MORE = ("raised KeyError", "raised AssertionError", "raised FileNotFoundError")
ADVICE = "If that is on purpose, pass --own {}. It is then held only to the general laws."


def allowing_for_a_method(entry: Entry, offers: Offers) -> Entry:
    """An entry has `methods` if it failed by a difference from their formula that is none of the usual mistakes.

    What a project may have done on purpose is no `must`, unless it is new since a base or a list.
    """
    methods = entry.get("methods", [])
    if declared := [method for method in methods if method in offers.get("own", ())]:
        return _not_applicable(entry, OWN_METHOD.format(declared[0]))
    if "entrypoint" not in offers or entry["outcome"] != "failed" or not _may_be_on_purpose(entry):
        return entry
    if entry["observed"] == "raised NotImplementedError" and entry["rule"] != STEP:
        return _not_applicable(entry, f"the project refuses it: {entry['reason'].removeprefix('it raised ')}")
    advice = Entry(workaround=ADVICE.format(" or --own ".join(methods))) if methods else {}
    return entry | advice | {"level": "should", "level_if_new": entry["level"]}


def _may_be_on_purpose(entry: Entry) -> bool:
    """Its plainest job may need a key, a column or a file that its own scripts have. Without it no run passes."""
    needs_more = entry["rule"] == STEP and entry["observed"] in NEEDS_MORE
    optional = entry["id"].startswith(OPTIONAL) and "raised_at" not in entry
    return bool(entry.get("methods") or "refused_by" in entry or optional or needs_more)


def _not_applicable(entry: Entry, reason: str) -> Entry:
    kept = Entry(id=entry["id"], rule=entry["rule"], level=entry["level"], params=entry["params"])
    return kept | {"outcome": "unsupported", "reason": reason, "cause": "not-applicable"}
