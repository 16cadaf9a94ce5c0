"""What the suite says of verl's releases. `nox -s releases` runs the full tier on each, which is too slow for CI."""

import json
import re
import shutil
import subprocess
import sys
from collections import Counter

import pytest
from broken.in_verl import IN_VERL
from faults import FAULTS
from helpers import ROOT
from releases import VERL, flags, installed, listed_faults, reproduced, source, transformers_4

WIRING_CHANGE = [
    f"wiring.{name}"
    for name in ("trust-source", "tokenizer-path", "config-subclass", "use-fast-default", "chat-template")
]


def deviating(run, entrypoint):
    cases = (case for case in run.cases.values() if case["params"].get("entrypoint") == entrypoint)
    return {case["rule"] for case in cases if case["outcome"] != "passed"}


def as_listed(cli, name, *selection, env=None):
    run = cli("run", *flags(name), "--known", name, *selection, env=env)
    assert run.status == 0, run.out
    assert not [case["id"] for case in run.cases.values() if case["outcome"] in ("error", "failed")]
    return run


def outcomes(run, prefix):
    return {case["outcome"] for case_id, case in run.cases.items() if case_id.startswith(prefix)}


def test_before_the_wiring_change_v0_and_v1_deviate_and_sft_does_not(cli):
    run = as_listed(cli, "verl-0.8.0", *(f"--rule={rule}" for rule in WIRING_CHANGE))
    assert set(WIRING_CHANGE) == deviating(run, "v0") == deviating(run, "v1")
    assert not deviating(run, "sft")


def test_after_it_they_miss_only_the_answer_to_the_old_key_on_any_host(cli, gpu_host):
    run = as_listed(cli, "verl-0.9.1", env=gpu_host)
    untested = [case for case in run.cases.values() if case["outcome"] == "unsupported"]
    assert {case["params"].get("model_type", case["rule"]) for case in untested} == {
        "minimax_vl_01",
        "law.sampler-log-probs",
    }
    assert [finding["harm"] for finding in run.report["findings"][:5]] == ["ruins"] * 5
    assert not [finding for finding in run.report["findings"] if "Packed Qwen3.5" in finding["title"]]
    for entrypoint in ("v0", "v1"):
        assert {*WIRING_CHANGE, "wiring.trust-legacy-key"} & deviating(run, entrypoint) == {"wiring.trust-legacy-key"}
    assert outcomes(run, "family.upgrade/") == outcomes(run, "tokens.stream/qwen3_5/") == {"passed"}


def test_an_engine_that_is_absent_is_no_pass(cli):
    run = cli("run", "--backend=verl", "--engine=megatron")
    assert run.status == 125
    assert "Install megatron-core==" in run.err


@pytest.mark.slow
def test_a_default_run_is_short_and_a_planted_fault_comes_before_the_known_ones(cli, tmp_path):
    file = shutil.copytree(source("verl-0.9.1") / "verl", tmp_path / "fork/verl") / "trainer/ppo/core_algos.py"
    file.write_text(file.read_text().replace("kl = ref_logprob - logprob", "kl = logprob - ref_logprob"))
    run = cli("run", "--backend", "verl", "--source", "fork")
    new = [finding for finding in run.report["findings"] if finding["new"]]
    assert new == run.report["findings"][: len(new)]
    assert {"loss", "advantage", "update"} <= {case.partition(".")[0] for finding in new for case in finding["cases"]}
    assert len((run.out + run.err).splitlines()) <= 200
    assert "Nothing was judged on the real vLLM or Megatron" in run.out.splitlines()[-1]
    assert not [finding for finding in run.report["findings"] if "artificial" in finding and finding["level"] == "must"]

    selection = ["--rule=loss.kl", "--rule=advantage.kl-in-reward", "--rule=update.actor"]
    target = ["--backend", "verl", "--source", "fork", "--against", source("verl-0.9.1")]
    run = cli("run", *target, *selection, env={"XDG_CACHE_HOME": str(tmp_path / "cache")})
    (planted,) = [finding for finding in run.report["findings"] if finding["new"]]
    assert planted["suspects"] == ["verl/trainer/ppo/core_algos.py:kl_penalty_forward"]


def test_a_fault_that_installed_kernels_cure_does_not_fail_a_run(cli, gpu_host):
    packed = "--case=update.log-probs/v1/qwen3_5/text/vanilla/token-mean/whole/packed"
    run = cli("run", *flags("verl-0.9.1"), packed, env=gpu_host)
    assert (run.status, run.report["findings"], outcomes(run, "")) == (0, [], {"known"})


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


@pytest.mark.slow
def test_a_release_under_transformers_4_gets_verdicts_through_its_legacy_actor(cli):
    run = cli("run", *flags("verl-0.7.0"), env=transformers_4())
    assert run.report["backend"]["libraries"]["transformers"].startswith("4.")
    assert run.report["backend"]["capabilities"]["engine"] == "legacy workers"
    assert "error" not in outcomes(run, ""), run.out
    assert all("passed" in outcomes(run, area) for area in ("advantage", "loss", "data", "wiring", "update", "tokens"))
    assert outcomes(run, "update.log-probs/v0/qwen2_5_vl/") == {"passed"}
    assert outcomes(run, "update.actor/v0/llama/text/vanilla/token-mean/whole/") == {"passed"}
    singles = run.cases["update.actor/v0/llama/text/vanilla/token-mean/singles/padded"]
    assert singles["explanation"] == "The actor averages each micro-batch alone"
    fault = ["the_legacy_actor_depends_on_the_split"]
    assert reproduced("verl-0.7.0", fault) == fault


@pytest.mark.slow
def test_the_oracles_may_run_on_another_release_of_transformers(cli):
    selection = ["--rule=wiring.plain-load", "--rule=update.log-probs", "--oracle-python", sys.executable]
    run = cli("run", *flags("verl-0.7.0"), *selection, env=transformers_4())
    assert run.status == 0, run.out
    assert outcomes(run, "wiring.plain-load/v0/qwen2_5_vl") == outcomes(run, "update.log-probs/v0/qwen2") == {"passed"}


@pytest.mark.slow
def test_against_its_release_a_fork_hears_of_its_fault_and_of_the_hook_for_its_rename(cli, tmp_path):
    fork = shutil.copytree(source("verl-0.7.0") / "verl", tmp_path / "fork/verl")
    for file in fork.rglob("*.py"):
        text = file.read_text().replace("compute_value_loss", "critic_loss")
        file.write_text(text.replace("kl = ref_logprob - logprob", "kl = logprob - ref_logprob"))
    (tmp_path / "mine.py").write_text(
        "from rlconform.backends.verl import VerlAdapter\n"
        "class Mine(VerlAdapter):\n"
        "    renamed = {'compute_value_loss': 'critic_loss'}\n"
    )

    def changes(backend):
        target = ["--backend", backend, "--source", "fork", "--against", source("verl-0.7.0"), "--rule", "loss"]
        run = cli("run", *target, env=transformers_4() | {"XDG_CACHE_HOME": str(tmp_path)})
        assert run.status == 1
        return {(case["rule"], case["change"]) for case in run.cases.values() if "change" in case}, run.out

    found, said = changes("verl")
    assert {rule for rule, change in found if change != "no longer judged"} == {"loss.kl"}
    assert ("loss.value", "no longer judged") in found
    assert "`compute_value_loss`; if it has another name, add that to `renamed`" in said
    assert changes("mine.py")[0] == {("loss.kl", "newly failing")}


def test_a_rename_that_loses_cases_fails_under_the_shipped_list(cli, tmp_path):
    for file in shutil.copytree(source("verl-0.9.1") / "verl", tmp_path / "fork/verl").rglob("*.py"):
        text = file.read_text().replace("compute_rollout_correction_and_add_to_batch", "add_correction")
        file.write_text(text.replace("infer_continuous_token_model_family", "infer_family"))
    selection = ["--rule=family", "--rule=loss.importance-weights"]
    run = cli("run", "--backend", "verl", "--source", "fork", "--known", "verl-0.9.1", *selection)
    lost = [case for case in run.cases.values() if case.get("change") == "no longer judged"]
    assert (run.status, len(lost), {case["cause"] for case in lost}) == (1, 60, {"not-adapted"})


@pytest.mark.parametrize(
    ("hook", "said"),
    [
        ("renamed = {'compute_value_loss': 'critic_los'}", "`renamed` gives `critic_los`"),
        ("overrides = {'judge.enabel': False}", "`overrides` sets judge.enabel"),
    ],
)
def test_a_hook_that_names_what_the_fork_lacks_is_wrong_usage(cli, tmp_path, hook, said):
    (tmp_path / "mine.py").write_text(
        f"from rlconform.backends.verl import VerlAdapter\nclass Mine(VerlAdapter):\n    {hook}"
    )
    run = cli("run", "--backend", "mine.py", "--rule=loss.value")
    assert (run.status, said in run.err) == (2, True)


@pytest.mark.slow
def test_a_trainer_that_raises_on_every_step_is_a_finding_that_no_base_accepts(cli, tmp_path):
    file = shutil.copytree(source("verl-0.9.1") / "verl", tmp_path / "fork/verl") / "trainer/ppo/core_algos.py"
    file.write_text(file.read_text().replace('if loss_agg_mode == "token-mean":', "if {}['judge']:"))
    target = ["--backend", "verl", "--source", "fork", "--rule=metrics", "--rule=loss.kl"]
    run = cli("run", *target, "--skip=loss.kl/*+/*")
    (finding,) = [finding for finding in run.report["findings"] if finding["new"]]
    assert (run.status, "KeyError: 'judge'" in finding["title"], "`overrides`" in finding["workaround"]) == (
        1,
        True,
        True,
    )
    run = cli("run", *target, "--against", "fork", env={"XDG_CACHE_HOME": str(tmp_path / "cache")})
    assert (run.status, run.out.splitlines()[-1].startswith("Not judged. No step")) == (125, True)


def test_a_fork_with_a_config_and_a_registry_of_its_own_is_not_adapted(cli, tmp_path):
    """As hiyouga/EasyR1."""
    (trainer := tmp_path / "fork/verl/trainer").mkdir(parents=True)
    for folder in (trainer, trainer.parent):
        (folder / "__init__.py").touch()
    (trainer / "core_algos.py").write_text("MAP = {'rloo': print}\ndef compute_advantage(name):\n    return MAP[name]")
    run = cli("doctor", "--backend", "verl", "--source", "fork")
    assert (run.status, "needs an adapter of its own" in run.err) == (125, True)
    (trainer / "config").mkdir()
    (trainer / "config/ppo_trainer.yaml").write_text("{}")
    run = cli("doctor", "--backend", "verl", "--source", "fork")
    assert (run.status, "has no rloo" in run.out) == (125, False)
    assert re.search(r"advantage .*\n +\d+ not-adapted +its estimators cannot be reached", run.out), run.out


def test_on_an_npu_verls_patches_are_left_to_the_kernel_cases():
    code = """
import sys
from rlconform.backends.verl import VerlAdapter
VerlAdapter(device="npu").describe()
from verl.workers.engine.fsdp import utils
utils.is_npu_available = True
utils.apply_npu_fsdp_patches()
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5RMSNorm
sys.exit("npu" in Qwen3_5RMSNorm.forward.__name__)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_subclass_of_the_first_releases_adapter_runs_unchanged(cli):
    target = ["--backend", ROOT / "tests/suite/stored/verl_subclass_1.py", "--source", source("verl-0.9.1")]
    run = cli("run", *target, "--known", "verl-0.9.1", "--rule=loss.kl", "--rule=loss.mode", "--rule=wiring.datasets")
    assert (run.status, run.report["backend"]["name"]) == (0, "my-fork"), run.out


def test_each_hook_of_the_second_releases_manual_is_called(cli):
    target = ["--backend", ROOT / "tests/suite/stored/verl_subclass_2.py", "--source", source("verl-0.9.1")]
    rules = ("advantage.direction", "advantage.kl-in-reward", "loss.on-policy", "loss.value")
    run = cli("run", *target, *(f"--rule={rule}" for rule in rules))
    reasons = {case["reason"] for case in run.cases.values() if case["outcome"] == "unsupported"}
    assert reasons == {f"from {hook}" for hook in ("estimate", "loss_of", "through_trainer")}
    assert run.cases["advantage.kl-in-reward/v0/kl/adaptive"]["outcome"] == "passed"
    assert "my judge" in run.report["backend"]["stand_ins"]


def test_every_fault_of_the_newest_release_shows_without_the_suite():
    name = VERL[-1]
    faults = [fault for fault in listed_faults(name) if not FAULTS[fault].engine]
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


def test_the_rules_for_what_the_reference_lacks_can_fail(cli, tmp_path):
    fork = shutil.copytree(source("verl-0.9.1") / "verl", tmp_path / "fork/verl")
    for file, old, new in (edit for fault in IN_VERL for edit in fault.edits):
        text = (fork / file).read_text()
        assert text.count(old) == 1, old
        (fork / file).write_text(text.replace(old, new))
    selection = [f"--rule={fault.rule}" for fault in IN_VERL if fault.rule != "update.distillation"]
    selection.append("--case=update.distillation/v1/top-k-with-rewards/packing")
    run = cli("run", "--backend", "verl", "--source", "fork", "--known", "verl-0.9.1", "--tier=full", *selection)
    wrong = [
        case for case in run.cases.values() if case["outcome"] == "failed" and "raised" not in str(case["observed"])
    ]
    assert {case["rule"] for case in wrong} == {fault.rule for fault in IN_VERL}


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


def test_each_entrypoint_loads_a_model_from_the_hub(cli):
    run = cli("run", "--backend=verl", "--model=HuggingFaceTB/SmolLM2-135M-Instruct", "--rule=wiring.plain-load")
    assert outcomes(run, "wiring.plain-load/") == {"passed"}, run.out


@pytest.mark.slow
def test_the_reference_has_the_same_goldens_on_verls_transformers(cli):
    areas = [f"--rule={area}" for area in ("wiring.plain-load", "tokens", "update")]
    assert cli("run", "--strict", *areas).status == 0


def test_a_loss_that_needs_a_key_is_no_fault_in_an_update(cli, tmp_path):
    for file in shutil.copytree(source("verl-0.9.1") / "verl", tmp_path / "fork/verl").rglob("core_algos.py"):
        text = file.read_text().replace('loss("dro")', 'loss("dro")\n@register_policy_loss("mine")')
        file.write_text(text)
    selection = [f"--case=update.split/{loss}/singles" for loss in ("dro", "mine")]
    cases = cli("run", "--backend", "verl", "--source", "fork", "--tier", "full", *selection).cases
    assert cases["update.split/dro/singles"]["outcome"] == "passed"
    assert cases["update.split/mine/singles"]["cause"] == "not-adapted"
    assert "`needs_of`" in cases["update.split/mine/singles"]["reason"]


DRIVER = """
import sys, types, numpy, omegaconf, torch, ray.cloudpickle, verl
from verl.single_controller.ray import base
class Trainer:
    config = omegaconf.OmegaConf.load(verl.__path__[0] + "/trainer/config/_generated_ppo_trainer.yaml")
    config.actor_rollout_ref.rollout.n, global_steps = 4, 1
    def fit(self):
        ids, prompts = torch.ones(400, 2000, dtype=torch.long), torch.arange(400)[:, None] % 100
        tensors = {"prompts": prompts, "responses": ids, "attention_mask": torch.ones(400, 2001)}
        batch = verl.DataProto.from_dict(tensors, {"uid": numpy.array([f"u{n % 100}" for n in range(400)], object)})
        steps = lambda _, *args: (args, {}), lambda _, output: output, lambda name, batch: len(batch)
        update = base.func_generator(None, "actor_rollout_update_actor", *steps, False)
        assert b"rlconform" not in ray.cloudpickle.dumps(update)
        assert update(batch) == 400
Trainer().fit()
"""


def test_a_large_batch_of_an_older_driver_is_recorded_in_whole_groups(cli, tmp_path):
    """`nox -s audits` records whole jobs."""
    run = cli(
        "record", "-o", "record", "--", sys.executable, "-c", DRIVER, env={"PYTHONPATH": str(source("verl-0.7.1"))}
    )
    assert run.status == 0, run.err
    record = json.loads((tmp_path / "record/record.json").read_text())
    (step,) = record["steps"]
    assert (record["stack"]["version"], step["partial"], len(step["rows"])) == ("0.7.1", True, 124)
    assert set(Counter((row["group"], *row["prompt"]) for row in step["rows"]).values()) == {4}


@pytest.mark.slow
def test_under_peft_0_21_the_empty_adapter_is_named_and_shows_without_the_suite(cli, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(installed("peft-0.21", "peft==0.21.0")))
    run, fault = (
        as_listed(cli, VERL[-1], "--case=sync.weights/v0/colocated/lora"),
        ["the_adapter_is_empty_under_peft_0_21"],
    )
    assert [finding["fault"] for finding in run.report["findings"]] == reproduced(VERL[-1], fault) == fault
