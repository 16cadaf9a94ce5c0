"""The generated jobs of a run: what the stack offers for them, and a sweep that begins with what is already known."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from rlconform.engine.base import Base
from rlconform.engine.code import changed_functions, edited_words, texts_of
from rlconform.engine.known import KnownList
from rlconform.engine.selection import is_generated
from rlconform.engine.session import Session
from rlconform.engine.sweeping.leads import Leads
from rlconform.engine.sweeping.order import Candidate, Order
from rlconform.engine.sweeping.sweep import Sweep
from rlconform.engine.team import Team
from rlconform.errors import BackendError, Deviation, NothingJudged
from rlconform.protocol import Unsupported
from rlconform.protocol.offers import Offers
from rlconform.protocol.sweep import SPREAD, VISION, ListSettings
from rlconform.rules.sweep.choices import ENTRYPOINTS, Job, name_of, setting
from rlconform.rules.sweep.features import FEATURES
from rlconform.rules.sweep.jobs import Draft
from rlconform.testing import Oracle, Scope

SEES = re.compile(rf"model=({'|'.join(VISION)})(-|$)")
ON_ENGINES = ("qwen3", "qwen3_moe", "tied", "own-tokenizer")  # For these the stand-ins have the kernels.


def _roots(scope: Scope) -> Iterator[Job]:
    """A project has one trainer. An engine takes part where it is installed, and alone if it is asked for."""
    offers, asked = scope.offers, set(scope.options.engine)
    at_hand = {name for name in offers.get("engines", ()) if name in offers["installed"]}
    at_hand |= {"flash_attn"} if "sequence parallelism" in offers.get("features", ()) else set()
    entrypoints = ["v0"] if "entrypoint" in offers else [e for e in ENTRYPOINTS if e not in offers.get("lacks", ())]
    others = [] if asked else offers.get("trainers", [])
    yield from () if asked else map(Job, [*entrypoints, *others])
    yield from (Job(each, frozenset(["on=two-ranks"])) for each in others)
    for choice, feature in ((choice, FEATURES[choice]) for choice in FEATURES if name_of(choice) == "on"):
        if set(feature.plan["engines"]) <= (asked or at_hand) and scope.options.device != "sim":
            yield from (Job(each, frozenset([choice])) for each in entrypoints if each in feature.trainers)


def menus_of(session: Session) -> tuple[dict[Job, list[str]], list[str]]:
    """The choices for each trainer and engine, and a sentence on each whose keys cannot be listed."""
    menus, gaps, refusal = dict[Job, list[str]](), list[str](), "no trainer runs on that engine and device"
    for root in dict.fromkeys(_roots(session.scope)):
        plain = Draft(root, session.workspace, Oracle(session.oracle_client)).requests()[0]
        engines = ["megatron"] if plain.engines == ["megatron"] else None  # It has a config of its own.
        try:
            request = ListSettings(entrypoint=root.entrypoint, config=plain.config, engines=engines)
            schema = session.backend.call(request, patience=3)
        except (Unsupported, Deviation, BackendError) as error:
            refusal = str(error)
            if not isinstance(error, Unsupported):  # Its plainest job may say more.
                menus[root] = []
                gaps.append(f"No job could be generated from {root.case.id}: {refusal.rstrip('.')}.")
            continue
        choices = [each for each in FEATURES if name_of(each) != "on" and root.kind in FEATURES[each].trainers]
        choices += [
            each for name in schema["architectures"] if (each := f"model={name}") not in (*FEATURES, "model=llama")
        ]
        choices += [f"plug-in={name}" for name in schema["plug_ins"]]
        choices += [setting(key, value) for key, values in schema["settings"].items() for value in values]
        choices = [choice for choice in choices if not (schema.get("text_only") and SEES.match(choice))]
        menus[root] = [choice for choice in choices if _suits(choice, plain, session.scope.offers)]
    if not any(menus.values()):
        raise NothingJudged(f"--tier sweep: no job can be generated: {refusal}. Use --tier full.")
    return menus, gaps


def _suits(choice: str, plain: Any, offers: Offers) -> bool:
    name, _, value = choice.partition("=")
    if name == "model" and plain.engines:
        return value in ON_ENGINES
    if name == "sampler":
        routes = [
            "cached",
            "asynchronous",
            *offers.get("sync_routes", ()),
            *["own"] * ("own sampler" in offers.get("features", ())),
        ]
        return value in routes and plain.engines != ["vllm"] and (plain.ranks == 1 or value == "colocated")
    if name == "exported":
        return value in offers.get("exporters", [value]) and (value == "saver" or plain.engines != ["megatron"])
    return plain.ranks > 1 or not SPREAD.search(name)


def start(team: Team, menus: dict[Job, list[str]], lit: Iterable[str], base: Base | None, listed: KnownList) -> Sweep:
    """`lit` has the functions that the other cases ran."""
    memory, options = team.memory, team.session.scope.options
    assert memory
    folders = team.session.client.describe().get("folders", [])
    sides = memory.texts, texts_of(base.counterparts_of(folders)) if base else memory.texts
    order = Order(Leads(memory.texts, changed_functions(*sides), edited_words(*sides)), lit)
    found = Sweep(menus, order, options.skip, options.budget)
    for job in _jobs_among(memory.results, found):
        found.learn(memory.results[job.case.id])
    for job in _jobs_among(memory.outdated, found):
        order.add(Candidate(job, "", memory.outdated[job.case.id]))
    found.insist_on(_jobs_among([*listed.deviations, *listed.passed], found))
    return found


def _jobs_among(ids: Iterable[str], found: Sweep) -> Iterator[Job]:
    """Those on the sweep's trainers and engines. A list may have one that this release would not generate."""
    for case_id in filter(is_generated, list(ids)):
        with suppress(ValueError):
            if (job := Job.named(case_id)).root in found.menus and not found.is_skipped(job):
                yield job
