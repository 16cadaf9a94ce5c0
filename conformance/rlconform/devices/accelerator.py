"""Opening the device that a run asks for, or saying why it does not open."""

import importlib
import os
import sys
from typing import Any

from rlconform.devices import machine
from rlconform.protocol import WrongEnvironment


def open_device(device: str) -> list[str]:
    """The name of each visible one. It never falls back on the CPU."""
    if device == "cpu":
        return []
    if device == "sim":
        importlib.import_module("rlconform.devices.simulated").install()
        return ["simulated on the CPU"]
    try:
        torch = importlib.import_module("torch")
        if device == "npu":
            importlib.import_module("torch_npu")
    except (ImportError, OSError, RuntimeError) as error:
        raise WrongEnvironment(f"--device {device}: {_why_it_does_not_load(device, error)}") from error
    module = getattr(torch, device)
    if not module.is_available():
        raise WrongEnvironment(f"--device {device}: {_why_none_is_available(device, torch)}")
    try:
        names = [module.get_device_name(index) for index in range(module.device_count())]
    except RuntimeError as error:
        raise WrongEnvironment(f"--device {device}: {_why_none_is_available(device, torch)} ({error})") from error
    if failure := fault_of(device):
        advice = "a torch that is built for its architecture" if device == "cuda" else "CANN's kernels for this chip"
        raise WrongEnvironment(
            f"--device {device}: torch {torch.__version__} cannot compute on the {names[0]} ({failure}). "
            f"See that it has free memory, and install {advice}."
        )
    return names


def fault_of(device: str) -> str:
    """Why a small kernel does not run, if it does not. After a failed assertion in one, none does in this process."""
    torch = sys.modules["torch"]
    try:
        total = (torch.ones(2, 2, device=device) @ torch.ones(2, 2, device=device)).sum().item()
    except RuntimeError as error:
        return str(error).strip().partition("\n")[0] or type(error).__name__
    return "" if total == 8 else f"a product of ones sums to {total}, and not to 8"


def _why_it_does_not_load(device: str, error: Exception) -> str:
    if device == "cuda":
        return f"torch does not load in {sys.executable} ({error}). Install a CUDA build of it."
    absent = machine.missing(device)
    advice = f"It needs {', and '.join(absent)}." if absent else machine.advice_for_cann(machine.cann_version())
    return f"torch-npu does not load in {sys.executable} ({error.__cause__ or error}). {advice}"


def _why_none_is_available(device: str, torch: Any) -> str:
    if absent := machine.missing(device):
        return f"this machine lacks {', and '.join(absent)}."
    driver, variable = machine.driver_version(device), machine.VISIBLE[device]
    visible = os.environ.get(variable)
    if device == "cuda":
        needed, offered = torch.version.cuda, machine.newest_cuda()
        if not needed:
            return f"torch {torch.__version__} is built without CUDA. Install a CUDA build of it."
        if offered and machine.release(offered)[0] < machine.release(needed)[0]:  # Minor releases are compatible.
            return (
                f"the GPU is there, and its driver is too old: {driver} runs CUDA up to {offered}, and torch "
                f"{torch.__version__} needs {needed}. Update the driver, or install a torch built for CUDA {offered}."
            )
    if device == "npu" and not machine.ascends(visible or ""):
        return f"CANN finds no device in {variable}={visible}, which is not ascending. Sort it."
    toolkit = f"CUDA {torch.version.cuda}" if device == "cuda" else f"CANN {machine.cann_version()}"
    unset = "" if visible is None else f" {variable}={visible!r} may name none that exists: unset it. Otherwise"
    return (
        f"driver {driver} lists a device, and {toolkit} cannot open it.{unset or ' Most likely'} the driver is too old."
    )
