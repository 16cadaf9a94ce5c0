"""What a stack needs of a GPU host. It then takes the code path that its users run.

To the stack's own code the host has a CUDA device, and whatever it sends there goes to the CPU or the simulated device.
Libraries see the host as it is.
"""

import functools
import inspect
import os
import sys
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

from rlconform.standins import StandIn, do_nothing, tap
from rlconform.standins.imports import MODULES

PASSES_BLAME = True

CUDA = StandIn("CUDA", "the CPU or the simulated device plays it, with gloo for NCCL and no torch.compile")
FILE_STORE = StandIn("rendezvous", "process groups meet through a file")
NO_LOADERS = StandIn("no loader processes", "rows are filtered and loaded in this process")
SDPA = StandIn("sdpa", "in place of flash attention")
NO_AUTOCAST = StandIn("no autocast", "a float32 case computes in float32, whatever the stack asks for")
BOOKKEEPING = {
    "current_device": 0,
    "get_device_name": "CPU",
    "get_device_capability": (8, 0),
    "mem_get_info": (1, 1),
    "get_rng_state": torch.zeros(1, dtype=torch.uint8),
    **dict.fromkeys(("memory_allocated", "memory_reserved", "max_memory_allocated", "max_memory_reserved"), 0),
    **dict.fromkeys(("set_device", "synchronize", "empty_cache", "ipc_collect", "reset_peak_memory_stats")),
    **dict.fromkeys(("set_rng_state", "set_per_process_memory_fraction")),
}
TAKE_A_DEVICE = {"to": 1, "_parse_to": 0, "device": 0}  # The place of that argument.
_played_by: list[str] = []


def _is_cuda(device: Any) -> bool:
    return type(device) is int or (isinstance(device, str | torch.device) and str(device).startswith("cuda"))


class _Redirect(TorchFunctionMode):
    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        (device,), kwargs = _played_by, kwargs or {}
        name = getattr(function, "__name__", "")
        if name == "cuda":
            return args[0].to(device)
        if name == "pin_memory":
            return args[0]
        if name in TAKE_A_DEVICE and len(args) > (place := TAKE_A_DEVICE[name]) and _is_cuda(args[place]):
            args = (device,) if name == "device" else (*args[:place], device, *args[place + 1 :])
        if _is_cuda(kwargs.get("device")):
            kwargs = {**kwargs, "device": device}
        if kwargs.get("pin_memory"):
            kwargs = {**kwargs, "pin_memory": False}
        return function(*args, **kwargs)


def redirected() -> Any:
    """A context for each thread that runs the stack's code."""
    return _Redirect() if _played_by else nullcontext()


def _with_arguments(owner: Any, change: Any) -> Any:
    """A constructor for `owner`, whose named arguments `change` edits."""
    original = owner.__init__
    signature = inspect.signature(original)

    @functools.wraps(original)
    def construct(*args: Any, **kwargs: Any) -> None:
        call = signature.bind(*args, **kwargs)
        change(call.arguments)
        original(*call.args, **call.kwargs)

    return construct


def _gloo_as_nccl() -> None:
    def all_gather(tensor_list: list[Any], tensor: Any, *args: Any, **kwargs: Any) -> Any:
        """NCCL compares only the numbers of elements, and gloo the shapes."""
        if tensor.numel() == 1:
            tensor = tensor.reshape(tensor_list[dist.get_rank(kwargs.get("group"))].shape)
        return gather(tensor_list, tensor, *args, **kwargs)

    def reduce_scatter_tensor(output: Any, input: Any, op: Any = dist.ReduceOp.SUM, *args: Any, **kwargs: Any) -> Any:
        """NCCL averages when it is asked to. In older releases of torch, gloo sums."""
        if op == dist.ReduceOp.AVG:
            input, op = input / (input.numel() // output.numel()), dist.ReduceOp.SUM
        return scatter(output, input, op, *args, **kwargs)

    def all_reduce(tensor: Any, op: Any = dist.ReduceOp.SUM, group: Any = None, async_op: bool = False) -> Any:
        """Here those releases refuse to average."""
        if op == dist.ReduceOp.AVG:
            tensor.detach().div_(dist.get_world_size(group))
            op = dist.ReduceOp.SUM
        return reduce(tensor, op, group, async_op)

    gather, scatter, reduce = dist.all_gather, dist.reduce_scatter_tensor, dist.all_reduce
    CUDA.install(dist, all_gather=all_gather, all_reduce=all_reduce, reduce_scatter_tensor=reduce_scatter_tensor)


def play_cuda(device: str, packages: Collection[str]) -> None:
    """Before the stack is imported, since it keeps what it finds then."""
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import FullyShardedDataParallel

    def asked_by_the_stack() -> bool:
        return sys._getframe(1).f_globals.get("__name__", "").partition(".")[0] in packages

    def rename(arguments: dict[str, Any]) -> None:
        if arguments.get("device_type") == "cuda":
            arguments["device_type"] = device

    def keep_on_host(arguments: dict[str, Any]) -> None:
        arguments.update(device_id=torch.device("cpu"), sync_module_states=False)  # There is one rank to be in sync.

    _played_by[:] = [device]
    os.environ.update(TORCHDYNAMO_DISABLE="1", TORCH_COMPILE_DISABLE="1")
    answers: dict[str, Any] = {name: lambda *_, answer=answer, **__: answer for name, answer in BOOKKEEPING.items()}
    CUDA.install(torch.cuda, **answers, is_available=asked_by_the_stack, device_count=asked_by_the_stack)
    CUDA.install(torch.cuda.memory, _set_allocator_settings=do_nothing)
    for owner, change in ((torch.autocast, rename), (DeviceMesh, rename), (FullyShardedDataParallel, keep_on_host)):
        CUDA.install(owner, __init__=_with_arguments(owner, change))
    _gloo_as_nccl()
    redirected().__enter__()


def meet_through_a_file(device: str) -> None:
    """So that no process group listens on the network."""
    original = dist.init_process_group

    def init_process_group(backend: str | None = None, *_: Any, **__: Any) -> None:
        if not dist.is_initialized():
            size, rank = int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"])
            store = dist.FileStore(os.environ["RLCONFORM_STORE"], size) if size > 1 else dist.HashStore()
            original("gloo" if device in ("cpu", "sim") else backend, store=store, rank=rank, world_size=size)

    FILE_STORE.install(dist, init_process_group=init_process_group)


def filtering_in_this_process() -> Any:
    from datasets import Dataset

    original = Dataset.filter
    return NO_LOADERS.patch(Dataset, filter=lambda *args, **kwargs: original(*args, **kwargs | {"num_proc": None}))


@contextmanager
def training_hardware(dtype: str, kernels: bool = False) -> Iterator[None]:
    """Older generations fix flash attention, bfloat16 and eight loader processes in their code."""
    from torch.utils.data import DataLoader
    from transformers import PreTrainedModel
    from transformers.utils import is_flash_attn_2_available, is_torch_npu_available

    has_flash_attention = kernels and (is_flash_attn_2_available() or is_torch_npu_available())
    load = PreTrainedModel.from_pretrained.__func__

    def from_pretrained(cls: Any, *args: Any, **kwargs: Any) -> Any:
        asked = kwargs.get("attn_implementation") or getattr(kwargs.get("config"), "_attn_implementation", None)
        if str(asked).startswith("flash_attention") and not has_flash_attention:
            kwargs["attn_implementation"] = "sdpa"
        loaded = load(cls, *args, **kwargs)
        if str(asked).startswith("flash_attention") and "flash_attn" in MODULES:  # A stand-in, which loading refuses.
            loaded.config._attn_implementation = asked
        elif str(asked).startswith("flash_attention") and not has_flash_attention:
            SDPA.use()
        # The stack patches the model's classes, and in its own process no later run would meet that.
        for kind in {type(module) for module in loaded.modules()} if isinstance(loaded, PreTrainedModel) else ():
            if kind.__module__.startswith("transformers.models."):
                patches.enter_context(tap(kind, forward=kind.forward))
        return loaded

    def precision(arguments: dict[str, Any]) -> None:
        if dtype == "float32":
            NO_AUTOCAST.use()
            arguments["enabled"] = False

    with (
        ExitStack() as patches,
        tap(PreTrainedModel, from_pretrained=classmethod(from_pretrained)),
        NO_LOADERS.patch(DataLoader, num_workers=property(lambda _: 0, do_nothing), create=True),
        tap(torch.autocast, __init__=_with_arguments(torch.autocast, precision)),
    ):
        yield
