"""The precision of float32 products and convolutions. By default, GPUs and NPUs round a convolution's inputs."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

Precision = dict[str, str]  # For `matmul` and `conv`: "full", or "reduced" to TF32 or HF32.

FULL = {"matmul": "full", "conv": "full"}


def current(device: str) -> Precision:
    """`sim` obeys CUDA's switches."""
    torch = sys.modules["torch"]
    if device == "npu":
        reduced = {"matmul": torch.npu.matmul.allow_hf32, "conv": torch.npu.conv.allow_hf32}
    elif hasattr(torch.backends.cudnn, "conv"):  # Reading the older switches raises, once a stack has set these.
        switches = {"matmul": torch.backends.cuda.matmul, "conv": torch.backends.cudnn.conv}
        reduced = {name: switch.fp32_precision == "tf32" for name, switch in switches.items()}
    else:
        reduced = {"matmul": torch.backends.cuda.matmul.allow_tf32, "conv": torch.backends.cudnn.allow_tf32}
    return {name: "reduced" if value else "full" for name, value in reduced.items()}


def choose(device: str, precision: Precision) -> None:
    torch = sys.modules["torch"]
    matmul, conv = (precision[name] == "reduced" for name in ("matmul", "conv"))
    if device == "npu":
        torch.npu.matmul.allow_hf32, torch.npu.conv.allow_hf32 = matmul, conv
    else:
        torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = matmul, conv


class Switches:
    """Full precision, set once and before the stack is imported, so that a stack which reduces it is seen to."""

    def __init__(self, device: str) -> None:
        self.device, self.defaults = device, current(device)
        choose(device, FULL)
        os.environ["TRITON_F32_DEFAULT"] = "ieee"

    @contextmanager
    def for_dtype(self, dtype: str) -> Iterator[None]:
        """A case in a narrower type gets the device's defaults, as a real run does."""
        if dtype == "float32":
            yield
            return
        before = current(self.device)
        choose(self.device, self.defaults)
        try:
            yield
        finally:
            choose(self.device, before)
