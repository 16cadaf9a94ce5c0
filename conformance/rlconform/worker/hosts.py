"""Hosts that are only simulated."""

import os
import types
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

from rlconform.protocol.startup import ALL_VISIBLE
from rlconform.worker.isolation import hide_devices
from rlconform.worker.machine import VISIBLE, usable

PRESENT = 8


@contextmanager
def simulated_host(kind: str, visible: str = ALL_VISIBLE) -> Iterator[list[int]]:
    """It has eight devices of `kind`, and no other. Yields the indices that are passed to `set_device`."""
    import torch

    chosen: list[int] = []

    def answers(name: str) -> dict[str, Any]:
        count = len(usable(kind, visible, PRESENT)) if name == kind else 0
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
