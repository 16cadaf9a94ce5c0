"""Rules and their cases.

A rule is a function under `@rule` and any number of `@cases`. Its docstring's first paragraph states what must hold,
and the rest says why. It takes the parameters of its cases by name, and any of the fixtures `backend`, `oracle`,
`files`, `options` and `golden`.
"""

import functools
import inspect
import itertools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any, Literal, TypeVar, get_args

from rlconform.protocol.offers import Method, Offers
from rlconform.protocol.request import Settings
from rlconform.testing.options import Options

Level = Literal["must", "should"]
Harm = Literal["ruins", "biases", "misleads"]  # The run; what it learns; or only those who read of it.
# For a parameter of a case, the config key that takes its value, or a key with its value for some of the parameter's.
Keys = Mapping[str, str | tuple[str, Mapping[str, Any]]]
TRAINER: Keys = {"entrypoint": ("trainer.use_v1", {"v0": False, "v1": True})}
Check = TypeVar("Check", bound=Callable[..., None])


@dataclass
class Scope:
    """What the cases depend on: the flags, and the names that the backend offers, such as its estimators."""

    options: Options = field(default_factory=Options)
    offers: Offers = field(default_factory=Offers)
    trainer: str = ""  # The newest that the backend has.
    model: str = ""  # The newest vision model that it can load.

    def __post_init__(self) -> None:
        lacking = self.offers.get("lacks", ())
        self.trainer = self.trainer or ("v0" if "v1" in lacking else "v1")
        self.model = self.model or ("qwen2_5_vl" if "qwen3_5" in lacking else "qwen3_5")

    def with_any_defaults(self) -> list["Scope"]:
        """What another backend has in its quick tier, this one has in its full tier."""
        return [replace(self, trainer=t, model=m) for t in ("v1", "v0") for m in ("qwen3_5", "qwen2_5_vl")]


Axis = Iterable[str] | Callable[[Scope], Iterable[str]]
Grid = Callable[[Scope], Iterable[dict[str, str]]]


class Own(str):
    """A parameter that stands for a user's own checkpoint, template, script, estimator or loss."""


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

    @property
    def settings(self) -> Settings:
        return self.rule.settings_of({name: [value] for name, value in self.params.items()})

    def matches(self, glob: str) -> bool:
        """By its id, its rule's or its area's."""
        return any(fnmatchcase(name, glob) for name in (self.id, self.rule.id, self.rule.area))


@dataclass(frozen=True)
class Rule:
    id: str
    level: Level
    source: str
    check: Callable[..., None]
    harm: Harm | None = None
    keys: Keys = field(default_factory=dict, compare=False)
    methods: tuple[Method, ...] = ()
    given: Settings = field(default_factory=dict, compare=False)
    engines: tuple[str, ...] = ()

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

    def settings_of(self, params: Mapping[str, list[str]]) -> Settings:
        """The config that cases with these values stand for. A list is any of its values."""
        settings = dict(self.given)
        for name, key in {**TRAINER, **self.keys}.items():
            values = params.get(name, [])
            if isinstance(key, str) and values:
                settings[key] = values if len(values) > 1 else values[0]
            elif len(values) == 1 and not isinstance(key, str) and values[0] in key[1]:
                settings[key[0]] = key[1][values[0]]
        return settings

    def cases(self, scope: Scope) -> list[Case]:
        """Of both tiers. A case that both have belongs to the quick one."""
        found: dict[str, Case] = {}
        if scope.offers and not set(self.engines) <= set(scope.offers.get("engines", ())):
            return []
        grids, added = (
            getattr(self.check, "grids", [("quick", None, "", lambda _: [{}])]),
            scope.offers.get("added", ()),
        )
        for (tier, level, artificial, grid), each in itertools.product(grids, scope.with_any_defaults()):
            for given in grid(each):
                if "entrypoint" in scope.offers and given.get("entrypoint", "v0") != "v0":  # Those are verl's.
                    continue
                params = {key: Own(value) if value in added else value for key, value in given.items()}
                case = Case(self, params, tier if each == scope else "full", level or self.level, artificial)
                if case.tier == "quick" or case.id not in found:
                    found[case.id] = case
        return list(found.values())


RULES: dict[str, Rule] = {}


def check_declaration(id: str, level: str, harm: str | None, taken: Collection[str] = ()) -> None:
    if not re.fullmatch(r"[\w-]+\.[\w.-]+", id):
        raise ValueError(f"a rule's id is an area, a dot and a name, such as 'team.sign', and not {id!r}")
    if level not in get_args(Level):
        raise ValueError(f"the level of {id} is 'must' or 'should', and not {level!r}")
    if harm not in (None, *get_args(Harm)):
        raise ValueError(f"the harm of {id} is 'ruins', 'biases' or 'misleads', and not {harm!r}")
    if id in RULES or id in taken:
        raise ValueError(f"there is already a rule {id}")


def rule(
    id: str,
    *,
    source: str = "",
    level: Level = "must",
    harm: Harm | None = None,
    keys: Keys | None = None,
    given: Settings | None = None,
    methods: tuple[Method, ...] = (),
    engines: tuple[str, ...] = (),
) -> Callable[[Check], Check]:
    """`source` is where its truth comes from. `keys` are the config's that the parameters of its cases stand for.

    All of its cases have the `given` settings, and run on the real `engines`.
    It holds a stack to the usual formula of its `methods`, which a project may have changed on purpose.
    """
    check_declaration(id, level, harm)

    def register(check: Check) -> Check:
        RULES[id] = Rule(id, level, source, check, harm, keys or {}, methods, given or {}, engines)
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
