"""The time and memory of the quick tier and of `check`, beside the import of verl's entrypoints."""

import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil


def measure(*arguments):
    """Seconds, and the peak of the memory that the process and all its descendants use, in GB."""
    start, peak = time.perf_counter(), 0
    with psutil.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(each.memory_info().rss for each in [process, *process.children(recursive=True)]))
            time.sleep(0.25)
    return time.perf_counter() - start, peak / 1e9


imports, _ = measure(
    "-c", "import verl.trainer.main_ppo, verl.trainer.main_ppo_v0, verl.trainer.ppo.v1, verl.trainer.sft_trainer"
)
print(f"importing verl's entrypoints: {imports:.1f} s")
script = Path(__file__).with_name("grpo.sh")
for flags in ("run", "run --backend verl", "run --backend verl --case loss.kl/k3/ordinary", f"check {script}"):
    seconds, memory = measure("-m", "rlconform", *flags.split())
    print(f"{flags}: {seconds:.1f} s, {seconds / imports:.1f} times the import, {memory:.1f} GB")
