"""What a machine's drivers and toolkits say of themselves, and which releases fit together.

It needs no torch, so that a gate can ask before it installs anything.
"""

import os
import platform
import re
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

VISIBLE = {"cuda": "CUDA_VISIBLE_DEVICES", "npu": "ASCEND_RT_VISIBLE_DEVICES"}
COLLECTIVES = {"cuda": "nccl", "npu": "hccl"}

# From Ascend's compatibility matrix, for torch 2.7.1 and later. The first of each is the one to install.
TORCH_NPU_FOR_CANN = {
    "8.3": ("2.8.0", "2.7.1"),
    "8.5": ("2.9.0", "2.8.0.post2", "2.7.1.post2"),
    "9.0": ("2.9.0.post2", "2.10.0.post2", "2.8.0.post4", "2.7.1.post4"),
    "9.1": ("2.10.0.post4", "2.12.0", "2.11.0", "2.9.0.post6", "2.7.1.post8"),
    "9.2": ("2.14.0",),
}
NEWEST_PYTHON_FOR_CANN = {
    "8.3": (3, 11),
    "8.5": (3, 12),
    "9.0": (3, 13),
    "9.1": (3, 13),
    "9.2": (3, 14),
}  # With wheels.


def release(version: str) -> tuple[int, ...]:
    """The major and the minor number."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def _output(*command: str) -> str:
    """Empty if the tool is absent or fails."""
    try:
        return subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=60, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return ""


def _first(pattern: str, text: str) -> str:
    match = re.search(pattern, text, re.MULTILINE)
    return match[1] if match else ""


def driver_version(device: str) -> str:
    """Empty if no driver answers."""
    if device == "cuda":
        return _first(r"^(\d\S*)", _output("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"))
    output = _output("npu-smi", "info")
    return output and (_first(r"Version: *(\S+)", output) or "of an unknown version")


def newest_cuda() -> str:
    """That the driver can run."""
    return _first(r"CUDA (?:UMD )?Version: *([\d.]+)", _output("nvidia-smi"))


def cann_version() -> str:
    """Empty unless its set_env.sh was sourced."""
    if not (home := os.environ.get("ASCEND_HOME_PATH")):
        return ""
    files = [file for depth in ("", "*/") for file in sorted(Path(home).glob(f"{depth}ascend_*_install.info"))]
    return _first(r"^version=(\S+)", "\n".join(file.read_text(errors="replace") for file in files))


def missing(device: str) -> list[str]:
    """What the machine lacks for any program to use the device."""
    absent = []
    if not driver_version(device):
        name, tool = ("an NVIDIA GPU", "nvidia-smi") if device == "cuda" else ("an Ascend NPU", "npu-smi info")
        absent.append(f"{name} with its driver (`{tool}` lists none; a container must be given the device)")
    if device == "npu" and not cann_version():
        absent.append("CANN (source its set_env.sh, so that ASCEND_HOME_PATH leads to ascend_toolkit_install.info)")
    return absent


def torch_npu_for(cann: str) -> tuple[str, ...]:
    return TORCH_NPU_FOR_CANN.get(_series(cann), ())


def _series(cann: str) -> str:
    return ".".join(map(str, release(cann)))


def _python_is_too_new(cann: str) -> bool:
    return sys.version_info[:2] > NEWEST_PYTHON_FOR_CANN[_series(cann)]


def npu_requirements(cann: str) -> list[str]:
    """Empty if no release is known to fit. torch-npu refuses to load beside a CUDA build of torch."""
    if not (fitting := torch_npu_for(cann)) or _python_is_too_new(cann):
        return []
    torch = fitting[0].partition(".post")[0]
    _, minor, patch = map(int, torch.split("."))
    build = "" if platform.machine() == "aarch64" and minor < 11 else "+cpu"  # Those have no CUDA build.
    return [f"torch-npu=={fitting[0]}", f"torch=={torch}{build}", f"torchvision==0.{minor + 15}.{patch}{build}"]


def advice_for_cann(cann: str) -> str:
    if requirements := npu_requirements(cann):
        return f"For CANN {cann}, install {' '.join(requirements)}."
    if torch_npu_for(cann):
        newest = ".".join(map(str, NEWEST_PYTHON_FOR_CANN[_series(cann)]))
        return f"The torch-npu for CANN {cann} has wheels up to Python {newest}. Use that Python, or a newer CANN."
    known = ", ".join(TORCH_NPU_FOR_CANN)
    return f"No torch-npu from 2.7.1 on is known to fit CANN {cann}. Install one of CANN {known}."


def usable(device: str, visible: str, present: int) -> list[str]:
    """The ids that a runtime takes from a visible-device list. It stops at the first that does not exist."""
    ids = [entry.strip() for entry in visible.split(",") if entry.strip()]
    if device == "npu" and not ascends(visible):
        return []
    return next((ids[:place] for place, entry in enumerate(ids) if int(entry) not in range(present)), ids)


def ascends(visible: str) -> bool:
    return all(first < second for first, second in pairwise(map(int, re.findall(r"\d+", visible))))
