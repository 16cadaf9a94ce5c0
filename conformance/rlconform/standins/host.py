"""Stand-ins for a GPU host and its cluster, under which a stack runs in this process."""

import os
from collections.abc import Collection
from typing import Any

from rlconform.protocol import NotAdapted
from rlconform.standins.actors import RAY

ONE_RANK = {"WORLD_SIZE": "1", "RANK": "0", "LOCAL_RANK": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
ONE_RANK["RAY_LOCAL_WORLD_SIZE"] = "1"


def _never_start_ray(*args: Any, **kwargs: Any) -> None:
    raise NotAdapted("the stack calls ray.init, and the adapter never starts Ray")


def take_rank(device: str) -> None:
    """The variables that a launcher sets."""
    from rlconform.standins import hardware

    os.environ.update({key: os.environ.get(f"RLCONFORM_{key}", value) for key, value in ONE_RANK.items()})
    hardware.meet_through_a_file(device)


def stand_in_for_the_host(
    device: str, package: str, packages: Collection[str] = (), engines: Collection[str] = ()
) -> None:
    """Before the stack is imported. `packages` are those of a project around it, and `engines` are not hidden."""
    import ray

    from rlconform.standins import flash_attn, hardware, megatron, torch_npu, vllm
    from rlconform.standins.imports import stand_in_for_packages

    RAY.install(ray, init=_never_start_ray)  # That would query cloud metadata addresses.
    take_rank(device)
    if "vllm" in engines:
        vllm.prepare(device)
    need_a_gpu = {package, *packages, *(megatron.PACKAGES if "megatron" in engines else ())}
    stand_in_for_packages(package, need_a_gpu, engines)
    if device in ("cpu", "sim"):
        hardware.play_cuda(device, need_a_gpu)
        if "megatron" in engines:
            megatron.play_on_the_cpu()
        if "flash_attn" in engines:
            flash_attn.play_on_the_cpu(need_a_gpu)
        if "torch_npu" in engines:
            torch_npu.play_on_the_cpu()
