"""Config sections: dataclasses that check themselves, so that every route into them gives the same result."""

import dataclasses
import math
import os
import types
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, Literal, Union, cast, get_args, get_origin, get_type_hints

from hydra.utils import get_object
from omegaconf import DictConfig, OmegaConf

from rlref.errors import ConfigError, suggest


@dataclass(frozen=True)
class Between:
    """Annotates a number with its closed range."""

    low: float
    high: float = math.inf


Count = Annotated[int, Between(1)]
NonNegative = Annotated[float, Between(0)]
Positive = Annotated[float, Between(1e-12)]
Fraction = Annotated[float, Between(0, 1)]

_WORDS = {bool: "true or false", int: "a whole number", float: "a finite number", str: "text", type(None): "null"}
_WORDS |= {list: "a list", dict: "a mapping"}


@dataclass
class Section:
    """Checks each field against its annotation. `Annotated[str, names]` admits the names that a registry holds."""

    def __post_init__(self) -> None:
        for key, annotation in _keys(cast(Any, type(self))).items():
            setattr(self, key, _checked(key, getattr(self, key), annotation))

    def get(self, key: str, default: Any = None) -> Any:
        """Mapping-style access, as code written for verl's configs expects."""
        return getattr(self, key, default)


@cache
def _keys(section: type) -> dict[str, Any]:
    hints = get_type_hints(section, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(section) if field.init}


def _checked(key: str, value: Any, annotation: Any) -> Any:
    if OmegaConf.is_config(value):
        value = OmegaConf.to_container(value, resolve=True)
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    options = get_args(annotation) if get_origin(annotation) in (Union, types.UnionType) else (annotation,)
    wanted = []
    for option in options:
        kind, constraint = get_args(option) if get_origin(option) is Annotated else (option, None)
        if get_origin(kind) is Literal:
            kind, constraint = str, get_args(kind)
        kind = get_origin(kind) or kind
        if dataclasses.is_dataclass(kind) and isinstance(value, Mapping):
            return _build(value, kind, key)
        # Nothing is coerced from text: the string "false" must not become a flag that reads as true.
        if kind is Any or _is_a(value, kind):
            _check_constraint(key, value, constraint)
            return float(value) if kind is float else value
        wanted.append(_WORDS.get(kind, "a section of keys"))
    raise ConfigError(key, f"expected {' or '.join(wanted)}, got {value!r}.")


def _is_a(value: Any, kind: Any) -> bool:
    if isinstance(value, bool):
        return kind is bool
    if kind is float:
        return isinstance(value, int | float) and math.isfinite(value)
    return isinstance(value, list | tuple if kind is list else kind)


def _check_constraint(key: str, value: Any, constraint: Between | Iterable[str] | None) -> None:
    if isinstance(constraint, Between):
        if not constraint.low <= value <= constraint.high:
            upper = f" and at most {constraint.high}" if constraint.high < math.inf else ""
            raise ConfigError(key, f"expected at least {constraint.low}{upper}, got {value!r}.")
    elif constraint is not None and value not in constraint:
        raise ConfigError(key, f"{value!r} is not a known value. {suggest(value, constraint)}")


def _build(mapping: Mapping[Any, Any], section: Any, key: str) -> Any:
    values = dict(mapping)
    try:
        if target := values.pop("_target_", None):
            named = _import_target(target)
            section = named if section is None or issubclass(named, section) else section
        if section is None:
            raise ConfigError("_target_", "missing. Name the dataclass here, or pass dataclass_type.")
        known = [field.name for field in dataclasses.fields(section) if field.init]
        for name in values:
            if name not in known:
                raise ConfigError(name, f"no such key. {suggest(name, known)}")
        return section(**values)
    except ConfigError as error:
        raise error.within(key) from error.__cause__


def _import_target(target: str) -> type:
    try:
        named = get_object(target)
    except (ImportError, ValueError) as error:
        cause = error.__cause__ or error
        raise ConfigError("_target_", f"cannot import {target} ({cause}). Is its module on PYTHONPATH?") from error
    if not isinstance(named, type) or not dataclasses.is_dataclass(named):
        raise ConfigError("_target_", f"{target} is not a dataclass.")
    return named


def omega_conf_to_dataclass(config: Any, dataclass_type: type | None = None) -> Any:
    """Build the dataclass that the config's `_target_` names, or else `dataclass_type`. A dataclass passes through."""
    if isinstance(config, DictConfig):
        values: Any = OmegaConf.to_container(config, resolve=True)
        return _build(values, dataclass_type, config._get_full_key(None))
    if config is None and dataclass_type is not None:
        return dataclass_type()
    return _build(config, dataclass_type, "") if isinstance(config, Mapping) else config


def defaults(section: Any) -> dict[str, Any]:
    """The defaults of a section's class, or an instance's own, as plain data with the `_target_` that builds it."""
    kind = section if isinstance(section, type) else type(section)
    values: dict[str, Any] = {"_target_": f"{kind.__module__}.{kind.__name__}"}
    for field in (field for field in dataclasses.fields(section) if field.init):
        value = getattr(section, field.name, dataclasses.MISSING)
        value = field.default_factory() if value is dataclasses.MISSING and callable(field.default_factory) else value
        values[field.name] = defaults(value) if dataclasses.is_dataclass(value) else value
    return values


def leaves(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value of a config, under its dotted key."""
    for name, value in values.items():
        key = f"{prefix}{name}"
        yield from leaves(value, f"{key}.") if isinstance(value, Mapping) and value else [(key, value)]
