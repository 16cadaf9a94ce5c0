"""`device_gate.py DEVICE [PYTHON] [FLAG ...]`: the accelerator gates of tox.ini.

It looks for the hardware before anything is installed, and fails if that is absent.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

REQUIREMENTS = {"cuda": ".[reference]", "npu": ".[reference,npu]"}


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


def main(device: str, *arguments: str) -> int:
    if absent := missing(device):
        sys.exit(f"This gate needs {', and '.join(absent)}. It does not fall back on the CPU.")
    own_python = bool(arguments) and not arguments[0].startswith("-")
    install = [sys.executable, "-m", "pip", "install", "-q", "-e", "." if own_python else REQUIREMENTS[device]]
    if status := subprocess.run(install, check=False).returncode:
        return status
    command = [sys.executable, "-m", "rlconform", "run", "--device", device, *["--python"] * own_python, *arguments]
    return subprocess.run(command, check=False).returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
