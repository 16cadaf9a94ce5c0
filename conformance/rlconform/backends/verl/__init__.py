"""The adapter of every generation of verl, and of their forks. It finds what a checkout has by looking."""

from typing import Any

from rlconform.backends.verl.devices import Devices
from rlconform.backends.verl.maths import VerlMaths
from rlconform.backends.verl.recipes import Recipes
from rlconform.backends.verl.tokens import Tokens
from rlconform.backends.verl.training import VerlTraining


class VerlAdapter(Tokens, Devices, VerlMaths, VerlTraining, Recipes):
    name, package = "verl", "verl"
    stand_ins = (
        "Ray's actors and TransferQueue in one process",
        "a scripted sampler for the inference engine",
        "a CPU in the role of a CUDA device, unless --device names one",
        "sdpa for flash attention, and no autocast in float32 cases",
        "inert modules for inference engines and for imports that are not installed",
        "simulated hosts in the device area",
    )

    def offers(self) -> dict[str, Any]:
        return super().offers() | {"recipes": self.recipes()}
