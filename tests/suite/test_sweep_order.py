"""Which jobs a sweep generates, on a stack that is a function from a job to its result."""

from itertools import combinations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlconform.engine.code import edited_words
from rlconform.engine.plugin import Result
from rlconform.engine.sweeping.drift import smallest_that_differ
from rlconform.engine.sweeping.leads import Leads
from rlconform.engine.sweeping.order import Order
from rlconform.engine.sweeping.sweep import Sweep
from rlconform.reports.schema import entry_of
from rlconform.rules import all_rules
from rlconform.rules.sweep.choices import Job, setting
from rlconform.rules.sweep.numbers import numbers_of

all_rules()
ROOT = Job("v1")
MENU = [f"a.k{number}=true" for number in range(30)] + ["a.mode=x", "a.mode=y", "critic.k1=true"]
SOURCE = f"""
def fit(config):
    print({", ".join(f"config.k{number}" for number in range(30))})
    if config.mode == "x":
        update_critic(config)
    if config.k17:
        rare()
def update_critic(config): pass
def rare(): pass
"""


def result_of(job, fault=()):
    opened = {"a.mode=x": "update_critic", "a.k17=true": "rare"}
    ran = {"fit", *(opened[choice] for choice in job.choices & opened.keys())}
    failed = {"outcome": "failed", "reason": "it raised", "raised_at": "s.py:1"}
    entry = entry_of(job.case) | (failed if fault and job.choices >= set(fault) else {"outcome": "passed"})
    return Result(entry, frozenset(f"s.py:{name}" for name in ran), {}, frozenset(), frozenset())


def swept(fault=(), changed=(), known=(), most=10_000):
    sweep, tried = Sweep({ROOT: MENU}, Order(Leads({"s.py": SOURCE}, changed), []), [], 1), []
    for result in known:
        sweep.learn(result)
    while len(tried) < most and (cases := sweep.take()):
        tried.append(Job.named(cases[0].id))
        sweep.learn(result_of(tried[-1], fault))
    return sweep, tried


def test_each_choice_is_tried_alone_and_each_pair_in_far_fewer_jobs():
    sweep, tried = swept()
    assert {ROOT.with_([choice]) for choice in MENU} <= set(tried)
    pairs = [set(pair) for pair in combinations(MENU, 2) if ROOT.with_(pair)]
    assert all(any(pair <= job.choices for job in tried) for pair in pairs)
    assert len(tried) < len(pairs) / 5
    progress = sweep.progress()
    assert (progress["alone"], progress["pairs"]) == (progress["all_alone"], progress["all_pairs"])


@settings(max_examples=6, derandomize=True, deadline=None)
@given(st.sets(st.sampled_from(MENU[:-2]), min_size=1, max_size=2))
def test_a_failure_is_reported_once_with_the_fewest_choices(fault):
    sweep, _ = swept(fault)
    failing = [result.entry["id"] for result in sweep.worth_reporting() if result.entry["outcome"] == "failed"]
    assert failing == [ROOT.with_(fault).case.id]


def test_choices_that_open_code_come_first_and_a_section_is_tried_where_it_is_on():
    _, tried = swept()
    assert {job.choices for job in tried[1:3]} == {frozenset(["a.mode=x"]), frozenset(["a.k17=true"])}
    assert ROOT.with_(["a.mode=x", "critic.k1=true"]) in tried


@pytest.mark.parametrize(("function", "choice"), [("rare", "a.k17=true"), ("update_critic", "a.mode=x")])
def test_a_changed_function_comes_before_all(function, choice):
    assert swept(changed=[f"s.py:{function}"], most=2)[1][1].choices == {choice}


def test_a_second_sweep_goes_on_where_the_first_ended():
    first, before = swept(most=25)
    second, after = swept(known=first.results.values())
    assert set(before).isdisjoint(after)
    assert first.progress()["alone"] < second.progress()["alone"] == len(MENU)


def test_a_refusal_does_not_take_the_place_of_a_failure():
    small, large = ROOT.with_(MENU[:1]), ROOT.with_(MENU[:2])
    failure = result_of(large, MENU[:2])
    excuse = {key: failure.entry[key] for key in ("outcome", "reason", "raised_at")}
    refused = result_of(small)._replace(entry=result_of(small).entry | {"excused": excuse})
    sweep, _ = swept(known=[refused, failure], most=0)
    assert failure in sweep.worth_reporting()


def test_the_jobs_of_a_list_are_run_and_reported_whatever_the_budget():
    sweep, listed = Sweep({ROOT: MENU}, Order(Leads({}, []), []), [], 0), ROOT.with_(MENU[:3])
    sweep.insist_on([listed])
    while cases := sweep.take():
        sweep.learn(result_of(Job.named(cases[0].id), MENU[:1]))
    failing = {result.entry["id"] for result in sweep.worth_reporting() if result.entry["outcome"] == "failed"}
    assert failing == {listed.case.id, ROOT.with_(MENU[:1]).case.id}


WORD = st.from_regex(r"[a-z][a-z_.-]{0,6}", fullmatch=True).filter(lambda word: word not in ("true", "false", "null"))
VALUES = st.none() | st.booleans() | st.integers() | st.floats(1e-12, 1e30) | WORD | st.lists(WORD | st.integers(0))


@settings(max_examples=200, derandomize=True)
@given(VALUES)
def test_an_id_gives_back_its_settings(value):
    assert Job.named(ROOT.with_([setting("a.b", value), "resumed"]).case.id).settings == {"a.b": value}


@pytest.mark.parametrize(
    ("spelled", "advice"),
    [
        ("v 2/plain", "such as v1"),
        ("v1/on=megatron,on=vllm", "two"),
        ("v1/rows=odd", "rows=nested"),
        ("v1/validated,resumed", "v1/resumed,validated"),
    ],
)
def test_a_wrong_id_is_wrong_usage(cli, spelled, advice):
    run = cli("run", "--case", f"sweep.job/{spelled}")
    assert (run.status, advice in run.err) == (2, True)


def test_a_difference_from_the_base_is_named_once_in_its_smallest_job():
    usual = {"gradient at step 1": 2.0, "loss at step 1": 1.0, "entropy at step 1": float("nan")}
    edits = {
        "": {"gradient at step 1": 2.001},
        "a.b=1": {"loss at step 1": 0.5},
        "a.b=1,a.c=1": {"loss at step 1": 0.7},
        "a.b=1,a.d=1": {"loss at step 1": 0.5, "gradient at step 1": 3.0},
        "a.b=1,a.d=1,a.e=1": {"entropy at step 1": 1.0},
        "a.f=1": {"a metric of its own": 1.0},
    }
    fork = {ROOT.only(filter(None, choices.split(","))): usual | edit for choices, edit in edits.items()}
    found = smallest_that_differ(fork, dict.fromkeys(fork, usual))
    assert {job.case.params["choices"]: names for job, names in found.items()} == {
        "a.b=1": ["loss at step 1"],
        "a.b=1,a.d=1": ["gradient at step 1"],
    }


def test_numbers_end_where_rounding_decides():
    def steps(gradient):
        metrics = {"actor/entropy": 1.0, "timing_s/step": 3.0}
        return [{"number": n, "updates": [{"gradient": gradient, "move": 1.0}], "metrics": metrics} for n in (1, 2)]

    first = ["gradient at step 1", "move of the weights at step 1", "actor/entropy at step 1"]
    assert list(numbers_of({"steps": steps(1.0)})) == first + [name.replace("1", "2") for name in first]
    assert list(numbers_of({"steps": steps(1.0), "settings": {"real_sampler": True}})) == first
    assert list(numbers_of({"steps": steps(1e-9)})) == first[::2]
    assert numbers_of({"steps": steps(1.0), "settings": {"dtype": "bfloat16"}}) == {}


def test_of_the_keys_that_a_changed_function_reads_those_around_the_edit_come_first():
    fork = {"s.py": SOURCE.replace("        rare()", "        print(config.k23)")}
    leads = Leads(fork, ["s.py:fit"], edited_words(fork, {"s.py": SOURCE}))
    aims = {choice: leads.aim(choice, frozenset(["s.py:fit"])) for choice in MENU}
    assert {choice for choice in MENU if aims[choice] == 1} == {"a.k17=true", "a.k23=true"}
    assert min(aims.values()) > 0
