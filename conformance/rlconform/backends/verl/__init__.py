"""The adapter of every generation of verl, and of their forks. It finds what a checkout has by looking."""

from rlconform.backends.verl.containers import Containers
from rlconform.backends.verl.devices import Devices
from rlconform.backends.verl.engines import Engines
from rlconform.backends.verl.jobs import VerlJobs
from rlconform.backends.verl.maths import VerlMaths
from rlconform.backends.verl.recipes import Recipes
from rlconform.backends.verl_like.speedups import CACHED_CONFIGS
from rlconform.protocol.offers import Offers


class VerlAdapter(Devices, VerlMaths, VerlJobs, Recipes, Containers, Engines):
    name, package = "verl", "verl"
    stand_ins = (
        "Ray's actors and TransferQueue in one process, with no loader processes and no garbage collection",
        "a scripted sampler for the inference engine, which gets weights only in the sync area, and scripted tools",
        "the request's values in place of those that a step computed, and no checkpoint after a single update",
        "a CPU in the role of a CUDA device, unless --device names one, and simulated hosts in the device area",
        "sdpa for flash attention, plain torch for its padding helpers and no torch.compile, except in kernel cases",
        "no autocast in float32 cases, and no patches for an NPU except in kernel cases",
        "datasets that record what they are given",
        "a scripted teacher, and modules for inference engines that only record their arguments",
        "inert modules for imports that are not installed",
        CACHED_CONFIGS,
    )

    def offers(self) -> Offers:
        return super().offers() | {"recipes": self.recipes()}
