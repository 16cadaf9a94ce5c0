"""The reference's adapter, which behaves on an accelerator as TROUBLE says."""

import importlib.util
import os
import re
import sys
from contextlib import nullcontext, suppress

import torch

from rlconform.backends import Unsupported, stack_call
from rlconform.backends.reference import ReferenceAdapter

TROUBLE = os.environ.get("TROUBLE", "")

if TROUBLE == "tf32":
    torch.backends.cudnn.allow_tf32 = True

if TROUBLE == "grouped_mm":  # As a stack that leaves the choice to transformers.
    importlib.import_module("rlref.training.engine").has_grouped_mm = lambda _: True


class OnADevice(ReferenceAdapter):
    def kl(self, **request):
        if TROUBLE == "unsupported":
            raise Unsupported("no KL on this device")
        if "bad index" in TROUBLE and request["name"] == "k1":
            answer = {key: value.cpu() for key, value in super().kl(**request).items()}
            with stack_call(), suppress(RuntimeError) if "swallowed" in TROUBLE else nullcontext():
                self._maths.tensor([0.0]).index_add_(0, self._maths.tensor([-1.0]).long(), self._maths.tensor([1.0]))
            return answer
        return super().kl(**request)

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        if TROUBLE == "host":
            self._stack.device = "cpu"

    def from_logits(self, **request):
        """With `fla` in sight, it takes a kernel that is wrong."""
        if TROUBLE == "looks":
            seen = [name for name in [*os.environ, *vars(sys.modules["torch_npu"])] if re.search("NOSET|entropy", name)]
            raise Unsupported(f"it sees {['the Hub'] * (os.environ.get('USE_HUB_KERNELS') != 'NO') + seen}")
        answer = super().from_logits(**request)
        return answer | {"values": answer["values"] + 1} if importlib.util.find_spec("fla") else answer

    def update(self, **request):
        """Two ranks get as far as their process group, which the simulated device cannot join."""
        if "RLCONFORM_RANK" in os.environ:

            def note(backend, rank, store, **_):
                with open(os.environ["RANKS_FILE"], "a") as file:  # noqa: PTH123
                    print(rank, os.environ["ASCEND_RT_VISIBLE_DEVICES"], backend, file=file)
                store.set(str(rank), "")
                store.wait(["0", "1"])
                raise Unsupported("no collectives")

            torch.distributed.init_process_group = note
        return super().update(**request)
