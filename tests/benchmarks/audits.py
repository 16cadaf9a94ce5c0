"""`audits.py [--vllm] [--device D] [--sound N] MODEL...`: record and audit runs with each fault, and sound ones."""

import argparse
import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory

TESTS = Path(__file__).absolute().parents[1]
sys.path.insert(0, str(TESTS))

from broken.real_runs import IN_REAL_RUNS, LORA  # noqa: E402

ACTOR, ROLLOUT = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"
ON_VLLM = [f"{ROLLOUT}.vllm_on_cpu=true", "actor_rollout_ref.model.external_lib=rlconform.standins.vllm.on_import"]
SOUND = [
    ("none", [f"{ACTOR}.use_kl_loss=true"]),
    ("none", [f"{ROLLOUT}.top_p=0.9", "trainer.save_freq=1"]),
    ("masked_tool_output", [f"{ROLLOUT}.temperature=1.0", "algorithm.adv_estimator=rloo"]),
    ("none", [*LORA, f"{ROLLOUT}.top_k=20"]),
    ("none", [f"{ACTOR}.optim.lr=1e-6", f"{ROLLOUT}.temperature=0.95", "trainer.save_freq=1"]),
]


def trial(name, model, fault, keys, wanted):
    rate = 1e-3 if "SmolLM" in model else 3e-3  # In bfloat16, one step at a usual rate changes hardly a weight.
    keys = [f"{ACTOR}.optim.lr={rate * (3 if LORA[0] in keys else 1)}", *keys, f"trainer.device={options.device}"]
    job = [sys.executable, TESTS / "adapters/real_job.py", model, fault, *keys, *(ON_VLLM if options.vllm else ())]
    with TemporaryDirectory() as folder:

        def run(*words):
            command = [sys.executable, "-m", "rlconform", *words]
            return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)

        recorded, start = run("record", "-o", "record", "--", *job), time.perf_counter()
        audited = run("audit", "record", "--model", model, "--json", "report.json")
        seconds, report = time.perf_counter() - start, json.loads(Path(folder, "report.json").read_text())
    first = [(finding.get("side"), finding["title"][: len(wanted[1])]) for finding in report["findings"][:1]]
    right = first == [tuple(wanted)] if wanted[0] else not (audited.returncode or first)
    gaps = [gaps for run in report["runs"] for gaps in run["gaps"] if gaps["own_weights"]]
    most = max(((gap or 0) / each["rounding"] for each in gaps for gap in each["off"].values()), default=0)
    said = "" if right else f"\n{recorded.stderr[-1000:] * recorded.returncode}{audited.stdout}{audited.stderr}"
    print(
        f"{'right' if right else 'WRONG'}: {name}, {most:.2f} roundings, audited in {seconds:.0f} s{said}", flush=True
    )
    return right


parser = argparse.ArgumentParser()
parser.add_argument("models", nargs="+")
parser.add_argument("--vllm", action="store_true")
parser.add_argument("--device", default="cpu")
parser.add_argument("--sound", type=int, default=20)
parser.add_argument("--jobs", type=int, default=1)
options = parser.parse_args()
narrow = f"{ACTOR}.fsdp_config.dtype=bfloat16"
trials = [(name, options.models[0], f, [narrow, *keys], said) for name, (f, keys, *said) in IN_REAL_RUNS.items()]
for seed, model, (fault, keys) in zip(range(options.sound), cycle(options.models), cycle(SOUND)):
    dtype = "float32" if seed % 3 == 2 else "bfloat16"
    keys = [*keys, f"{ROLLOUT}.seed={seed}", f"{ACTOR}.fsdp_config.dtype={dtype}"]
    trials.append((f"sound {seed}, {Path(model).name[:24]}, {dtype}", model, fault, keys, (None, "")))
with ThreadPoolExecutor(options.jobs) as pool:
    sys.exit(not all(list(pool.map(lambda each: trial(*each), trials))))
