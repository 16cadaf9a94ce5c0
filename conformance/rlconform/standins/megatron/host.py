"""What Megatron needs of CUDA beyond what a stack does: streams, a generator of random numbers, and tensor types."""

import os
import sys
import types
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist

from rlconform.standins import do_nothing
from rlconform.standins.hardware import CUDA
from rlconform.standins.megatron import PACKAGES

PASSES_BLAME = True


class _Stream:
    """Or an event. On a CPU, all work is done when its call returns."""

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    wait = wait_stream = wait_event = record = synchronize = do_nothing

    def record_event(self) -> "_Stream":
        return self


def _megatron_asks() -> bool:
    return sys._getframe(2).f_globals.get("__name__", "").partition(".")[0] in PACKAGES


def play_a_gpu() -> None:
    generator, tensor_type, all_to_all = torch.Generator(), torch.Tensor.type, dist.all_to_all_single

    move: Any = torch.Tensor.to
    gather = dist.all_gather

    def type_on_a_gpu(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        found: Any = tensor_type(tensor, *args, **kwargs)
        return found.replace("torch.", "torch.cuda.") if isinstance(found, str) and _megatron_asks() else found

    def to(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        """A move to the host copies. Offloading frees the original."""
        return move(tensor, *args, **kwargs | ({"copy": True} if args[:1] == ("cpu",) else {}))

    def all_to_all_single(
        output: Any, input: Any, output_split_sizes: Any = None, input_split_sizes: Any = None, **options: Any
    ) -> Any:
        """gloo takes the sizes only as lists."""
        sizes: Any = (
            None if each is None else list(map(int, each)) for each in (output_split_sizes, input_split_sizes)
        )
        return all_to_all(output, input, *sizes, **options)

    def all_gather(tensor_list: list[Any], tensor: Any, group: Any = None, **options: Any) -> Any:
        """Unlike gloo, NCCL takes parts of unequal sizes."""
        if len({part.numel() for part in tensor_list}) == 1:
            return gather(tensor_list, tensor, group=group, **options)
        tensor_list[dist.get_rank(group)].copy_(tensor)
        for rank, part in zip(dist.get_process_group_ranks(group), tensor_list, strict=True):
            dist.broadcast(part, rank, group)
        return None

    def reduce_scatter(output: Any, input_list: list[Any], group: Any = None) -> None:
        dist.all_reduce(whole := torch.cat(input_list), group=group)
        output.copy_(whole.split([len(part) for part in input_list])[dist.get_rank(group)])

    def set_state(state: Any, *_: Any, **__: Any) -> None:
        generator.set_state(state)

    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
    CUDA.install(torch.Tensor, type=type_on_a_gpu, to=to, record_stream=do_nothing)
    CUDA.install(dist, all_to_all_single=all_to_all_single, all_gather=all_gather, reduce_scatter=reduce_scatter)
    CUDA.install(torch.cuda.nvtx, range_push=do_nothing, range_pop=do_nothing)
    CUDA.install(torch.cuda, **dict.fromkeys(("Stream", "Event", "current_stream", "default_stream"), _Stream))
    CUDA.install(
        torch.cuda,
        # No redirection is active in a backward pass, so that Megatron gets the device itself.
        current_device=lambda: torch.device("cpu") if _megatron_asks() else 0,
        get_device_properties=lambda *_: types.SimpleNamespace(major=8, minor=0, total_memory=1 << 34),
        is_current_stream_capturing=lambda: False,
        stream=lambda *_: nullcontext(),
        manual_seed=generator.manual_seed,
        get_rng_state=lambda *_, **__: generator.get_state(),
        set_rng_state=set_state,
    )
    from megatron.core.tensor_parallel import random

    CUDA.install(random, _set_cuda_rng_state=set_state, _get_cuda_rng_state=torch.cuda.get_rng_state)
