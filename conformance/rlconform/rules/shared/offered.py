"""Cases for what only some stacks have. An adapter that does not say gets the usual ones, and may not support them."""

from collections.abc import Callable, Iterable

from rlconform.protocol.conventions import Conventions
from rlconform.protocol.offers import Feature, Names
from rlconform.testing import Scope
from rlconform.testing.catalog import Grid

BOTH = ("v0", "v1")


def default_trainer(scope: Scope) -> list[str]:
    return [scope.trainer]


def without_v1(scope: Scope) -> list[str]:
    """For the further cases that a stack gets whose only trainer is v0."""
    return ["v0"] if scope.trainer == "v0" else []


def with_older(names: Iterable[str], *older: str) -> Callable[[Scope], list[str]]:
    """`names`. Those with Qwen2 in them, and `older`, are only for a stack that cannot load Qwen3.5."""
    every = [*names, *older]
    return lambda scope: [n for n in every if scope.model != "qwen3_5" or not (n in older or "qwen2" in n)]


def registered(kind: Names, *usual: str) -> Callable[[Scope], list[str]]:
    """Each name that the stack has."""
    return lambda scope: list(scope.offers.get(kind, usual))


def those_registered(kind: Names, names: Iterable[str]) -> Callable[[Scope], list[str]]:
    """Those of `names` that the stack has."""
    return lambda scope: [name for name in names if name in scope.offers.get(kind, [name])]


def with_feature(feature: Feature) -> Grid:
    """An adapter must name it: one that does not know the feature's fields may take them, and drop them."""
    return lambda scope: [{}] if not scope.offers or feature in scope.offers.get("features", ()) else []


def declared(scope: Scope) -> Conventions:
    return scope.offers.get("conventions", {})
