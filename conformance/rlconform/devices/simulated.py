"""A simulated accelerator, `sim`. It computes on the CPU, and has a real one's habits.

It refuses mixed devices. As an NPU does, it warns of float64 and takes float32. As on CUDA, an index that is out of
range ends the use of the device in this process, and float32 convolutions are rounded to TF32 until that is turned off,
and products once it is turned on.
It rests on a private interface of torch, changes the whole process, and says nothing about any real device's numerics.
"""

import functools
import re
import types
import warnings
from contextlib import nullcontext
from typing import Any

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map

from rlconform.devices import precision

PASSES_BLAME = True

aten = torch.ops.aten
# Their indices, or their source, may lie on the host.
FROM_HOST = (aten.copy_, aten._to_copy, aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
# Which switch decides an operation's precision, and the places of its factors.
REDUCIBLE = {
    aten.mm: ("matmul", (0, 1)),
    aten.bmm: ("matmul", (0, 1)),
    aten.addmm: ("matmul", (1, 2)),
    aten.convolution: ("conv", (0, 1)),
    aten.convolution_backward: ("conv", (0, 1, 2)),
}
BAD_INDEX = re.compile(r"^(?!select\(\)).*(index|target).*out of (range|bounds)", re.IGNORECASE)
INDEX_TYPES = (torch.int32, torch.int64)
_failed_kernels: list[Any] = []


def _name() -> str:
    return torch._C._get_privateuse1_backend_name()


def _as_tf32(tensor: torch.Tensor) -> torch.Tensor:
    """Rounded to the first 10 of float32's 23 bits."""
    if tensor.dtype != torch.float32:
        return tensor
    return ((tensor.view(torch.int32) + 2**12) & -(2**13)).view(torch.float32)


def _launch(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A kernel checks only the indices that lie on the device."""
    if not _failed_kernels:
        try:
            return function(*args, **kwargs)
        except (IndexError, RuntimeError) as error:
            tensors = (leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor))
            if not (BAD_INDEX.search(str(error)) and any(tensor.dtype in INDEX_TYPES for tensor in tensors)):
                raise
            _failed_kernels.append(function)
    raise RuntimeError(f"sim error: device-side assert triggered in {_failed_kernels[0]}")


class SimTensor(torch.Tensor):
    host: torch.Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, host: torch.Tensor) -> "SimTensor":
        if host.dtype == torch.float64:
            warnings.warn("the sim device has no float64, and takes float32 in its place", stacklevel=1)
            host = host.float()
        layout = {"strides": host.stride(), "storage_offset": host.storage_offset(), "dtype": host.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, host.shape, device=torch.device(_name(), 0), **layout)  # type: ignore[arg-type]
        tensor.host = host
        return tensor

    def __repr__(self) -> str:  # type: ignore[override]
        return f"sim {self.host!r}"

    def tolist(self) -> Any:
        return self.host.tolist()

    def data_ptr(self) -> int:
        """With the storage, it is how a saver tells which weights are tied."""
        return self.host.data_ptr()

    def untyped_storage(self) -> Any:
        return self.host.untyped_storage()

    @classmethod
    def __torch_dispatch__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, packet = dict(kwargs or {}), function.overloadpacket
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        on_the_host = [tensor for tensor in tensors if not isinstance(tensor, SimTensor) and tensor.dim()]
        if on_the_host and (
            packet not in FROM_HOST or (packet is not aten.copy_ and not isinstance(args[0], SimTensor))
        ):
            raise RuntimeError(f"Expected all tensors to be on the same device, but {function} got sim:0 and cpu")
        to_host = torch.device(kwargs.get("device") or _name()).type == "cpu"
        plain_args, plain_kwargs = tree_map(
            lambda leaf: leaf.host if isinstance(leaf, SimTensor) else leaf, (args, kwargs)
        )
        if "device" in kwargs:
            plain_kwargs["device"] = torch.device("cpu")
        switch, factors = REDUCIBLE.get(packet, ("", ()))
        if switch and precision.current(_name())[switch] == "reduced":
            plain_args = [_as_tf32(value) if place in factors else value for place, value in enumerate(plain_args)]
        if packet is aten.histc:  # Accelerators take integers too.
            plain_args = [plain_args[0].float(), *plain_args[1:]]
        result = _launch(function, *plain_args, **plain_kwargs)
        if to_host or (packet is aten.copy_ and not isinstance(args[0], SimTensor)):
            return result
        wrapped = tree_map(lambda leaf: SimTensor(leaf) if isinstance(leaf, torch.Tensor) else leaf, result)
        return return_and_correct_aliasing(function, args, kwargs, wrapped)


def _create(function: Any, *args: Any, **kwargs: Any) -> SimTensor:
    return SimTensor(_launch(function, *args, **{**kwargs, "device": torch.device("cpu"), "pin_memory": False}))


def _copy_from(source: Any, target: Any, non_blocking: bool = False) -> Any:
    getattr(target, "host", target).copy_(getattr(source, "host", source))
    return target


@functools.cache
def install(name: str = "sim") -> Any:
    """Returns the registrations, which must stay alive."""
    from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

    answers = {
        "is_available": True,
        "is_initialized": True,
        "device_count": 1,
        "current_device": 0,
        "_is_in_bad_fork": False,
    }
    answers |= {"manual_seed_all": None, "set_rng_state": None, "set_device": None, "synchronize": None}  # type: ignore[dict-item]
    answers |= {"get_amp_supported_dtype": [torch.bfloat16], "get_rng_state": torch.zeros(1, dtype=torch.uint8)}  # type: ignore[dict-item]
    stream = types.SimpleNamespace(synchronize=lambda: None)  # Checkpoints are copied to the host on one.
    answers |= {"current_stream": stream, "stream": nullcontext()}  # type: ignore[dict-item]
    module = types.SimpleNamespace(**{name: lambda *_, answer=answer, **__: answer for name, answer in answers.items()})
    _setup_privateuseone_for_python_backend(rename=name, backend_module=module)
    torch.__future__.set_swap_module_params_on_conversion(True)  # On a real device, moving a model keeps its ties.
    library = torch.library.Library("aten", "IMPL")
    for function in (
        aten.empty.memory_format,
        aten.empty_strided.default,
        aten.arange.default,
        aten.arange.start,
        aten.arange.start_step,
        aten.eye.default,
    ):
        library.impl(function, functools.partial(_create, function), "PrivateUse1")
    library.impl("_copy_from", _copy_from, "PrivateUse1")
    # Autocast, for the operations that decide a model's precision.
    for function in (
        aten.linear.default,
        aten.scaled_dot_product_attention.default,
        aten.matmul.default,
        aten.conv1d.default,
    ):
        library.impl(function, functools.partial(_autocast, function), "AutocastPrivateUse1")
    fallback = torch.library.Library("_", "IMPL")
    fallback.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    return library, fallback


def _autocast(function: Any, *args: Any, **kwargs: Any) -> Any:
    dtype = torch.get_autocast_dtype(_name())
    floating = torch.is_floating_point
    args, kwargs = tree_map(lambda x: x.to(dtype) if isinstance(x, torch.Tensor) and floating(x) else x, (args, kwargs))
    with torch.autocast(_name(), enabled=False):
        return function(*args, **kwargs)
