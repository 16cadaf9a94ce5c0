"""Cases for what only some stacks have. An adapter that does not say gets the usual ones, and may not support them."""

from collections.abc import Callable, Iterable

from rlconform.protocol.conventions import Conventions
from rlconform.protocol.offers import Feature, Names
from rlconform.rules.wiring.parts import V0_WITHOUT_V1
from rlconform.testing import Scope
from rlconform.testing.catalog import Grid

NEWEST = ("v1", V0_WITHOUT_V1)  # Of the entrypoints.
BOTH = ("v0", "v1")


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
