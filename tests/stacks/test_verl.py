"""What the suite says of verl's releases."""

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


@pytest.mark.parametrize("name", VERL)
def test_a_release_is_exactly_as_its_shipped_list_says(cli, name):
    run = cli("run", *flags(name), "--known", name, "--tier", "full" if name == VERL[-1] else "quick")
    assert run.status == 0, run.out
    assert not [case["id"] for case in run.cases.values() if case["outcome"] in ("error", "failed")]

    if name == "verl-0.8.0":
        assert set(WIRING_CHANGE) <= deviating(run, "v0") & deviating(run, "v1")
        assert not set(WIRING_CHANGE) & deviating(run, "sft")
    if name == "verl-0.9.1":
        for entrypoint in ("v0", "v1"):
            assert {*WIRING_CHANGE, "wiring.trust-legacy-key"} & deviating(run, entrypoint) == {
                "wiring.trust-legacy-key"
            }
        for prefix in (
            "family.upgrade/",
            "tokens.stream/qwen3_5/",
            "run.plain-loop/",
            "run.v0-equals-v1/",
            "update.ranks/",
        ):
            assert {case["outcome"] for case_id, case in run.cases.items() if case_id.startswith(prefix)} == {"passed"}


@pytest.mark.parametrize("name", VERL)
def test_every_listed_fault_shows_without_the_suite(name):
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
