"""The time and memory of the quick tier and of `check`, beside the import of verl's entrypoints."""

import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
from large_job import write_large_job


def measure(*arguments, memory="rss"):
    """Seconds, and the peak of the memory that the process and all its descendants use, in GB."""
    start, peak = time.perf_counter(), 0
    with psutil.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(
                    peak,
                    sum(
                        getattr(each.memory_full_info() if memory == "pss" else each.memory_info(), memory)
                        for each in [process, *process.children(recursive=True)]
                    ),
                )
            time.sleep(0.5)
    return time.perf_counter() - start, peak / 1e9


imports, _ = measure(
    "-c", "import verl.trainer.main_ppo, verl.trainer.main_ppo_v0, verl.trainer.ppo.v1, verl.trainer.sft_trainer"
)
print(f"importing verl's entrypoints: {imports:.1f} s")
for engine in ("vllm", "megatron") if sys.argv[1:] == ["engines"] else ():
    seconds, memory = measure(
        "-m", "rlconform", "run", "--backend=verl", f"--engine={engine}", memory="pss"
    )  # Forks share.
    print(f"{engine}: {seconds:.1f} s, {seconds / imports:.1f} times the import, {memory:.1f} GB")
script = Path(__file__).with_name("grpo.sh")
with TemporaryDirectory() as folder:
    commands = ["run", "run --backend verl", "run --backend verl --case loss.kl/k3/ordinary"]
    for flags in (*commands, f"check {script} {write_large_job(Path(folder))}"):
        if sys.argv[1:] in ([], flags.split()[:1]):
            seconds, memory = measure("-m", "rlconform", *flags.split())
            print(f"{flags[:60]}: {seconds:.1f} s, {seconds / imports:.1f} times the import, {memory:.1f} GB")
