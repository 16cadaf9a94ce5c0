"""What `rlconform doctor` asks of an interpreter and its device, with no stack imported."""

import importlib.metadata
import os
import platform
import sys
from contextlib import suppress
from typing import Any

from rlconform.devices import machine, precision
from rlconform.devices.accelerator import open_device
from rlconform.protocol.engines import ENGINES
from rlconform.standins.isolation import KERNELS

LIBRARIES = ("torch", "transformers", "peft", "ray")
DISTRIBUTIONS = {"fla": "fla-core", "torch_npu": "torch-npu"}


def library_versions(device: str) -> dict[str, str]:
    """With the kernels, on a device that takes them. Ask before they are hidden."""
    versions = {}
    kernels = [DISTRIBUTIONS.get(name, name) for name in KERNELS if device in machine.VISIBLE]
    for name in (*LIBRARIES, *kernels):
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def engine_versions() -> dict[str, str]:
    """Of those that are installed."""
    versions = {}
    for name, engine in ENGINES.items():
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(engine.distribution)
    return versions


def software(device: str) -> dict[str, Any]:
    """Without importing torch, which may be what fails."""
    libraries = library_versions(device)
    found = {"python": f"{sys.executable} ({platform.python_version()})", "libraries": libraries, "warnings": []}
    if device not in machine.VISIBLE:
        return found
    found["driver"] = machine.driver_version(device) or "none"
    if device == "cuda" and (cuda := machine.newest_cuda()):
        found["driver"] = f"{found['driver']}, for CUDA up to {cuda}"
    if device == "npu":
        cann, torch_npu = machine.cann_version(), libraries.get("torch-npu")
        found["cann"] = cann or "none"
        if cann and torch_npu in machine.torch_npu_for(cann):
            found["cann"] = f"{cann}, which fits torch-npu {torch_npu}"
        elif cann and torch_npu:
            found["warnings"] = [
                f"torch-npu {torch_npu} is not listed for CANN {cann}. {machine.advice_for_cann(cann)}"
            ]
    return found


def devices(device: str) -> dict[str, Any]:
    names, warnings = open_device(device), []
    visible = os.environ.get(variable := machine.VISIBLE.get(device, ""), "")
    if visible.count(",") >= len(names) > 0:
        warnings.append(f"{variable}={visible} names more devices than the {len(names)} that can be used.")
    return {"names": names, "visible": visible and f"{variable}={visible}", "warnings": warnings}


def arithmetic(device: str) -> dict[str, Any]:
    """The largest error of a float32 product and convolution, as a share of the largest value. The CPU has float64."""
    import torch

    rng = torch.Generator().manual_seed(0)
    operations: dict[str, tuple[Any, list[torch.Tensor]]] = {
        "matmul": (torch.matmul, [torch.randn(64, 64, generator=rng) for _ in range(2)]),
        "conv": (torch.conv2d, [torch.randn(8, 16, size, size, generator=rng) for size in (16, 2)]),
    }

    def errors() -> dict[str, float]:
        found = {}
        for name, (function, inputs) in operations.items():
            right = function(*(tensor.double() for tensor in inputs))
            seen = function(*(tensor.to(device) for tensor in inputs)).cpu()
            found[name] = ((seen - right).abs().max() / right.abs().max()).item()
        return found

    by_default = errors()
    precision.choose(device, precision.FULL)
    return {"default": by_default, "full": errors()}
