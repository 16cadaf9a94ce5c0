"""`step.py TRAIN.parquet`: an RLOO step against TRL's.

SmolLM2-135M in float32, 4 GSM8K prompts × 8 samples, 32 new tokens.
Each side runs in a process of its own, for its peak memory, with its own default of gradient checkpointing, and no KL.
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from timing import RUNS, speedup

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = 2


def reference(data, folder):
    from rlref.config import load_config
    from rlref.main_ppo import run_ppo

    Path(folder, "reward.py").write_text("def compute_score(solution_str, **_):\n    return len(solution_str)\n")
    words = f"""
        data.train_files={data} data.val_files=null data.train_batch_size=4 data.max_response_length=32
        data.train_max_samples=8 actor_rollout_ref.model.path={MODEL} actor_rollout_ref.actor.ppo_mini_batch_size=4
        actor_rollout_ref.rollout.n=8 actor_rollout_ref.rollout.ignore_eos=true algorithm.adv_estimator=rloo
        reward.custom_reward_function.path={folder}/reward.py trainer.default_local_dir={folder}
        trainer.total_training_steps={STEPS} trainer.device=cpu data.shuffle=false trainer.save_freq=-1
    """
    run_ppo(load_config("ppo_trainer", words.split()))
    return sum(
        json.loads(line)["data"]["timing_s/step"] for line in Path(folder, "metrics.jsonl").read_text().splitlines()
    )


def trl(data, folder):
    import datasets
    import pyarrow.parquet
    from trl import RLOOConfig, RLOOTrainer

    rows = datasets.Dataset.from_list(pyarrow.parquet.read_table(data, columns=["prompt"]).slice(0, 8).to_pylist())
    sizes = {"num_generations": 8, "per_device_train_batch_size": 32, "max_completion_length": 32, "max_steps": STEPS}
    plain = {
        "use_cpu": True,
        "bf16": False,
        "beta": 0.0,
        "shuffle_dataset": False,
        "report_to": "none",
        "save_strategy": "no",
    }
    config = RLOOConfig(
        folder, **sizes, **plain, model_init_kwargs={"dtype": "float32"}, generation_kwargs={"min_new_tokens": 32}
    )
    trainer = RLOOTrainer(
        MODEL, lambda completions, **_: [float(len(c[0]["content"])) for c in completions], config, rows
    )
    start = time.perf_counter()
    trainer.train()
    return time.perf_counter() - start


def measure(side):
    """Seconds and GiB."""
    output = subprocess.check_output([sys.executable, *sys.argv, side], text=True)
    print(side, output.splitlines()[-1], flush=True)
    return [float(word) for word in output.split()[-2:]]


if len(sys.argv) == 3:
    with tempfile.TemporaryDirectory() as scratch:
        seconds = {"reference": reference, "trl": trl}[sys.argv[2]](sys.argv[1], scratch) / STEPS
    print(f"\n{seconds} {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20}")
else:
    runs = [(*measure("reference"), *measure("trl")) for _ in range(RUNS)]
    mine, my_memory, theirs, their_memory = map(median, zip(*runs, strict=True))
    ratio = speedup(run[::2] for run in runs)
    print(f"step: {mine:.1f} s in {my_memory:.1f} GiB, peer {theirs:.1f} s in {their_memory:.1f} GiB, {ratio}")
