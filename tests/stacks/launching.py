"""A folder with a user's files, and `rlconform check` on a script of many jobs, since each start takes seconds."""

import json
import shutil

import pyarrow.parquet
from helpers import ROOT, run_cli

ACTOR, ROLLOUT, MODEL = (f"actor_rollout_ref.{name}" for name in ("actor", "rollout", "model"))
GRPO = (
    f"algorithm.adv_estimator=grpo {MODEL}.path=model data.train_files=rows.parquet "
    f"data.val_files=rows.parquet data.train_batch_size=16 {ACTOR}.ppo_mini_batch_size=8 {ROLLOUT}.n=4 "
    f"{ACTOR}.ppo_micro_batch_size_per_gpu=2 {ROLLOUT}.log_prob_micro_batch_size_per_gpu=2 {ROLLOUT}.name=vllm "
    f"{ROLLOUT}.tensor_model_parallel_size=1 trainer.save_freq=10"
)
PPO, REWARD = f"python3 -m verl.trainer.main_ppo {GRPO}", "reward.custom_reward_function"
SFT = "torchrun --nproc_per_node=2 -m verl.trainer.sft_trainer model.path=model data.train_batch_size=4"


def rows(count=40, source="openai/gsm8k", truth=str):
    return [
        {
            "prompt": [{"role": "user", "content": f"What is {number} and one?"}],
            "data_source": source,
            "reward_model": {"ground_truth": truth(number + 1)},
        }
        for number in range(count)
    ]


def chats():
    return [{"messages": [*row["prompt"], {"role": "assistant", "content": "More."}]} for row in rows()]


def write(folder, files):
    """Each is a text, rows, or a fixture checkpoint's name with the edits to make in its copy."""
    for name, content in files.items():
        (file := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            file.write_text(content)
        elif isinstance(content, tuple):
            shutil.copytree(ROOT / "fixtures/checkpoints" / content[0], file)
            for edit in content[1:]:
                edit(file)
        elif name.endswith(".parquet"):
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(content), file)
        else:
            file.write_text("".join(f"{json.dumps(row)}\n" for row in content))
    return folder


def check(folder, text, *flags, **options):
    (folder / "run.sh").write_text(text)
    return run_cli("check", *flags, "--json", "report.json", "run.sh", cwd=folder, **options)


def check_all(folder, jobs, *flags):
    return check(folder, "\n".join(command for command, _ in jobs.values()), *flags)


def expect_answer(run, jobs, name):
    """A job is a command, and what its one error says. A warning is marked with `?`, and what was left out with `-`."""
    number, said = list(jobs).index(name) + 1, jobs[name][1]
    own, skipped = (
        [f for f in run.report["findings"] if number in f["launches"]],
        run.report["launches"][number - 1]["skipped"],
    )
    errors = [json.dumps(each) for each in own if each["certain"]]
    warnings = [json.dumps(each) for each in own if not each["certain"] and not each["cases"]]
    if said is None:
        assert (errors, warnings, skipped) == ([], [], [])
    elif said[0] in "?-":
        assert (errors, said[1:] in " ".join(warnings if said[0] == "?" else skipped)) == ([], True), (
            warnings,
            skipped,
        )
    else:
        assert [said in error for error in errors] == [True], [name, *errors, *warnings, *skipped]
