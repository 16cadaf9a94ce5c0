"""Trains on each toy task, unless its run is already under outputs/curves, and draws docs/curves.svg."""

import json
import subprocess
import sys
from pathlib import Path

from matplotlib import pyplot

RUNS = {
    "RLOO": "digits",
    "GRPO": "digits algorithm.adv_estimator=grpo",
    "PPO": "digits algorithm.adv_estimator=gae",
    "RLOO, MoE": "digits --model-type qwen3_5_moe",
    "RLOO, image": "image",
    "RLOO, tool": "tool",
    "SFT": "sft",
}

figure, (accuracy, loss) = pyplot.subplots(1, 2, figsize=(9, 3.2), width_ratios=(2, 1), layout="constrained")
for name, words in RUNS.items():
    folder = Path("outputs", "curves", name.replace(", ", "-"))
    if not (folder / "run/global_step_200").exists():
        command = [sys.executable, "-m", "rlref.toy", *words.split(), "trainer.test_freq=10", "--folder", str(folder)]
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
    lines = map(json.loads, (folder / "run/metrics.jsonl").read_text().splitlines())
    points = [
        (line["step"], value)
        for line in lines
        for key, value in line["data"].items()
        if key.startswith(("val-core", "val/"))
    ]
    (loss if name == "SFT" else accuracy).plot(*zip(*points, strict=True), label=name)
    print(f"{name}: from {points[0][1]:.3f} to {points[-1][1]:.3f}")
for axes, label in ((accuracy, "held-out accuracy"), (loss, "held-out loss")):
    axes.set(xlabel="step", ylabel=label)
    axes.legend()
pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": ""})
figure.savefig("docs/curves.svg", metadata={"Date": None, "Creator": None})
