"""Keeps the host out of a verdict: its kernels, its devices, its tools and the variables of its launcher."""

import os
import re
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from rlconform.standins import StandIn

PASSES_BLAME = True

# Libraries take these whenever they are installed, and then hand them CPU tensors, or float32 ones.
KERNELS = (
    "apex",
    "causal_conv1d",
    "fla",
    "flash_attn",
    "flash_attn_3",
    "flash_attn_interface",
    "flashinfer",
    "liger_kernel",
    "mamba_ssm",
    "torch_musa",
    "torch_npu",
    "transformer_engine",
    "xformers",
)
DEVICE_TOOLS = ("nvidia-smi", "npu-smi", "rocm-smi", "amd-smi")
DEVICE_VARIABLES = re.compile(r"\w+_VISIBLE_DEVICES|VERL_(PLATFORM|ENGINE_\w+)")
LAUNCHER_VARIABLES = re.compile(
    r"(RAY_)?(LOCAL_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|RAY_ADDRESS|RAY_EXPERIMENTAL_NOSET_\w+"
)

HIDDEN: set[str] = set()
HIDING = StandIn("hidden packages", "installed kernels and inference engines look absent")


class _Filtered:
    """An import finder that does not find the hidden packages, nor their versions."""

    def __init__(self, finder: Any) -> None:
        self._finder = finder

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        spec = self._finder.find_spec(name, path, target)
        if spec and name in HIDDEN:
            HIDING.use()
            return None
        return spec

    def find_distributions(self, *context: Any, **options: Any) -> Iterable[Any]:
        name = (context[0].name if context else None) or ""
        if name.lower().replace("-", "_") in HIDDEN or not hasattr(self._finder, "find_distributions"):
            return ()
        return self._finder.find_distributions(*context, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._finder, name)


def hide_packages(names: Iterable[str]) -> None:
    """From here on they look as if they were not installed."""
    HIDDEN.update(names)
    for place, finder in enumerate(sys.meta_path):
        if hasattr(finder, "find_spec") and not isinstance(finder, _Filtered):
            sys.meta_path[place] = _Filtered(finder)


def hide_devices() -> None:
    """In this process's environment. The vendors' tools are shadowed by ones that fail."""
    for name in list(filter(DEVICE_VARIABLES.fullmatch, os.environ)):
        del os.environ[name]
    folder = Path(tempfile.mkdtemp(prefix="tools-", dir=Path.cwd()))
    for tool in DEVICE_TOOLS:
        (folder / tool).write_text("#!/bin/sh\nexit 127\n")
        (folder / tool).chmod(0o755)
    os.environ["PATH"] = os.pathsep.join([str(folder), *os.get_exec_path()])


def isolate(device: str = "cpu", kernels: bool = False) -> None:
    """Before torch is imported. On a real device, a worker keeps the `kernels` if its cases are about them."""
    for name in list(filter(LAUNCHER_VARIABLES.fullmatch, os.environ)):
        del os.environ[name]
    if device in ("cpu", "sim"):
        hide_packages(KERNELS)
        hide_devices()
        os.environ.update(CUDA_VISIBLE_DEVICES="", TORCH_DEVICE_BACKEND_AUTOLOAD="0")
    elif not kernels:
        hide_packages(name for name in KERNELS if name != f"torch_{device}")
        os.environ.update(TORCHDYNAMO_DISABLE="1", TORCH_COMPILE_DISABLE="1")
    if device in ("cpu", "sim") or not kernels:
        os.environ["USE_HUB_KERNELS"] = "NO"  # transformers takes them by default, and fails if `kernels` is hidden.
    os.environ.pop("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", None)  # NVIDIA's images set it.
