"""vLLM on a CPU, from any build of it and with none of its compiled code. Only its kernels and its memory are ours."""

import os
import sys
import tempfile
from pathlib import Path

from rlconform.standins import StandIn

KERNELS = StandIn("vLLM's kernels", "plain torch for its attention and its cache, and its own for the rest")
MEMORY = StandIn("vLLM's memory", "what a sleeping engine frees is overwritten, and must not be used until it wakes")
# It sends usage statistics, and connects to a public address to learn its own.
OFFLINE = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1"}
ON_A_CPU = {
    "VLLM_PLUGINS": "rlconform",  # And no vendor's, which would take its device.
    "CUDA_VISIBLE_DEVICES": "-1",  # If that is empty, vLLM expects a device later, and takes Triton's kernels.
    "VLLM_WORKER_MULTIPROC_METHOD": "fork",
    "VLLM_LOGGING_LEVEL": "WARNING",
    "TORCHDYNAMO_DISABLE": "1",
}


def prepare(device: str) -> None:
    """Before vLLM is imported. On an accelerator, nothing is stood in for."""
    os.environ.update(OFFLINE)
    if device != "cpu":
        return
    os.environ.update(ON_A_CPU)
    plugin = Path(tempfile.mkdtemp(), "rlconform_vllm-1.dist-info")
    plugin.mkdir()
    (plugin / "METADATA").write_text("Name: rlconform-vllm\nVersion: 1\n")
    (plugin / "entry_points.txt").write_text(f"[vllm.platform_plugins]\nrlconform = {__name__}:platform_class\n")
    sys.path.append(str(plugin.parent))
    from rlconform.standins.vllm import worker

    worker.replace_the_kernels()
    MEMORY.use()


def platform_class() -> str:
    """vLLM asks its plug-ins for it while it is imported."""
    return f"{__name__}.platform.Platform"
