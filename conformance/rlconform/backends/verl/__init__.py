"""The adapter of every generation of verl, and of their forks. It finds what a checkout has by looking."""

import sys
import types
from collections.abc import Mapping
from typing import Any, ClassVar

from rlconform.backends.verl.checkout import VerlCheckout
from rlconform.backends.verl.containers import Containers
from rlconform.backends.verl.devices import Devices
from rlconform.backends.verl.engines import Engines
from rlconform.backends.verl.entrypoints import Entrypoints, VerlConfigs
from rlconform.backends.verl.jobs import VerlJobs
from rlconform.backends.verl.maths import NEEDS, VerlMaths
from rlconform.backends.verl.offers import Survey
from rlconform.backends.verl.recipes import Recipes
from rlconform.backends.verl.steps import Steps
from rlconform.backends.verl.tokens import Tokens
from rlconform.backends.verl_like import VerlLike, answered_by
from rlconform.protocol.offers import Description, Offers
from rlconform.protocol.request import Settings
from rlconform.standins import StandIn, do_nothing
from rlconform.standins.host import stand_in_for_the_host

NPU_PATCHES = "verl.models.transformers.npu_patch"
NO_NPU_PATCHES = StandIn("no NPU patches", "verl puts no fused kernels into the models, except in kernel cases")


class VerlAdapter(VerlLike):
    name, package = "verl", "verl"
    renamed: ClassVar[Mapping[str, str]] = {}  # Upstream's name of a class, function or module, and the fork's.
    overrides: ClassVar[Mapping[str, Any]] = {}  # Config keys without which the fork does not run.

    call_engine = answered_by("_engines.call_engine")
    rearrange = answered_by("_containers.rearrange")

    def __init__(self, device: str = "cpu", source: str | None = None) -> None:
        super().__init__(device, source)
        self._stack = VerlCheckout(self)
        self._startup = startup = Entrypoints(self._stack)
        self._configs, self._devices, self._scripts = VerlConfigs(startup), Devices(startup), Recipes(startup)
        self._tokens, self._engines, self._containers = Tokens(startup), Engines(startup), Containers(self._stack)
        self._maths, self._training = VerlMaths(Steps(startup)), VerlJobs(Steps(startup))

    def needs_of(self, name: str) -> Settings:
        return self._stack.optional_keys("v0", NEEDS.get(name, {}))

    def offers(self) -> Offers:
        return Survey(self._maths).offers() | {"recipes": self._scripts.recipes()}

    def describe(self) -> Description:
        self._stack.folder  # noqa: B018 - Without verl, that is the error to give.
        stand_in_for_the_host(self.device, self.package)
        if self.device == "npu" and not self._stack.sees_kernels:
            sys.modules[NPU_PATCHES] = types.ModuleType(NPU_PATCHES)
            NO_NPU_PATCHES.install(sys.modules[NPU_PATCHES], apply_npu_patches=do_nothing)
        description = super().describe()
        if not self._stack.is_base:
            self._stack.check_hooks()
        if "lacks" not in description["offers"].get("unreachable", {}):  # Which is read off them.
            can = self._stack.can
            description["capabilities"] = vars(can) | {"engine": can.engine.name}
        return description
