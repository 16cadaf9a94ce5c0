"""Rules and their cases.

A rule is a function under `@rule` and any number of `@cases`. Its docstring's first paragraph states what must hold,
and the rest says why. It takes the parameters of its cases by name, and any of the fixtures `backend`, `oracle`,
`files`, `options` and `golden`.
"""

import functools
import inspect
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, Literal, TypeVar

from rlconform.protocol.offers import Offers
from rlconform.testing.options import Options

Level = Literal["must", "should"]
Check = TypeVar("Check", bound=Callable[..., None])


@dataclass(frozen=True)
class Scope:
    """What the cases depend on: the flags, and the names that the backend offers, such as its estimators."""

    options: Options = field(default_factory=Options)
    offers: Offers = field(default_factory=Offers)


Axis = Iterable[str] | Callable[[Scope], Iterable[str]]
Grid = Callable[[Scope], Iterable[dict[str, str]]]


class Own(str):
    """A parameter that stands for a user's own checkpoint, template, script, estimator or loss."""


class Spare(str):
    """A parameter whose cases are in the quick tier only for a backend that lacks what the usual cases need."""

    usual: str

    @classmethod
    def of(cls, value: str, *, usual: str) -> "Spare":
        spare = cls(value)
        spare.usual = usual
        return spare


@dataclass(frozen=True)
class Case:
    rule: "Rule"
    params: dict[str, str]
    tier: str
    level: Level
    artificial: str = ""  # Its input, if no stack's own pipeline produces that.

    @functools.cached_property
    def id(self) -> str:
        """Safe in a shell without quotes."""
        return "/".join([self.rule.id, *(re.sub(r"[^\w.+=,/-]", "_", str(value)) for value in self.params.values())])

    @property
    def own(self) -> str:
        """The name of the user's file that it is about, if any."""
        return next((value for value in self.params.values() if isinstance(value, Own)), "")

    def entry(self) -> dict[str, Any]:
        """What a report says of it, before any outcome."""
        entry = {"id": self.id, "rule": self.rule.id, "level": self.level, "params": self.params}
        return entry | {"artificial": self.artificial} if self.artificial else entry

    def matches(self, glob: str) -> bool:
        """By its id, its rule's or its area's."""
        return any(fnmatchcase(name, glob) for name in (self.id, self.rule.id, self.rule.area))


@dataclass(frozen=True)
class Rule:
    id: str
    level: Level
    source: str
    check: Callable[..., None]

    @property
    def area(self) -> str:
        return self.id.partition(".")[0]

    @property
    def statement(self) -> str:
        return self._paragraphs()[0]

    @property
    def why(self) -> str:
        return " ".join(self._paragraphs()[1:])

    def _paragraphs(self) -> list[str]:
        return [" ".join(paragraph.split()) for paragraph in (inspect.getdoc(self.check) or "").split("\n\n")]

    def cases(self, scope: Scope) -> list[Case]:
        """Of both tiers. A case that both have belongs to the quick one."""
        found: dict[str, Case] = {}
        lacking, added = scope.offers.get("lacks", ()), scope.offers.get("added", ())
        for tier, level, artificial, grid in getattr(self.check, "grids", [("quick", None, "", lambda _: [{}])]):
            for given in grid(scope):
                params = {key: Own(value) if value in added else value for key, value in given.items()}
                unneeded = any(isinstance(value, Spare) and value.usual not in lacking for value in params.values())
                case = Case(self, params, "full" if unneeded else tier, level or self.level, artificial)
                if case.tier == "quick" or case.id not in found:
                    found[case.id] = case
        return list(found.values())


RULES: dict[str, Rule] = {}


def rule(id: str, *, source: str = "", level: Level = "must") -> Callable[[Check], Check]:
    """`source` is where its truth comes from."""
    if not re.fullmatch(r"[\w-]+\.[\w.-]+", id):
        raise ValueError(f"a rule's id is an area, a dot and a name, such as 'team.sign', and not {id!r}")
    if level not in ("must", "should"):
        raise ValueError(f"the level of {id} is 'must' or 'should', and not {level!r}")
    if id in RULES:
        raise ValueError(f"there is already a rule {id}")

    def register(check: Check) -> Check:
        RULES[id] = Rule(id, level, source, check)
        return check

    return register


def cases(
    grid: Grid | None = None,
    /,
    *,
    tier: str = "quick",
    held_to: Level | None = None,
    artificial: str = "",
    **axes: Axis,
) -> Callable[[Check], Check]:
    """One case for each combination of the axes' values, after each set of parameters that `grid` yields.

    `held_to` is their level, where that is not the rule's. `artificial` names their input if no stack's own pipeline
    produces it. They are then a `should`, and say why.
    """

    def crossed(scope: Scope) -> Iterator[dict[str, str]]:
        values = [list(axis(scope) if callable(axis) else axis) for axis in axes.values()]
        for params in grid(scope) if grid else [{}]:
            for combination in itertools.product(*values):
                yield {**params, **dict(zip(axes, combination, strict=True))}

    def attach(check: Check) -> Check:
        vars(check).setdefault("grids", []).insert(0, (tier, "should" if artificial else held_to, artificial, crossed))
        return check

    return attach
