"""`trl_job.py MODEL TRAINER [SETTINGS]`: two steps of TRL's GRPO or RLOO trainer in the working directory."""

import json
import sys

import datasets
import trl

model, name, *more = sys.argv[1:]
settings = {"max_steps": 2, "per_device_train_batch_size": 6, "gradient_accumulation_steps": 2, "num_generations": 4}
settings |= {"max_completion_length": 16, "temperature": 0.7, "learning_rate": 3e-3, "report_to": [], "save_steps": 1}
settings |= {"use_cpu": True, "bf16": False, **json.loads(more[0] if more else "{}")}
rows = [{"prompt": [{"role": "user", "content": f"Count to {number}."}]} for number in range(6)]


def length(completions, **_):
    """One row of each batch cannot be scored."""
    return [None, *(float(len(said[0]["content"]) % 5) for said in completions[1:])]


arguments = getattr(trl, f"{name}Config")("run", **settings)
getattr(trl, f"{name}Trainer")(model, length, arguments, datasets.Dataset.from_list(rows)).train()
