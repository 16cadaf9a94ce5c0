"""verl's older releases, under transformers 4: `nox -s generations`."""

from collections import Counter

import pytest
from releases import OLDER_VERL, flags, transformers_4

AREAS = ("advantage", "loss", "data", "wiring", "update")
# The cases of the quick tier that each release is known to pass, by area.
PASSES = {
    "verl-0.1": (39, 24, 8, 9, 1),
    "verl-0.2.0.post2": (148, 25, 12, 9, 9),
    "verl-0.3.0.post1": (181, 25, 18, 19, 9),
    "verl-0.4.1": (315, 61, 22, 26, 16),
    "verl-0.5.0": (366, 84, 24, 26, 16),
    "verl-0.6.1": (407, 140, 18, 41, 19),
    "verl-0.7.0": (407, 206, 38, 60, 22),
}


@pytest.mark.parametrize("name", OLDER_VERL)
def test_a_release_takes_a_step_and_passes_what_it_is_known_to(cli, name):
    run = cli("run", *flags(name), env=transformers_4())
    passed = Counter(case["rule"].partition(".")[0] for case in run.cases.values() if case["outcome"] == "passed")
    assert Counter(dict(zip(AREAS, PASSES[name], strict=True))) - passed == Counter()
    assert run.cases["update.step/v0"]["outcome"] == "passed"


@pytest.mark.parametrize("name", OLDER_VERL)
def test_the_full_tier_has_no_error_and_most_of_its_verdicts_are_passes(cli, name):
    run = cli("run", *flags(name), "--tier", "full", env=transformers_4())
    outcomes = Counter(case["outcome"] for case in run.cases.values())
    assert (outcomes["error"], outcomes["passed"] > outcomes["failed"]) == (0, True)
