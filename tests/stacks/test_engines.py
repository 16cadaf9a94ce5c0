"""Each real engine's quick cases. `nox -s engines` runs the tests that are too slow for CI."""

from faults import FAULTS
from releases import flags, listed_faults, reproduced

NEWEST = "verl-0.9.1"


def test_verls_quick_cases_on_both_engines_are_as_its_list_says(cli):
    run = cli("run", *flags(NEWEST), "--known", NEWEST, "--engine=vllm", "--engine=megatron", "--coverage", "--jobs=1")
    assert run.status == 0, run.out
    assert {case["outcome"] for case in run.cases.values()} == {"passed", "known"}
    assert {finding["fault"] for finding in run.report["findings"]} == {
        "megatron_needs_its_distributed_optimizer",
        "chunked_entropy_has_no_backward_pass",
    }
    for places in (("workers/rollout/vllm_rollout/",), ("workers/engine/megatron/", "utils/checkpoint/megatron_")):
        ran, others = (
            sum(name.removeprefix("verl/").startswith(places) for name in run.report["functions"][key])
            for key in ("ran", "not_run")
        )
        assert ran >= 0.6 * (ran + others), places


def test_each_of_their_faults_shows_without_the_suite():
    faults = [name for name in listed_faults(NEWEST) if FAULTS[name].engine]
    assert len(faults) >= 4
    assert reproduced(NEWEST, faults) == faults


def test_the_reference_passes_on_vllm(cli):
    run = cli("run", "--engine=vllm", "--strict", "--jobs=1")
    assert run.status == 0, run.out
    assert all("law.sampler-log-probs" in case["laws"] for case in run.cases.values())
