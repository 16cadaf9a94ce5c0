"""Hosts that are only simulated."""

import os
import types
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from rlconform.devices.machine import VISIBLE, usable
from rlconform.protocol.startup import ALL_VISIBLE
from rlconform.standins import StandIn
from rlconform.standins.isolation import hide_devices

HOST = StandIn("simulated host", "eight devices that only answer questions, and a mock of Ray")
PRESENT = 8


@contextmanager
def simulated_host(kind: str, visible: str = ALL_VISIBLE) -> Iterator[list[int]]:
    """It has eight devices of `kind`, and no other. Yields the indices that are passed to `set_device`."""
    import torch

    chosen: list[int] = []

    def answers(name: str) -> dict[str, Any]:
        count = len(usable(kind, visible, PRESENT)) if name == kind else 0
        return {"is_available": lambda: bool(count), "device_count": lambda: count, "set_device": chosen.append}

    with (
        HOST.patch(torch.cuda, **answers("cuda")),
        HOST.patch(torch, npu=types.SimpleNamespace(**answers("npu")), create=True),
        HOST.patch_items(os.environ, {}),
    ):
        hide_devices()
        if kind in VISIBLE:
            os.environ[VISIBLE[kind]] = visible
        yield chosen


def ray_assigning(device_id: str) -> Any:
    """Ray's runtime context, in an actor that was given one accelerator."""
    return mock.Mock(get_accelerator_ids=lambda: {"GPU": [device_id], "NPU": [device_id]})
