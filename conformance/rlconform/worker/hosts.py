"""The device that a run asks for, and hosts that are only simulated."""

import importlib
import os
import sys
import types
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

from rlconform.protocol import WrongEnvironment
from rlconform.worker.isolation import hide_devices

VISIBLE = {"cuda": "CUDA_VISIBLE_DEVICES", "npu": "ASCEND_RT_VISIBLE_DEVICES"}


def open_device(device: str) -> str:
    """The device's own name. It never falls back on the CPU."""
    if device == "cpu":
        return ""
    if device == "sim":
        importlib.import_module("rlconform.worker.simulated").install()
        return "simulated on the CPU"
    try:
        torch = importlib.import_module("torch")
        if device == "npu":
            importlib.import_module("torch_npu")
    except (ImportError, OSError, RuntimeError) as error:
        needs = "torch-npu and CANN" if device == "npu" else "torch"
        raise WrongEnvironment(f"--device {device} needs {needs} in {sys.executable}: {error}") from error
    if not getattr(torch, device).is_available():
        raise WrongEnvironment(f"--device {device}: torch {torch.__version__} finds no such device on this machine")
    return getattr(torch, device).get_device_name(0)


@contextmanager
def simulated_host(kind: str, visible: str = "0,1,2,3,4,5,6,7") -> Iterator[list[int]]:
    """torch reports devices of `kind` and of no other. Yields the indices that are passed to `set_device`."""
    import torch

    chosen: list[int] = []

    def answers(name: str) -> dict[str, Any]:
        count = len(visible.split(",")) if name == kind else 0
        return {"is_available": lambda: bool(count), "device_count": lambda: count, "set_device": chosen.append}

    with ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(torch.cuda, **answers("cuda")))
        stack.enter_context(mock.patch.object(torch, "npu", types.SimpleNamespace(**answers("npu")), create=True))
        stack.enter_context(mock.patch.dict(os.environ))
        hide_devices()
        if kind in VISIBLE:
            os.environ[VISIBLE[kind]] = visible
        yield chosen


def ray_assigning(device_id: str) -> Any:
    """Ray's runtime context, in an actor that was given one accelerator."""
    return mock.Mock(get_accelerator_ids=lambda: {"GPU": [device_id], "NPU": [device_id]})
