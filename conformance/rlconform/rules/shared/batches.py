"""Small batches for the maths rules: spelled-out ones of each class that training meets, and strategies for more."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from hypothesis import strategies as st

from rlconform.errors import Deviation
from rlconform.protocol import Unsupported
from rlconform.protocol.offers import Names
from rlconform.protocol.request import Rows
from rlconform.testing import Backend, Scope
from rlconform.testing.evidence import current_evidence

MODES = ("token-mean", "token-sum", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm")
WRONG_SHAPE = r"shape|size|dimension|length|rows"  # In the refusal of one.


def offered(kind: Names, standard: Iterable[str]) -> Callable[[Scope], list[str]]:
    """The standard names, whether or not the backend has them, and then its own."""
    return lambda scope: list(dict.fromkeys([*standard, *scope.offers.get(kind, ())]))


def spread(shapes: Sequence[str], rows: Sequence[Sequence[float]], masked: float = 0.0) -> Rows:
    """A shape such as `11001` has a 1 for each live token. Each row's values go to those, and the rest is `masked`."""
    width = max(1, *map(len, shapes))
    pairs = ((shape.ljust(width, "0"), iter(row)) for shape, row in zip(shapes, rows, strict=True))
    return [[next(values) if bit == "1" else masked for bit in shape] for shape, values in pairs]


def live(shapes: Sequence[str], padded: Rows) -> Rows:
    return [[row[t] for t, bit in enumerate(shape) if bit == "1"] for shape, row in zip(shapes, padded, strict=True)]


def mask_of(shapes: Sequence[str]) -> list[list[int]]:
    return [[int(bit) for bit in shape.ljust(max(1, *map(len, shapes)), "0")] for shape in shapes]


def finite(value: Any) -> bool:
    return all(map(finite, value)) if isinstance(value, list) else math.isfinite(value)


def require_signal(what: str, rows: Rows) -> None:
    """For the answer to an ordinary input. Any invariance would hold for a constant."""
    if len({value for row in rows for value in row}) < 2:
        raise Deviation(f"the {what} of an ordinary batch are all the same", "values that differ", rows)
    del current_evidence().requests[-1:]  # A failure shows the case's own input.


def options_of(backend: Backend, wanted: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `wanted` that the stack has. An adapter that does not say has them all."""
    has = backend.offers.get("options", wanted)
    return {key: value for key, value in wanted.items() if key in has}


def with_defaults(backend: Backend, options: Mapping[str, Any]) -> dict[str, Any]:
    """For an oracle. A stack's defaults are its own choice, and one without `clip_ratio_c` has no dual clip."""
    defaults = backend.offers.get("options")
    return {**({} if defaults is None else {"clip_ratio_c": 1e30, **defaults}), **backend.conventions, **options}


def require_observations(backend: Backend, shapes: Iterable[str]) -> None:
    if backend.has_trait("no observations") and any("0" in shape for shape in shapes):
        raise Unsupported("the stack has no mask for tool output in its responses")


def require_token_rewards(backend: Backend) -> None:
    if backend.has_trait("one reward a response"):
        raise Unsupported(
            "the stack takes one reward a response in a fixed order, so that it never sees a mask or an id"
        )


@dataclass(frozen=True)
class Response:
    """`score` is the reward of its last live token, and `dense` that of each other one."""

    group: Any
    score: float
    shape: str = "11"
    dense: float = 0.0
    salt: int = 0  # Varies its values and log-probabilities.

    @property
    def rewards(self) -> list[float]:
        count = self.shape.count("1")
        return [self.dense] * (count - 1) + [self.score] if count else []

    def series(self, step: int) -> list[float]:
        """Multiples of 1/8 in [-1, 1), exact in any dtype."""
        return [(step * (t + 1) + 3 * self.salt) % 16 / 8 - 1 for t in range(self.shape.count("1"))]


def salted(responses: Iterable[Response]) -> list[Response]:
    return [replace(response, salt=row) for row, response in enumerate(responses)]


def group(
    name: Any, scores: Sequence[float], shapes: Sequence[str] = ("111", "1", "11", "1111"), dense: float = 0.0
) -> Iterator[Response]:
    return (Response(name, score, shapes[row % len(shapes)], dense) for row, score in enumerate(scores))


# It keeps the variance of a generated batch away from zero, where whitening would magnify any rounding.
ANCHOR = list(group("anchor", [1.0, -0.5]))

INPUTS = {
    "ordinary": salted([*group("a", [1.0, 0.0, 0.5]), *group("b", [-1.0, 2.0, 0.0], ("1", "1111", "11"))]),
    "unequal-groups": salted(
        Response(name, score, "1" * (1 + row % 3))
        for row, (name, score) in enumerate(zip("abacbacc", [1.0, 0.5, 0.0, 2.0, -1.0, 1.0, 0.0, 0.5], strict=True))
    ),
    "groups-of-one": salted([Response("lone", 5.0), *ANCHOR, Response("other", -1.0, "1")]),
    "one-success": salted([*group("a", [0.0, 0.0]), Response("lone", 1.0)]),
    "equal-rewards": salted([*group("a", [10.1] * 7), *ANCHOR]),
    "large-rewards": salted([*group("a", [1000.0, 1001.0, 1003.5]), *group("b", [998.0, 1000.5])]),
    "empty-responses": salted([*group("a", [1.0, 0.0, 2.0], ("11", "", "1")), *group("b", [0.0, 0.0], [""]), *ANCHOR]),
    "two-tokens": salted([*group("a", [0.0, 1.0], ("", "1")), *group("b", [0.0, -0.5], ("", "1"))]),
    "observations": salted([*group("a", [1.0, 0.0, 0.5], ("10011", "1100", "10101"), 0.25), *ANCHOR]),
    "dense-rewards": salted([*group("a", [1.0, 1.5, 0.5], dense=-0.25), *group("b", [0.0, 2.0], dense=0.5)]),
    "bf16": salted(group("a", [100.0, 100.5, 101.0], ["11"])),
    "bf16-dense": salted(group("a", [100.0, 100.5, 101.0], ("11", "111", "1111"), 0.125)),
}

SCORES = st.integers(-4, 4).map(lambda halves: halves / 2)
SHAPES = {"observations": ["101", "1001", "110", "10101"], "empty-responses": ["", "1", "11"]}


def responses(kind: str = "ordinary") -> st.SearchStrategy[list[Response]]:
    """Generated batches of a class. Groups have two members or more, in any order."""
    shapes = st.sampled_from(SHAPES.get(kind, ["1", "11", "111", "1111"]))
    dense = st.sampled_from([0.0, -0.5, 1.0] if kind in ("dense-rewards", "observations") else [0.0])
    members = st.lists(st.tuples(SCORES, shapes, dense), min_size=2, max_size=4)

    def build(groups: list[list[tuple[float, str, float]]]) -> list[Response]:
        rows = [
            (place, Response(f"g{number}", *member))
            for number, found in enumerate(groups)
            for place, member in enumerate(found)
        ]
        ordered = sorted(rows, key=lambda row: row[0]) if kind == "unequal-groups" else rows
        return salted([*(response for _, response in ordered), *ANCHOR])

    return st.lists(members, min_size=1, max_size=2).map(build)
