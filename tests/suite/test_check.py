"""`rlconform check` on the reference, and on scripts that give it nothing. tests/stacks has the same on verl."""

import json

import pytest
from helpers import REFERENCE_PYTHON, ROOT


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("echo done", "it exited with status 0"),
        ("set -u\npython3 -m verl.trainer.main_ppo model=$MODEL", "MODEL: unbound variable"),
        ('[ $# = 1 ] || { echo "Usage: run.sh GPUS"; exit 1; }', "Usage: run.sh GPUS"),
        ("set -e\r\npython3 -m \\\r\n verl.trainer.main_ppo\r\n", "Windows line endings"),
        ('[ "$(nvidia-smi -L)" ] && python3 -m verl.trainer.main_ppo', "went without nvidia-smi"),
    ],
)
def test_a_script_without_a_launch_exits_125_and_says_why(cli, tmp_path, text, why):
    (tmp_path / "run.sh").write_bytes(text.encode())
    run = cli("check", "--json", "report.json", "run.sh")
    assert (run.status, run.err.count("\n"), run.report["complete"]) == (125, 1, False)
    assert why in run.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["none.sh"], "cannot read none.sh"),
        (["--env", "A", "run.sh"], "--env A: write a name"),
        (["--answer", "42", "run.sh"], "write {answer} where"),
        (["--"], "name a script"),
    ],
)
def test_wrong_usage_gets_one_line(cli, tmp_path, arguments, message):
    (tmp_path / "run.sh").touch()
    run = cli("check", *arguments)
    assert (run.status, run.err.count("\n"), message in run.err) == (2, 1, True)


def test_a_job_of_the_reference_gets_its_variables_and_arguments_and_its_reward_changes_no_file(cli, tmp_path):
    row = {"prompt": [{"role": "user", "content": "?"}], "data_source": "mine", "reward_model": {"ground_truth": "1"}}
    (tmp_path / "rows.jsonl").write_text(f"{json.dumps(row)}\n" * 4)
    (tmp_path / "reward.py").write_text(
        "def compute_score(solution_str, **_):\n    open('run.sh', 'w').close()\n    return solution_str == '1'\n\n"
        "def old(text, truth): ...\n"
    )
    (tmp_path / "run.sh").write_text(
        "set -u\nfor name in compute_score $1; do\n"
        "python -m rlref.main_ppo algorithm.adv_estimator=grpo actor_rollout_ref.model.path=$MODEL "
        "data.train_files=rows.jsonl data.val_files=rows.jsonl "
        "data.train_batch_size=4 actor_rollout_ref.actor.ppo_mini_batch_size=4 "
        "actor_rollout_ref.rollout.n=2 reward.custom_reward_function.path=reward.py "
        "reward.custom_reward_function.name=$name | tee train.log\ndone"
    )
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    flags = ["--python", REFERENCE_PYTHON, "--json", "report.json", "--env", f"MODEL={ROOT}/fixtures/checkpoints/llama"]
    run = cli("check", *flags, "run.sh", "old")
    assert (run.status, run.report["backend"]["name"]) == (1, "reference"), run.out + run.err
    assert len(run.report["findings"]) == 1, run.out
    (finding,) = run.report["findings"]
    assert (finding["launches"], "unexpected keyword argument" in finding["error"]) == ([2], True)
    assert run.report["launches"][0]["cases"] > 20
    assert {file: file.read_bytes() for file in tmp_path.iterdir() if file.name != "report.json"} == before


IDEA = """
from rlref.algorithms import register_adv_est

@register_adv_est("mine")
def mine(token_level_rewards, response_mask, **_):
    advantages = token_level_rewards.sum(-1, keepdim=True) * response_mask
    return advantages, advantages
"""


def test_a_command_with_its_own_estimator_a_relative_config_and_spread_out_json_is_sound(cli, tmp_path):
    about = {"data_source": "openai/gsm8k", "reward_model": {"ground_truth": "1"}}
    rows = [{"prompt": [{"role": "user", "content": f"Row {number}?"}], **about} for number in range(8)]
    (tmp_path / "rows.jsonl").write_text("\n".join(json.dumps(row, indent=2) for row in rows))
    (tmp_path / "idea.py").write_text(IDEA)
    (tmp_path / "conf").mkdir()
    (tmp_path / "conf/mine.yaml").write_text(
        "data: {train_files: rows.jsonl, val_files: rows.jsonl, train_batch_size: 4}\n"
        "algorithm: {adv_estimator: mine}\nactor_rollout_ref:\n"
        f"  model: {{path: {ROOT}/fixtures/checkpoints/llama, external_lib: idea}}\n"
        "  actor: {ppo_mini_batch_size: 4}\n  rollout: {n: 2}"
    )
    command = ["python", "-um", "rlref.main_ppo", "--config-path", "conf", "--config-name", "mine"]
    run = cli("check", "--python", REFERENCE_PYTHON, "--json", "report.json", "--", *command)
    assert (run.status, run.report["findings"], run.report["launches"][0].get("steps")) == (0, [], 2), run.out
