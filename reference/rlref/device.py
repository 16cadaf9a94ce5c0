"""Which device a run uses, and how its ranks talk to each other."""

import importlib.util
import os
import re
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from rlref.errors import ConfigError, UsageError, first_line, suggest

T = TypeVar("T")


@dataclass(frozen=True)
class Platform:
    collectives: str
    ray_resource: str
    visible_devices: str | None = None


PLATFORMS = {
    "cuda": Platform("nccl", "GPU", "CUDA_VISIBLE_DEVICES"),
    "npu": Platform("hccl", "NPU", "ASCEND_RT_VISIBLE_DEVICES"),
    "cpu": Platform("gloo", "CPU"),
}


def device_count(name: str) -> int:
    if name == "npu" and not hasattr(torch, "npu") and importlib.util.find_spec("torch_npu"):
        try:
            importlib.import_module("torch_npu")  # It adds `torch.npu`.
        except (ImportError, OSError, RuntimeError) as error:
            problem = f"torch-npu does not load ({first_line(error)})."
            raise ConfigError("trainer.device", f"{problem} Set up CANN.") from error
    module = getattr(torch, name, None)
    return module.device_count() if module and hasattr(module, "device_count") and module.is_available() else 0


def resolve_device(name: str | None) -> str:
    """The one that is asked for, never another in its place. If none is, the first that is there."""
    if name in (None, "npu") and not device_count("npu") and hasattr(torch, "npu"):
        ids = [int(number) for number in re.findall(r"\d+", os.environ.get("ASCEND_RT_VISIBLE_DEVICES", ""))]
        if ids != sorted(set(ids)):
            raise UsageError(f"CANN finds no device unless ASCEND_RT_VISIBLE_DEVICES is ascending. Sort {ids}.")
    if name is None:
        return next(name for name in PLATFORMS if device_count(name))
    if not device_count(name):
        fix = "Leave the key unset to use what is there." if name in PLATFORMS else suggest(name, PLATFORMS)
        raise ConfigError("trainer.device", f"this machine has no {name} device that torch can use. {fix}")
    return name


def logical_index(name: str, physical_id: str) -> int:
    """torch counts the visible devices from 0, whatever their ids. Ray may or may not have narrowed the list."""
    visible = os.environ.get(PLATFORMS[name].visible_devices or "")
    return [entry.strip() for entry in visible.split(",")].index(physical_id) if visible else int(physical_id)


def has_grouped_mm(device: torch.device) -> bool:
    """transformers gives it an MoE's experts without asking, on any device but a CPU or a GPU."""
    try:
        rows, weights = torch.ones(16, 16, device=device), torch.ones(1, 16, 16, device=device)
        torch._grouped_mm(rows, weights, torch.tensor([16], dtype=torch.int32).to(device))
    except (AttributeError, RuntimeError):
        return False
    return True


@dataclass(frozen=True)
class Ranks:
    """This process among those that run the same loop. Alone, each collective does nothing."""

    device: torch.device
    rank: int = 0
    size: int = 1

    @classmethod
    def current(cls, device_name: str | None) -> "Ranks":
        name = resolve_device(device_name)
        device = torch.device(name) if name == "cpu" else torch.device(name, getattr(torch, name).current_device())
        return cls(device, dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else cls(device)

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`. It also serves as a barrier."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def gradient_excess(self) -> float:
        """In older releases of torch, gloo sums the ranks' gradients where FSDP asks it to average them."""
        average = torch.ones(1)
        if self.size > 1 and self.device.type == "cpu":
            dist.reduce_scatter_tensor(average, torch.ones(self.size), dist.ReduceOp.AVG)
        return average.item()

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor
