"""No secret reaches what a run prints or writes, and the stack reaches no network."""

import socket
import sys

import pytest
from helpers import ADAPTERS, REFERENCE_PYTHON, ROOT

from rlconform.protocol.secrets import redacted

TOKEN = "zq_8Xk2pLw93mVt5Rb7Ya"


def all_that_was_written(run, folder):
    files = [file for file in (folder / "out").rglob("*") if file.is_file()]
    assert len(files) > 1
    return run.out + run.err + "".join(file.read_text(errors="replace") for file in files)


@pytest.mark.parametrize(
    "text",
    [
        f"+ray_kwargs.ray_init.runtime_env.env_vars.HF_TOKEN={TOKEN}",
        f"+reward.reward_kwargs={{api_key:{TOKEN},n:2}}",
        f"{{'url': 'x', 'api_key': '{TOKEN}'}}",
        f'{{\\"password\\": \\"{TOKEN}\\"}}',
        f"export WANDB_API_KEY='{TOKEN}'",
        f"JUDGE_KEY={TOKEN}",
        f"  auth_token: {TOKEN}",
        f"--api-key={TOKEN}",
        f"--api-key {TOKEN}",
        f"https://me:{TOKEN}@mirror.invalid/simple",
        f"Authorization: Bearer {TOKEN}",
    ],
)
def test_a_value_is_hidden_by_its_key(text):
    assert redacted(text) == text.replace(TOKEN, "[secret]")


@pytest.mark.parametrize(
    "text",
    [
        "data.prompt_key=question data.reward_fn_key=data_source PROMPT_KEY=question",
        "eos_token=endoftext max_tokens=1000000 use_auth_token=true TOKENIZERS_PARALLELISM=whatever",
        "KeyError: 'response_mask'; unknown token: something; Missing key: trainer",
        "rollout_is=token api_key=${oc.env:KEY} HF_TOKEN=$HF_TOKEN",
    ],
)
def test_the_fields_own_tokens_and_keys_are_no_secrets(text):
    assert redacted(text) == text


@pytest.mark.parametrize(
    "act",
    [
        "print('x' * 190, secret); os._exit(1)",
        "raise ValueError('x' * 1990 + secret)",
        "raise ImportError(secret)",
    ],
)
def test_a_secret_that_the_stack_prints_or_raises_is_in_no_report_and_no_cache(cli, tmp_path, act):
    for side in ("base", "fork"):
        (tmp_path / side / "tiny").mkdir(parents=True)
        (tmp_path / side / "tiny/__init__.py").write_text(
            f"import os\nsecret = os.environ['HF_TOKEN']\ndef is_multimodal(*_):\n    {act}\n"
        )
    target = [
        "--backend",
        ADAPTERS / "checkout.py",
        "--source=fork",
        "--against=base",
        "--case=family.upgrade/gemma4/none",
    ]
    outputs = [f"--{form}=out/report.{form}" for form in ("junit", "html")]
    env = {"HF_TOKEN": TOKEN, "XDG_CACHE_HOME": str(tmp_path / "out"), "GITHUB_STEP_SUMMARY": "out/summary"}
    written = all_that_was_written(cli("run", *target, *outputs, "--json", "out/report.json", env=env), tmp_path)
    assert ("[secret]" in written, TOKEN[:6] in written) == (True, False)


def test_a_scripts_secrets_are_in_no_report(cli, tmp_path):
    secrets = [f"{n}{TOKEN}" for n in range(5)]
    (tmp_path / "private.sh").write_text(f"JUDGE_SECRET={secrets[1]}")
    (tmp_path / "mine.yaml").write_text(
        "defaults: [ppo_trainer, _self_]\n"
        f"reward: {{custom_reward_function: {{path: reward.py, reward_kwargs: {{api_key: {secrets[3]}}}}}}}"
    )
    (tmp_path / "reward.py").write_text(f"import os\nprint('{secrets[3]}', os.environ['WANDB_API_KEY'])\nos._exit(1)")
    (tmp_path / "run.sh").write_text(
        f"set -x; source private.sh; export WANDB_API_KEY={secrets[2]}\n"
        f"python -m rlref.main_ppo --config-path $PWD --config-name mine data.train_files=a data.val_files=a "
        f"actor_rollout_ref.model.path={ROOT}/fixtures/checkpoints/llama algorithm.adv_estimator=grpo "
        "actor_rollout_ref.rollout.n=2 +ray_kwargs.ray_init.runtime_env.env_vars.HF_TOKEN=$HF_TOKEN "
        f"trainer.experiment_name=$JUDGE_SECRET +reward.custom_reward_function.reward_kwargs.password={secrets[4]}\n"
        "echo $HF_TOKEN; false"
    )
    flags = ["--python", REFERENCE_PYTHON, "--json", "out/report.json", "--env", f"HF_TOKEN={secrets[0]}"]
    run = cli("check", *flags, "run.sh", env={"GITHUB_STEP_SUMMARY": "out/summary"})
    written = all_that_was_written(run, tmp_path)
    assert ("[secret] [secret]" in written, TOKEN in written) == (True, False), written


@pytest.mark.parametrize(("flags", "status"), [([], 0), (["--network"], 1)])
def test_neither_a_stack_nor_its_subprocess_reaches_the_hosts_network(cli, tmp_path, flags, status):
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect = f"import socket; socket.create_connection({server.getsockname()})"
        (tmp_path / "tiny").mkdir()
        (tmp_path / "tiny/__init__.py").write_text(
            f"import subprocess\nis_multimodal = lambda *_: not subprocess.call({[sys.executable, '-c', connect]})"
        )
        run = cli(
            "run", "--backend", ADAPTERS / "checkout.py", "--source=.", "--case=family.upgrade/gemma4/none", *flags
        )
    assert (run.status, run.report["backend"]["network"]) == (status, bool(flags))
