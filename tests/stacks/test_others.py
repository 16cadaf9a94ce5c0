"""TRL, OpenRLHF and SkyRL in full: `nox -s stacks`. Each has an environment of its own, which `-k` names."""

import shutil
from collections import Counter

import pytest
from releases import flags, listed_faults, reproduced, source

from rlconform.findings.faults import release
from rlconform.rules import AREAS
from rlconform.stacks import RELEASES

TRL, OPENRLHF, SKYRL = OTHERS = [name for name in RELEASES if not name.startswith("verl")]
LEAST = {
    TRL: (500, set(AREAS) - {"family", "recipe", "device", "vllm", "megatron", "sweep"}),
    OPENRLHF: (250, {"advantage", "loss", "data", "update"}),
    SKYRL: (250, {"advantage", "loss", "data", "update"}),
}
GRPO, PPO_UTILS = "trainer/grpo_trainer.py", "backends/skyrl_train/utils/ppo_utils.py"
# A release, what goes wrong, the area that must catch it, a file, a text in it and its replacement.
PLANTED = [
    (
        TRL,
        "a baseline has its own reward",
        "advantage",
        "trainer/rloo_trainer.py",
        "(grouped_sum - grouped_rewards) / (scorable_counts - 1)",
        "(grouped_sum + 0 * grouped_rewards) / scorable_counts",
    ),
    (
        TRL,
        "crossed clips",
        "loss",
        GRPO,
        "1 - self.epsilon_low, 1 + self.epsilon_high)",
        "1 - self.epsilon_high, 1 + self.epsilon_low)",
    ),
    (TRL, "tool output is trained", "tokens", GRPO, "+= [0] * tool_length + [1]", "+= [1] * tool_length + [1]"),
    (TRL, "no old policy", "run", GRPO, "self.args.gradient_accumulation_steps % generate_every != 0", "False"),
    (
        TRL,
        "LoRA is not sent",
        "sync",
        "generation/vllm_generation.py",
        "merged + module.get_delta_weight(adapter)",
        "merged",
    ),
    (
        OPENRLHF,
        "a baseline has its own reward",
        "advantage",
        "trainer/ppo_utils/experience_maker.py",
        "(rewards.sum(-1, keepdim=True) - rewards) / (args.rollout.n_samples_per_prompt - 1)",
        "rewards.mean(-1, keepdim=True)",
    ),
    (
        OPENRLHF,
        "the smaller value loss",
        "loss",
        "models/loss.py",
        "loss = torch.max(surr1, surr2)",
        "loss = torch.min(surr1, surr2)",
    ),
    (
        OPENRLHF,
        "no temperature",
        "update",
        "trainer/ray/ppo_actor.py",
        "temperature=strategy.args.rollout.temperature,",
        "",
    ),
    (
        OPENRLHF,
        "a mask one token late",
        "tokens",
        "datasets/sft_dataset.py",
        "start_idx - 1 : end_idx]",
        "start_idx : end_idx]",
    ),
    (
        OPENRLHF,
        "a prompt loses its end",
        "data",
        "utils/agent.py",
        "prompt_token_ids[-max_prompt_length:]",
        "prompt_token_ids[:max_prompt_length]",
    ),
    (SKYRL, "RLOO is not scaled", "advantage", PPO_UTILS, "factor = response_num / (response_num - 1)", "factor = 1"),
    (
        SKYRL,
        "CISPO's weight has a gradient",
        "loss",
        PPO_UTILS,
        "clamped_ratio.detach() * log_probs",
        "clamped_ratio * log_probs",
    ),
    (
        SKYRL,
        "the filter is off by one",
        "data",
        "train/dataset/dataset.py",
        "len(tokens) <= max_length",
        "len(tokens) < max_length",
    ),
    (
        SKYRL,
        "no temperature",
        "update",
        "backends/skyrl_train/workers/model_wrapper.py",
        "logits_BSV.div_(temperature)",
        "pass",
    ),
    (
        SKYRL,
        "a mask aligned left",
        "update",
        "train/dataset/preprocess.py",
        "ret_loss_masks_np[i, max_response - len(lm) :]",
        "ret_loss_masks_np[i, : len(lm)]",
    ),
]


@pytest.mark.parametrize("name", OTHERS)
def test_the_full_tier_is_as_its_list_says(cli, name):
    run = cli("run", *flags(name), "--known", name, "--tier", "full")
    assert run.status == 0, run.out
    assert {case["outcome"] for case in run.cases.values()} == {"passed", "known", "unsupported"}
    judged = Counter(case["rule"].partition(".")[0] for case in run.cases.values() if case["outcome"] != "unsupported")
    assert judged.total() >= LEAST[name][0]
    assert set(judged) >= LEAST[name][1]


@pytest.mark.parametrize("name", OTHERS)
def test_the_quick_tier_is_as_its_list_says(cli, name):
    run = cli("run", *flags(name), "--known", name)
    assert run.status == 0, run.out
    assert {case["rule"].partition(".")[0] for case in run.cases.values() if case["outcome"] == "passed"} >= {
        "advantage",
        "loss",
        "data",
        "update",
    }


@pytest.mark.parametrize("name", OTHERS)
def test_each_listed_fault_shows_without_the_suite(name):
    faults = list(listed_faults(name))
    assert reproduced(name, faults) == faults


@pytest.mark.parametrize("planted", PLANTED, ids=lambda planted: f"{planted[0]}: {planted[1]}")
def test_a_planted_fault_is_caught(cli, tmp_path, planted):
    name, _, area, file, old, new = planted
    stack = name.partition("-")[0]
    edited = shutil.copytree(source(name) / stack, tmp_path / "fork" / stack) / file
    text = edited.read_text("utf-8")
    assert text.count(old) == 1
    edited.write_text(text.replace(old, new), "utf-8")
    tier = "full" if area == "run" else "quick"
    run = cli("run", "--backend", stack, "--source", "fork", "--known", name, "--rule", area, "--tier", tier)
    wrong = [case for case in run.cases.values() if case["outcome"] == "failed" and "raised" not in case["reason"]]
    assert run.status == 1
    assert "must" in {case["level"] for case in wrong if "stale" not in case}


def test_each_of_trls_trainers_runs_on_one_rank_and_two_and_a_silent_edit_shows(cli, tmp_path):
    edited = shutil.copytree(source(TRL) / "trl", tmp_path / "fork/trl") / "trainer/dpo_trainer.py"
    edited.write_text(
        edited.read_text("utf-8").replace("logsigmoid(self.beta * delta_score)", "logsigmoid(delta_score)"), "utf-8"
    )
    trainers = release(TRL)["offers"]["trainers"]
    cases = [f"--case=sweep.job/{name}/{job}" for name in trainers for job in ("plain", "on=two-ranks")]
    run = cli("run", "--backend", "trl", "--source", "fork", "--against", source(TRL), "--jobs", "2", *cases)
    (finding,) = run.report["findings"]
    assert (len(trainers) > 10, run.status, finding["level"], finding["harm"]) == (True, 0, "should", "biases")
    assert [name for name, case in run.cases.items() if case["outcome"] != "passed"] == ["sweep.job/dpo/plain"]


def test_a_script_of_trl_that_drops_its_adapter_shows(cli, tmp_path):
    edited = shutil.copytree(source(TRL) / "trl", tmp_path / "fork/trl") / "scripts/reward.py"
    edited.write_text(edited.read_text("utf-8").replace("=get_peft_config(model_args)", "=None"), "utf-8")
    cases = [f"--case=sweep.job/reward/plug-in={way}" for way in ("flags", "config-file", "flags-with-lora")]
    run = cli("run", "--backend", "trl", "--source", "fork", "--against", source(TRL), *cases)
    outcomes = {name.rpartition("=")[2]: case["outcome"] for name, case in run.cases.items()}
    assert outcomes == {"flags": "passed", "config-file": "passed", "flags-with-lora": "failed"}


def test_a_trainer_of_trl_that_does_not_average_its_micro_batches_shows(cli, tmp_path):
    edited = shutil.copytree(source(TRL) / "trl", tmp_path / "fork/trl") / "trainer/dpo_trainer.py"
    edited.write_text(edited.read_text("utf-8").replace("scaled_for_ga = False", "scaled_for_ga = True"), "utf-8")
    cases = [f"--case=sweep.job/dpo/{job}" for job in ("plain", "args.gradient_accumulation_steps=2")]
    run = cli("run", "--backend", "trl", "--source", "fork", "--against", source(TRL), *cases)
    assert [name for name, case in run.cases.items() if case["outcome"] != "passed"] == [cases[1].partition("=")[2]]
