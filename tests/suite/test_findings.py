"""From failing cases to findings."""

import json

import pytest
from helpers import ADAPTERS

from rlconform.engine import known
from rlconform.findings import failures, findings_in
from rlconform.findings.faults import faults_of
from rlconform.rules import all_rules
from rlconform.stacks import STACKS

GEO_MEAN = "loss.split/geo_mean/token-mean"
LISTED = known.load("verl-0.9.1").deviations


def case(case_id, outcome="failed", level="must", **more):
    rule, *values = case_id.split("/")
    failure = {"reason": "wrong loss, first at [0]", "expected": 1, "observed": 2} if outcome != "passed" else {}
    params = dict(zip(("loss", "mode"), values, strict=False))
    return {"id": case_id, "rule": rule, "level": level, "params": params, "outcome": outcome, **failure, **more}


def listed(case_id, **more):
    return case(case_id, observed=LISTED[case_id].observed, **more)


def findings(cases, runs=None, version="0.9.1", kernels=(), **arguments):
    all_rules()
    report = {
        "backend": {"path": "/fork/verl", "version": version, "config": "verl", "kernels": kernels},
        "cases": cases,
    }
    return findings_in(report, {key: frozenset(value) for key, value in (runs or {}).items()}, **arguments)


def test_a_failure_that_the_release_has_gets_its_title_trigger_and_place():
    place = "verl/moved.py:compute_policy_loss_geo_mean"
    (finding,) = findings([listed(GEO_MEAN)], {GEO_MEAN: [place, "verl/a.py:other"]})
    assert (finding["new"], finding["source"], finding["cases"]) == (False, place, [GEO_MEAN])
    assert finding["trigger"] == {"actor_rollout_ref.actor.policy_loss.loss_mode": "geo_mean"}
    assert "micro-batches" in finding["title"]


def test_a_known_fault_does_not_lend_its_name_to_another_failure_of_its_case():
    (finding,) = findings([case(GEO_MEAN)])
    assert (finding["new"], "fault" in finding) == (True, False)


@pytest.mark.parametrize(("version", "new"), [("0.7.1", False), ("0.6.0.dev", False), ("0.9.1", True)])
def test_a_fault_that_upstream_had_fixed_is_new_when_it_comes_back(version, new):
    case_id = "loss.kl/k3+/ordinary"
    assert findings([case(case_id, observed="raised NotImplementedError")], version=version)[0]["new"] == new


def test_with_a_list_or_a_base_whatever_that_does_not_accept_is_new():
    assert findings([listed(GEO_MEAN)], has_baseline=True)[0]["new"]
    assert not findings([listed(GEO_MEAN, outcome="known")], has_baseline=True)[0]["new"]


def test_new_comes_before_known_and_then_the_greater_harm_and_the_silent_before_the_loud():
    ordered = [
        case("tokens.mask/named", raised_at="verl/a.py:1"),
        case("loss.mode/cispo/token-mean"),
        listed("reward.arguments/v1/naive/older-key"),
        listed("advantage.dispatch/remax/default/v1", raised_at=""),
        listed(GEO_MEAN),
        listed("metrics.step/v1/clip-ratios"),
        listed("advantage.formula/rloo/default/bf16", level="should"),
    ]
    found = findings(ordered[::-1])
    assert [finding["cases"] for finding in found] == [[each["id"]] for each in ordered]
    assert [finding["harm"] for finding in found[2:6]] == ["ruins", "ruins", "biases", "misleads"]


@pytest.mark.parametrize(("kernels", "count"), [([], 1), (["fla"], 1), (["causal_conv1d", "fla"], 0)])
def test_a_fault_that_needs_kernels_to_be_absent_is_not_reported_where_they_are_installed(kernels, count):
    packed = "update.log-probs/v1/qwen3_5/text/vanilla/token-mean/whole/packed"
    assert len(findings([listed(packed)], kernels=kernels)) == count
    assert len(findings([case(packed)], kernels=kernels)) == 1  # It fails in another way.


def test_failures_with_one_explanation_are_one_finding_which_it_names():
    cause = {"explanation": "The actor ignores the sampling temperature", "side": "trainer", "harm": "biases"}
    cases = [case("update.actor/a", **cause), case("reward.placement/a", law="law.old-policy", **cause)]
    explained, other = findings([*cases, case("update.actor/b", explanation="unexplained")])
    assert (explained["title"], explained["side"], len(explained["cases"])) == (cause["explanation"], "trainer", 2)
    assert "explanation" not in other


@pytest.fixture
def two_faults():
    """One loss is wrong, which shows in an update too, and so is a dataset. All cases run the config's code."""
    runs = {f"loss.mode/{loss}/{mode}": ["config", f"loss:{loss}"] for loss in "abcdefghij" for mode in "wxyz"}
    runs |= {f"update.actor/{loss}": ["config", "engine", f"loss:{loss}"] for loss in "abcd"}
    runs |= {f"data.truncation/{side}": ["config", "dataset"] for side in "ab"}
    fails = [case_id for case_id, ran in runs.items() if {"loss:a", "dataset"} & set(ran)]
    return [case(case_id, "failed" if case_id in fails else "passed") for case_id in runs], runs


def test_failures_through_one_function_are_one_finding_and_others_are_another(two_faults):
    loss, data = sorted(findings(*two_faults), key=lambda finding: -len(finding["cases"]))
    assert (loss["title"], loss["suspects"]) == ("Loss: wrong loss, with loss a", ["loss:a"])
    assert loss["trigger"] == {"actor_rollout_ref.actor.policy_loss.loss_mode": "a"}
    assert (loss["cases"][0], loss["cases"][-1], len(loss["cases"])) == ("loss.mode/a/w", "update.actor/a", 5)
    assert (len(data["cases"]), "suspects" in data) == (2, False)


def test_a_function_that_the_fork_changed_is_the_suspect(two_faults):
    assert ["dataset"] in [finding.get("suspects") for finding in findings(*two_faults, changed=["dataset"])]


@pytest.mark.parametrize("stack", STACKS)
def test_each_described_fault_is_in_a_shipped_list(stack):
    faults = faults_of(stack).values()
    assert [fault.name for fault in faults if not fault.observed] == []
    assert len({fault.title for fault in faults}) == len(faults)
    assert {fault.check for fault in faults} <= {"", "error", "warning"}


def test_the_terminal_has_findings_and_with_verbose_the_cases(toy):
    run = toy("refuse")
    (finding,) = run.report["findings"]
    assert (finding["level"], finding["new"], len(finding["cases"])) == ("must", True, 3)
    assert f"[new, must, ruins, loud] {finding['title']}" in run.out
    assert run.out.count("family.upgrade/gemma4") == 2  # The smallest case, and the command that reruns it.
    assert toy("refuse", "--verbose").out.count("FAILED family.upgrade/gemma4") == 3


def test_a_case_on_input_that_no_trainer_produces_is_a_should_and_says_so(cli, tmp_path):
    (tmp_path / "mine.py").write_text(
        "from rlconform.testing import cases, expect, rule\n"
        "@rule('team.sum')\n"
        "@cases(artificial='bfloat16 rewards')\n"
        "def total():\n"
        "    '''Sums are right.'''\n"
        "    expect('sum', 1, 2)\n"
    )
    run = cli("run", "--backend", ADAPTERS / "toy.py", "--rules", "mine.py", "--rule", "team")
    assert (run.status, run.cases["team.sum"]["level"]) == (0, "should")
    assert "no trainer's own pipeline produces bfloat16 rewards" in run.out


def test_the_job_summary_has_the_findings_as_text(cli, tmp_path):
    (summary := tmp_path / "summary.md").write_text("An earlier step.\n")
    variables = {"TROUBLE": "markup", "GITHUB_STEP_SUMMARY": str(summary)}
    cli("run", "--backend", ADAPTERS / "toy.py", "--rule", "family.upgrade", env=variables)
    earlier, ours = summary.read_text().strip().split("\n\n")
    assert (earlier, ours[:4], "\n" in ours) == ("An earlier step.", "<h2>", False)  # One block of HTML.
    assert "&lt;script&gt;" in ours
    assert "<script" not in ours


def test_a_run_without_failures_has_no_findings(toy, tmp_path):
    assert toy().status == 0
    assert json.loads((tmp_path / "report.json").read_text())["findings"] == []


def test_two_exceptions_are_one_finding_only_if_they_come_from_one_line():
    places = {"advantage.dispatch/a": "verl/a.py:1", "update.actor/a": "verl/b.py:2", "update.bf16/a": "verl/b.py:2"}
    cases = [case(case_id, raised_at=place) for case_id, place in places.items()]
    found = findings(cases, {case_id: ["fit"] for case_id in places}, changed=["fit"])
    assert [(finding["source"], len(finding["cases"])) for finding in found] == [("verl/b.py:2", 2), ("verl/a.py:1", 1)]


@pytest.mark.parametrize(("peft", "fault"), [("0.21.1", "the_adapter_is_empty_under_peft_0_21"), ("0.22.0", None)])
def test_a_fault_that_takes_a_library_lends_its_name_to_no_failure_without_it(peft, fault):
    case = {"id": "sync.weights/v0/colocated/lora", "rule": "sync.weights", "outcome": "failed"}
    case["observed"] = "the first weights"
    backend = {"path": "/verl", "version": "0.9.1", "libraries": {"peft": peft}}
    assert [each and each.name for _, each in failures({"backend": backend, "cases": [case]})] == [fault]


def test_of_generated_jobs_with_one_suspect_the_one_with_the_fewest_choices_is_shown():
    runs = {"sweep.job/v1/dumped,lora": ["verl/a.py:f"], "sweep.job/v1/resumed": ["verl/a.py:f", "verl/a.py:g"]}
    jobs = [case(name, params={"entrypoint": "v1", "choices": name.rpartition("/")[2]}) for name in runs]
    (finding,) = findings(jobs, runs, changed=["verl/a.py:f"])
    assert finding["cases"][0] == "sweep.job/v1/resumed"
