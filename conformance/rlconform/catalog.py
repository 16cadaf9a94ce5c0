"""Rules, their cases, and the choice among them.

A rule is a function under `@rule` and one or more `@cases`. Its docstring's first paragraph states what must hold, and
the rest says why. It takes the parameters of its cases by name, and any fixture of `rlconform.plugin`.
"""

import importlib
import inspect
import itertools
import pkgutil
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any, Literal, TypeVar

from rlconform import rules as rules_package
from rlconform.errors import UsageError
from rlconform.options import Options

AREAS = ("config", "wiring", "family", "tokens", "data", "advantage", "loss", "update", "run", "recipe", "device")

Level = Literal["must", "should"]
Check = TypeVar("Check", bound=Callable[..., None])


@dataclass(frozen=True)
class Scope:
    """What the cases depend on: the flags, and the names that the backend offers, such as its estimators."""

    options: Options = field(default_factory=Options)
    offers: Mapping[str, Any] = field(default_factory=dict)


Axis = Iterable[str] | Callable[[Scope], Iterable[str]]
Grid = Callable[[Scope], Iterable[dict[str, str]]]


class Own(str):
    """A parameter that stands for a user's own checkpoint, template or script."""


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

    @property
    def id(self) -> str:
        """Safe in a shell without quotes."""
        return "/".join([self.rule.id, *(re.sub(r"[^\w.+=,/-]", "_", value) for value in self.params.values())])

    def entry(self) -> dict[str, Any]:
        """What a report says of it, before any outcome."""
        return {"id": self.id, "rule": self.rule.id, "level": self.level, "params": self.params}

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
        lacking = scope.offers.get("lacks", ())
        for tier, level, grid in getattr(self.check, "grids", [("quick", None, lambda _: [{}])]):
            for params in grid(scope):
                unneeded = any(isinstance(value, Spare) and value.usual not in lacking for value in params.values())
                case = Case(self, params, "full" if unneeded else tier, level or self.level)
                if case.tier == "quick" or case.id not in found:
                    found[case.id] = case
        return list(found.values())


_RULES: dict[str, Rule] = {}


def rule(id: str, *, source: str, level: Level = "must") -> Callable[[Check], Check]:
    def register(check: Check) -> Check:
        _RULES[id] = Rule(id, level, source, check)
        return check

    return register


def cases(
    grid: Grid | None = None, /, *, tier: str = "quick", held_to: Level | None = None, **axes: Axis
) -> Callable[[Check], Check]:
    """One case for each combination of the axes' values, after each set of parameters that `grid` yields.

    `held_to` is their level, where that is not the rule's: `should`, for input that no trainer produces.
    """

    def crossed(scope: Scope) -> Iterator[dict[str, str]]:
        values = [list(axis(scope) if callable(axis) else axis) for axis in axes.values()]
        for params in grid(scope) if grid else [{}]:
            for combination in itertools.product(*values):
                yield {**params, **dict(zip(axes, combination, strict=True))}

    def attach(check: Check) -> Check:
        vars(check).setdefault("grids", []).insert(0, (tier, held_to, crossed))
        return check

    return attach


def all_rules() -> list[Rule]:
    for module in pkgutil.walk_packages(rules_package.__path__, f"{rules_package.__name__}."):
        importlib.import_module(module.name)
    return sorted(_RULES.values(), key=lambda rule: (AREAS.index(rule.area), rule.check.__module__))


def all_cases(scope: Scope) -> list[Case]:
    return [case for rule in all_rules() for case in rule.cases(scope)]


def nearest(wrong: str, valid: Iterable[str]) -> str:
    """A sentence that offers the nearest valid name, if one is near."""
    return "".join(f" Did you mean {name!r}?" for name in get_close_matches(wrong, list(valid), n=1))


def matching_rules(globs: Sequence[str]) -> list[Rule]:
    """The rules that any glob matches. An area's name alone stands for all of its rules."""
    rules, chosen = all_rules(), set()
    for glob in globs:
        matched = {rule.id for rule in rules if fnmatchcase(rule.id, glob) or rule.area == glob}
        if not matched:
            hint = nearest(glob, [*_RULES, *(f"{area}.*" for area in AREAS)])
            raise UsageError(f"no rule matches {glob!r}.{hint} `rlconform rules` lists them.")
        chosen |= matched
    return [rule for rule in rules if rule.id in chosen]


def check_selection(options: Options) -> None:
    """Refuse what can be refused before the backend starts."""
    matching_rules(options.rule)
    for case_id in options.case:
        if (rule_id := case_id.partition("/")[0]) not in _RULES:
            raise UsageError(f"no case has the id {case_id!r}: there is no such rule.{nearest(rule_id, _RULES)}")


def select_cases(scope: Scope) -> list[Case]:
    return [case for case in cases_before_skipping(scope) if not any(map(case.matches, scope.options.skip))]


def check_skips(scope: Scope) -> None:
    everything = all_cases(scope)
    for glob in scope.options.skip:
        if not any(case.matches(glob) for case in everything) and not any(
            fnmatchcase(name, glob) for name in (*_RULES, *AREAS)
        ):
            hint = nearest(glob, [*_RULES, *AREAS, *(case.id for case in everything)])
            raise UsageError(f"--skip {glob}: no rule or case matches it.{hint}")


def cases_before_skipping(scope: Scope) -> list[Case]:
    """Those of the tier that `--rule` matches, and those that `--case` names, whatever their tier."""
    options = scope.options
    everything = all_cases(scope)
    ids = [case.id for case in everything]
    for case_id in options.case:
        if case_id not in ids:
            raise UsageError(f"no case has the id {case_id!r}.{nearest(case_id, ids)}")
    chosen = {rule.id for rule in matching_rules(options.rule or ([] if options.case else ["*"]))}
    selected = [
        case
        for case, case_id in zip(everything, ids, strict=True)
        if case_id in options.case or (case.rule.id in chosen and case.tier in ("quick", options.tier))
    ]
    own = [case for case in selected if any(isinstance(value, Own) for value in case.params.values())]
    return own if own and not options.rule and not options.case else selected
