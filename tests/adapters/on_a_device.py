"""The reference's adapter, which behaves on an accelerator as TROUBLE says."""

import importlib.util
import os

import torch

from rlconform.backends import Unsupported
from rlconform.backends.reference import ReferenceAdapter

TROUBLE = os.environ.get("TROUBLE")

if TROUBLE == "tf32":
    torch.backends.cudnn.allow_tf32 = True


class OnADevice(ReferenceAdapter):
    def kl(self, **request):
        if TROUBLE == "unsupported":
            raise Unsupported("no KL on this device")
        return super().kl(**request)

    def tensor(self, *args, **kwargs):
        self.device = "cpu" if TROUBLE == "host" else self.device
        return super().tensor(*args, **kwargs)

    def from_logits(self, **request):
        """With `fla` in sight, it takes a kernel that is wrong."""
        answer = super().from_logits(**request)
        return answer | {"values": answer["values"] + 1} if importlib.util.find_spec("fla") else answer

    def one_update(self, *args):
        """Two ranks get as far as their process group, which the simulated device cannot join."""
        if "RLCONFORM_RANK" in os.environ:

            def note(backend, rank, store, **_):
                with open(os.environ["RANKS_FILE"], "a") as file:  # noqa: PTH123
                    print(rank, os.environ["ASCEND_RT_VISIBLE_DEVICES"], backend, file=file)
                store.set(str(rank), "")
                store.wait(["0", "1"])
                raise Unsupported("no collectives")

            torch.distributed.init_process_group = note
        return super().one_update(*args)
