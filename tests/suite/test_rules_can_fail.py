"""Every rule catches a reference that was broken on purpose."""

import json
import re
from contextlib import ExitStack
from functools import cache

import pytest
from broken import BROKEN
from broken.in_verl import IN_VERL
from broken.jobs import WORST
from broken.on_engines import ON_ENGINES
from mutation import RLREF, first_objection, mutable_reference

from rlconform.laws import explanations
from rlconform.resources import GOLDEN
from rlconform.rules import all_rules
from rlconform.rules.sweep.choices import GENERATED, Job
from rlconform.testing import Scope

RULES = {rule.id: rule for rule in all_rules()}


@pytest.fixture(scope="module")
def sessions():
    with ExitStack() as stack:
        yield cache(lambda device, own: stack.enter_context(mutable_reference(device=device, own=own, tier="full")))


def test_every_rule_has_a_broken_backend():
    assert {fault.rule for fault in BROKEN + IN_VERL + ON_ENGINES} == set(RULES)


@pytest.mark.parametrize("fault", BROKEN, ids=lambda fault: f"{fault.rule}: {fault.what}")
def test_the_rule_catches_it(sessions, fault):
    sources = {}
    for file, old, new in fault.edits:
        text = sources.get(file) or (RLREF / file).read_text()
        assert text.count(old) == 1, f"{file} has changed. Plant the fault anew."
        sources[file] = text.replace(old, new)
    session = sessions(fault.device, fault.own)
    cases = [case for case in RULES[fault.rule].cases(session.scope) if re.search(fault.cases, case.id)]
    if fault.rule == GENERATED:
        cases = [Job.named(f"{GENERATED}/{fault.cases}").case]
    if fault in WORST:
        cases = [case for case in cases if case.tier == "quick"]
    objection = first_objection(session, sources, cases)
    assert objection, "no case failed"
    assert objection["outcome"] == "failed", objection["reason"]
    # A typo in the fault would make the stack raise, and so fail any rule.
    assert str(objection["observed"]).startswith("raised") == fault.raises, objection["reason"]
    assert objection.get("explanation", "unexplained") == fault.explained


def test_each_explanation_is_shown_by_a_planted_fault():
    for cause in (value for value in vars(explanations).values() if isinstance(value, explanations.Explanation)):
        assert any(fault.explained.endswith(cause.sentence.format("")) for fault in BROKEN), cause


@pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
def test_a_rule_says_what_why_and_from_where(rule):
    assert rule.statement
    assert rule.why
    assert rule.source
    assert re.fullmatch(r"[a-z]+\.[a-z0-9-]+", rule.id)
    assert rule.cases(Scope()) or rule.area in ("recipe", "device", "sweep")


def test_goldens_are_strict_json():
    for file in GOLDEN.rglob("*.json"):
        assert json.loads(file.read_text(), parse_constant=pytest.fail)
