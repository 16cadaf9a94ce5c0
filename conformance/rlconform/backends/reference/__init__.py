"""The adapter of rlref, our reference implementation."""

import importlib.util
import sys

from rlconform.backends.reference.commands import ReferenceCommands
from rlconform.backends.reference.jobs import ReferenceJobs
from rlconform.backends.reference.maths import ReferenceMaths
from rlconform.backends.reference.tokens import Tokens
from rlconform.backends.verl_like.speedups import CACHED_CONFIGS
from rlconform.protocol.conventions import USUAL
from rlconform.protocol.offers import Offers
from rlconform.resources import DATA, IN_CHECKOUT, PACKAGE


class ReferenceAdapter(Tokens, ReferenceMaths, ReferenceJobs, ReferenceCommands):
    name, package = "reference", "rlref"
    stand_ins = (
        "a scripted sampler, scripted tools, and datasets that record what they are given",
        "the request's values in place of those that a step computed, and no checkpoint after a single update",
        "no shared prompts in the padded layout",
        "simulated hosts, and a mock of Ray, in the device area",
        CACHED_CONFIGS,
    )

    def offers(self) -> Offers:
        recipes = self.recipes()
        return (
            super().offers()
            | self.job_offers()
            | {
                "recipes": recipes,
                "pinned_recipes": list(recipes),
                "traits": ["suppresses placeholders"],
                "conventions": USUAL,
            }
        )

    def __init__(self, device: str = "cpu", source: str | None = None) -> None:
        super().__init__(device, source)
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
