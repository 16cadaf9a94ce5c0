"""The rules, in a folder for each area, with the inputs that only that area uses."""

import functools
import importlib
import pkgutil

from rlconform import laws
from rlconform.rules.of_laws import add_rules_of_the_laws
from rlconform.testing.catalog import RULES, Rule

AREAS = (
    "config",
    "wiring",
    "family",
    "tokens",
    "data",
    "advantage",
    "loss",
    "update",
    "reward",
    "rollout",
    "sync",
    "export",
    "metrics",
    "run",
    "law",
    "vllm",
    "megatron",
    "recipe",
    "device",
    "sweep",
)


@functools.cache
def import_ours() -> None:
    for name in dict.fromkeys([*laws.STAGES, *(module.name for module in pkgutil.iter_modules(laws.__path__))]):
        importlib.import_module(f"{laws.__name__}.{name}")
    for module in pkgutil.walk_packages(__path__, f"{__name__}."):
        importlib.import_module(module.name)


def all_rules() -> list[Rule]:
    """By area. The areas of a user's own rules come last."""
    import_ours()
    add_rules_of_the_laws()
    areas = list(dict.fromkeys([*AREAS, *(rule.area for rule in RULES.values())]))
    return sorted(RULES.values(), key=lambda rule: (areas.index(rule.area), rule.check.__module__))
