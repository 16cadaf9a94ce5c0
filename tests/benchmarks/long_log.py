"""The time and the memory of `audit` on a log, beside those of reading its lines and splitting them."""

import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

SECTIONS = ("actor", "critic", "response_length", "prompt_length", "timing_s", "perf", "training", "global_seqlen")
METRICS = [f"{section}/metric_{n}:{n / 7}" for section in SECTIONS for n in range(12)]
METRICS += ["actor/pg_loss:0.1", "critic/score/mean:0.5"]
SPLIT = "import sys\nfor line in open(sys.argv[1]): [part.partition(':') for part in line.split(' - ')]"


def measure(*arguments):
    start, process = time.perf_counter(), subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL)
    _, status, used = os.wait4(process.pid, 0)
    assert status == 0
    return time.perf_counter() - start, used.ru_maxrss / 1e3


with TemporaryDirectory() as folder:
    line = "\x1b[36m(TaskRunner pid=1)\x1b[0m step:{} - " + " - ".join(METRICS) + "\n"
    for megabytes in (10, 100):
        with (file := Path(folder, "run.log")).open("w") as stream:
            stream.writelines(map(line.format, range(megabytes * 10**6 // len(line))))
        (seconds, memory), (peer, _) = measure("-m", "rlconform", "audit", file), measure("-c", SPLIT, file)
        print(f"{megabytes} MB: {seconds:.1f} s, {seconds / peer:.1f} times the split, in {memory:.0f} MB")
