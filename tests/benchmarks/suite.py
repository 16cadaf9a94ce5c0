"""The time and memory of the suite's commands, beside the import of verl's entrypoints.

Without an argument, all that take a minute or so. With `engines` or `sweep`, those alone.
"""

import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import psutil
from large_job import write_large_job

ENTRYPOINTS = "verl.trainer.main_ppo, verl.trainer.main_ppo_v0, verl.trainer.ppo.v1, verl.trainer.sft_trainer"
FORMULA = ("verl/trainer/ppo/core_algos.py", "clipped_ratio.detach()", "(1.0 * clipped_ratio).detach()")


def measure(*arguments):
    """Seconds, and the peak of the memory that the process and its descendants use, in GB. Forks share theirs."""
    start, peak = time.perf_counter(), 0
    with psutil.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(each.memory_full_info().pss for each in [process, *process.children(True)]))
            with suppress(psutil.TimeoutExpired):
                process.wait(3)
    return time.perf_counter() - start, peak / 1e9


def report(name, flags):
    seconds, memory = measure("-m", "rlconform", *flags.split())
    print(f"{name}: {seconds:.1f} s, {seconds / imports:.1f} times the import, {memory:.1f} GB", flush=True)


imports = median(measure("-c", f"import {ENTRYPOINTS}")[0] for _ in range(3))
print(f"importing verl's entrypoints: {imports:.1f} s")
with TemporaryDirectory() as folder:
    os.environ["XDG_CACHE_HOME"] = folder
    shutil.copytree(Path(find_spec("verl").origin).parent, Path(folder, "fork/verl"))
    on_verl = f"run --backend verl --source {folder}/fork"
    measure("-m", "rlconform", *on_verl.split(), "--rule=update.step")  # It compiles the modules with their probes.
    if sys.argv[1:] == ["engines"]:
        for engine in ("vllm", "megatron"):
            report(engine, f"{on_verl} --engine {engine}")
    elif sys.argv[1:] == ["sweep"]:
        report("a sweep with the default budget", f"{on_verl} --tier sweep")
    else:
        report("the quick tier on the reference", "run")
        report("the quick tier on verl", f"{on_verl} --fresh")
        file = Path(folder, "fork", FORMULA[0])
        file.write_text(file.read_text().replace(*FORMULA[1:]))
        report("the same after an edit to one formula", on_verl)
        report("one case", f"{on_verl} --case loss.kl/k3/ordinary")
        report("check", f"check {Path(__file__).with_name('grpo.sh')} {write_large_job(Path(folder))}")
