"""The adapter of rlref, our reference implementation."""

import importlib.util
import sys

from rlconform.backends.reference.commands import ReferenceCommands
from rlconform.backends.reference.devices import Devices
from rlconform.backends.reference.entrypoints import ReferenceCheckout, ReferenceStartup
from rlconform.backends.reference.jobs import ReferenceJobs
from rlconform.backends.reference.maths import ReferenceMaths
from rlconform.backends.reference.tokens import Tokens
from rlconform.backends.verl_like import VerlLike, answered_by
from rlconform.backends.verl_like.configs import Configs
from rlconform.protocol.conventions import USUAL
from rlconform.protocol.offers import Description, Offers
from rlconform.resources import DATA, IN_CHECKOUT, PACKAGE
from rlconform.standins import vllm
from rlconform.standins.isolation import hide_packages
from rlconform.standins.speedups import load_a_model


class ReferenceAdapter(VerlLike):
    name, package = "reference", "rlref"
    rearrange = answered_by("_training.rearrange")

    def offers(self) -> Offers:
        recipes = self._scripts.recipes()
        own: Offers = {"recipes": recipes, "pinned_recipes": list(recipes), "conventions": USUAL}
        return self._maths.offers() | self._training.job_offers() | own | {"traits": ["suppresses placeholders"]}

    def warm_up(self) -> None:
        for module in ("main_ppo", "main_sft", "training.ppo"):
            importlib.import_module(f"rlref.{module}")
        load_a_model()

    def describe(self) -> Description:
        if "vllm" in self.engines:
            vllm.prepare(self.device)
            importlib.import_module("vllm.entrypoints.llm")
        else:
            hide_packages(["vllm"])
        return super().describe()

    def __init__(self, device: str = "cpu", source: str | None = None) -> None:
        super().__init__(device, source)
        self._stack = stack = ReferenceCheckout(self)
        self._configs, self._startup, self._devices = Configs(stack), ReferenceStartup(stack), Devices(stack)
        self._tokens, self._maths = Tokens(stack), ReferenceMaths(self._startup)
        self._training, self._scripts = ReferenceJobs(stack), ReferenceCommands(stack)
        if importlib.util.find_spec("rlref") is None:  # An interpreter with torch can run the copy that ships with us.
            shipped = (DATA / "reference" if IN_CHECKOUT else PACKAGE.parent) / "rlref"
            spec = importlib.util.spec_from_file_location("rlref", shipped / "__init__.py")
            assert spec
            assert spec.loader
            sys.modules["rlref"] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules["rlref"])
        try:
            importlib.import_module("rlref.config")
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError(f"{error}, which comes with rlconform's `reference` extra") from error
