"""`device_gate.py DEVICE PYTHON INSTALL [OTHER_PYTHON] [FLAG ...]`: the accelerator gates of tox.ini.

It looks for the hardware before anything large is installed, and fails if that is absent.
"""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path


def _answers(*command: str) -> bool:
    return bool(shutil.which(command[0])) and subprocess.run(command, capture_output=True, check=False).returncode == 0


def missing(device: str) -> list[str]:
    if device == "cuda":
        return [] if _answers("nvidia-smi", "-L") else ["an NVIDIA GPU with its driver (`nvidia-smi -L` lists none)"]
    cann = os.environ.get("ASCEND_HOME_PATH")
    found = {
        "an Ascend NPU with its driver (`npu-smi info` lists none)": _answers("npu-smi", "info"),
        "CANN (source its set_env.sh, which sets ASCEND_HOME_PATH)": bool(cann) and Path(str(cann)).is_dir(),
    }
    return [name for name, present in found.items() if not present]


def main(device: str, python: str, install: str, *arguments: str) -> int:
    if absent := missing(device):
        sys.exit(f"This gate needs {', and '.join(absent)}. It does not fall back on the CPU.")
    if arguments and not arguments[0].startswith("-"):
        python, arguments = arguments[0], arguments[1:]
    elif status := subprocess.run(shlex.split(install), check=False).returncode:
        return status
    command = [sys.executable, "-m", "rlconform", "run", "--device", device, "--python", python, *arguments]
    return subprocess.run(command, check=False).returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
