"""Lets verl take a CPU, or the simulated device, for its accelerator. This supplies hardware only."""

import os
from typing import Any
from unittest import mock

from rlconform.backends.intercept import find


class _DeviceModule:
    """`torch.cpu`, with the bookkeeping of `torch.cuda` that it lacks."""

    def __getattr__(self, name: str) -> Any:
        import torch

        answers = {
            "mem_get_info": (1, 1),
            "get_device_name": "CPU",
            "get_rng_state": torch.get_rng_state(),
            "is_available": True,
        }
        return lambda *args, **kwargs: answers.get(name, 0)


def platform_plugins() -> Any:
    return find(
        "platform plugins, without which its engine needs a real accelerator", "verl.plugin.platform.platform_manager"
    )


def use_device(device: str) -> None:
    import torch
    import torch.distributed as dist

    members = {"device_name": device, "device_module": property(lambda _: _DeviceModule()), "vendor_name": "none"}
    answers = {"current_device": device, "communication_backend_name": "gloo", "device_count": 1, "is_available": True}
    quiet = dict.fromkeys(
        ("set_device", "synchronize", "manual_seed", "manual_seed_all", "set_allocator_settings", "empty_cache")
    )
    methods = {name: (lambda *args, answer=answer, **kwargs: answer) for name, answer in {**quiet, **answers}.items()}
    platforms = platform_plugins()
    platforms.set_platform(type("Host", (platforms.PlatformRegistry.get("nvidia"),), {**members, **methods})())
    os.environ.update(VERL_ENGINE_DEVICE="cuda", VERL_ENGINE_VENDOR="nvidia")
    original = dist.init_process_group

    def init_process_group(*_: Any, **__: Any) -> None:
        """Through a file, so that nothing listens on the network."""
        if not dist.is_initialized():
            size, rank = int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"])
            store = dist.FileStore(os.environ["RLCONFORM_STORE"], size) if size > 1 else dist.HashStore()
            original("gloo", store=store, rank=rank, world_size=size)

    mock.patch.object(dist, "init_process_group", init_process_group).start()
    mock.patch.object(torch.Tensor, "pin_memory", lambda tensor, *_: tensor).start()
