"""The adapter of verl 0.7.1 and later, and of their forks. It finds what a release has by trying."""

from typing import Any

from rlconform.backends.verl.maths import VerlMaths
from rlconform.backends.verl.tokens import Tokens
from rlconform.backends.verl.training import VerlTraining


class VerlAdapter(Tokens, VerlMaths, VerlTraining):
    name, package = "verl", "verl"
    stand_ins = (
        "Ray's actors and TransferQueue in one process",
        "a scripted sampler for the inference servers",
        "a CPU in the role of the accelerator, unless --device names one",
        "simulated hosts in the device area",
    )

    def offers(self) -> dict[str, Any]:
        return super().offers() | {"recipes": self.recipes()}
