"""Writes a tiny model and a task, prints the trainer's command line for them, and runs it."""

import argparse
import json
import random
import shlex
from pathlib import Path

import pyarrow
import pyarrow.parquet
import transformers

from rlref.config import load_config
from rlref.errors import plain_errors
from rlref.main_ppo import run_ppo
from rlref.main_sft import run_sft
from rlref.toy import tasks
from rlref.toy.models import write_model

TRAIN_ROWS, HELD_OUT_ROWS = 2048, 200
ROWS = {"digits": tasks.digits, "image": tasks.image, "tool": tasks.tool, "sft": tasks.digits}


def write_task(folder: Path, task: str) -> None:
    rng = random.Random(0)
    numbers = rng.sample(range(10_000), TRAIN_ROWS + HELD_OUT_ROWS)
    rows = [{"data_source": task, **ROWS[task](number, rng)} for number in numbers]
    for row in rows if task == "sft" else ():
        answer = row["reward_model"]["ground_truth"]
        row["messages"] = [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": answer}]
    for name, part in (("train", rows[:TRAIN_ROWS]), ("test", rows[TRAIN_ROWS:])):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(part), folder / f"{name}.parquet")


def settings(folder: Path, task: str) -> dict[str, object]:
    shared = {
        "data.train_files": str(folder / "train.parquet"),
        "data.val_files": str(folder / "test.parquet"),
        "data.train_batch_size": 16,
        "trainer.default_local_dir": str(folder / "run"),
        "trainer.n_gpus_per_node": 1,
        "trainer.total_training_steps": 200,
        "trainer.test_freq": 20,
        "trainer.save_freq": 200,
        "trainer.resume_mode": "disable",
    }
    if task == "sft":
        return shared | {"model.path": str(folder / "model")}
    rollout = "actor_rollout_ref.rollout"
    with_tool = {
        f"{rollout}.multi_turn.function_tool_path": tasks.__file__,
        f"{rollout}.multi_turn.max_assistant_turns": 2,
    }
    return {
        **shared,
        "actor_rollout_ref.model.path": str(folder / "model"),
        "actor_rollout_ref.model.enable_gradient_checkpointing": False,
        "actor_rollout_ref.actor.ppo_mini_batch_size": 16,
        "actor_rollout_ref.actor.optim.lr": 1e-3,
        "actor_rollout_ref.actor.entropy_coeff": 0.02,
        f"{rollout}.n": 8,
        "algorithm.adv_estimator": "rloo",
        "critic.optim.lr": 1e-3,
        "data.max_response_length": 10 if task == "tool" else 1,
        "reward.custom_reward_function.path": tasks.__file__,
        **(with_tool if task == "tool" else {}),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m rlref.toy", description=__doc__)
    parser.add_argument("words", nargs="*", metavar="[TASK] key=value", help=f"{', '.join(ROWS)} (default: digits)")
    parser.add_argument("--model-type", choices=["qwen3", "qwen3_5", "qwen3_5_moe"])
    parser.add_argument("--folder", type=Path, help="default: outputs/toy/TASK")
    arguments = parser.parse_intermixed_args()
    names_a_task = arguments.words and "=" not in arguments.words[0]
    task, *overrides = arguments.words if names_a_task else ["digits", *arguments.words]
    if task not in ROWS:
        parser.error(f"there is no task {task!r}. Choose from: {', '.join(ROWS)}.")
    folder = arguments.folder or Path("outputs", "toy", task)
    with plain_errors():
        transformers.utils.logging.disable_progress_bar()
        write_model(folder / "model", arguments.model_type or ("qwen3_5" if task == "image" else "qwen3"))
        write_task(folder, task)
        words = [*(f"{key}={json.dumps(value)}" for key, value in settings(folder, task).items()), *overrides]
        module, schema, run = (
            ("sft", "sft_trainer_engine", run_sft) if task == "sft" else ("ppo", "ppo_trainer", run_ppo)
        )
        print(" \\\n  ".join([f"python -m rlref.main_{module}", *map(shlex.quote, words)]), flush=True)
        run(load_config(schema, words))


if __name__ == "__main__":
    main()
