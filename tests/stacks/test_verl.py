"""What the suite says of verl's releases. `nox -s releases` runs the full tier on each, which is too slow for CI."""

import shutil

import pytest
from helpers import ROOT
from releases import VERL, fault_of, flags, reproduced, source

from rlconform import known

WIRING_CHANGE = [
    f"wiring.{name}"
    for name in ("trust-source", "tokenizer-path", "config-subclass", "use-fast-default", "chat-template")
]


def deviating(run, entrypoint):
    cases = (case for case in run.cases.values() if case["params"].get("entrypoint") == entrypoint)
    return {case["rule"] for case in cases if case["outcome"] != "passed"}


def as_listed(cli, name, *selection):
    run = cli("run", *flags(name), "--known", name, *selection)
    assert run.status == 0, run.out
    assert not [case["id"] for case in run.cases.values() if case["outcome"] in ("error", "failed")]
    return run


def outcomes(run, prefix):
    return {case["outcome"] for case_id, case in run.cases.items() if case_id.startswith(prefix)}


def test_before_the_wiring_change_v0_and_v1_deviate_and_sft_does_not(cli):
    run = as_listed(cli, "verl-0.8.0", *(f"--rule={rule}" for rule in WIRING_CHANGE))
    assert set(WIRING_CHANGE) == deviating(run, "v0") == deviating(run, "v1")
    assert not deviating(run, "sft")


def test_after_it_they_miss_only_the_answer_to_the_old_key(cli):
    run = as_listed(cli, "verl-0.9.1")
    for entrypoint in ("v0", "v1"):
        assert {*WIRING_CHANGE, "wiring.trust-legacy-key"} & deviating(run, entrypoint) == {"wiring.trust-legacy-key"}
    assert outcomes(run, "family.upgrade/") == outcomes(run, "tokens.stream/qwen3_5/") == {"passed"}


def test_whole_runs_and_two_ranks_go_through_verls_own_code(cli):
    cases = [
        "run.plain-loop/v0/ppo",
        "run.plain-loop/v1/grpo",
        "run.resume/sft/sft/mid-epoch",
        "update.ranks/actor/v0/llama/token-mean",
    ]
    assert outcomes(as_listed(cli, "verl-0.9.1", *(f"--case={case}" for case in cases)), "") == {"passed"}


@pytest.mark.parametrize("name", ["verl-0.7.1", "verl-0.9.0"])
def test_the_adapter_serves_the_other_releases(cli, name):
    rules = ("wiring.chat-template", "advantage.dispatch", "tokens.loop-stream")
    assert "known" in outcomes(as_listed(cli, name, *(f"--rule={rule}" for rule in rules)), "")


def test_every_fault_of_the_newest_release_shows_without_the_suite():
    name = VERL[-1]
    faults = list(dict.fromkeys(fault_of(name, case_id).__name__ for case_id in known.load(name)))
    assert reproduced(name, faults) == faults


def test_without_the_qwen3_5_upgrade_both_model_types_fail(cli, tmp_path):
    fork = shutil.copytree(source("verl-0.9.1"), tmp_path / "fork")
    file = fork / "verl/utils/tokenizer/continuous_token_wiring.py"
    file.write_text(
        file.read_text().replace("ContinuousTokenModelFamily.QWEN35: ContinuousTokenModelFamily.QWEN3_VL,", "")
    )
    run = cli("run", "--backend", "verl", "--source", fork, "--rule", "family.upgrade")
    assert [case["params"]["model_type"] for case in run.cases.values() if case["outcome"] == "failed"] == [
        "qwen3_5",
        "qwen3_5_moe",
    ]


def test_a_users_script_and_checkpoint_are_checked_against_verl(cli, tmp_path):
    required = "actor_rollout_ref.rollout.name=vllm"
    (tmp_path / "mine.sh").write_text(
        f'python3 -m verl.trainer.main_ppo {required} data.trust_remote_code=True +data.shufle=1 "$@"'
    )
    model = shutil.copytree(
        ROOT / "fixtures/checkpoints/qwen3_5", tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors")
    )
    run = cli("run", "--backend", "verl", "--model", model, "--recipe", "mine.sh")
    assert run.cases["recipe.idle-keys/own-mine.sh/default"]["observed"] == ["data.shufle", "data.trust_remote_code"]
    assert run.cases["tokens.stream/own-model/images"]["outcome"] == "passed"
    assert run.status == 0, run.out


def test_the_reference_has_the_same_goldens_on_verls_transformers(cli):
    areas = [f"--rule={area}" for area in ("wiring.plain-load", "tokens", "update")]
    assert cli("run", "--strict", *areas).status == 0
