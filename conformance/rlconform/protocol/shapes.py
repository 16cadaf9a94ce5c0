"""Holding a JSON value to a type, and to the lengths that its request implies."""

import functools
import types
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints, is_typeddict

from rlconform.protocol.unsupported import NotAdapted

Sizes = dict[str, int]
SCALARS: dict[Any, tuple[str, tuple[type, ...]]] = {
    float: ("a number", (float, int)),
    int: ("an integer", (int, bool)),  # A mask may be of either type.
    bool: ("true or false", (bool,)),
    str: ("text", (str,)),
    type(None): ("null", (type(None),)),
}


class Shape:
    """Names the axes of nested lists, outermost first. Axes of one name have one length in a request and its answer."""

    def __init__(self, *axes: str) -> None:
        self.axes = axes


class Malformed(ValueError):
    """The message names the field."""


class Fields(dict[str, Any]):
    """An answer. A rule that needs an optional field which the adapter left out gets no verdict."""

    def __missing__(self, key: str) -> Any:
        raise NotAdapted(f"the adapter's answer has no `{key}`")


@functools.cache
def hints(kind: Any) -> dict[str, Any]:
    return get_type_hints(kind, include_extras=True)


def checked(value: Any, kind: Any, place: str, sizes: Sizes | None = None) -> Any:
    """`value` without the keys that `kind` does not name. Without `sizes`, lengths are not checked."""
    origin, arguments = get_origin(kind), get_args(kind)
    if kind is Any:
        return value
    if origin is Annotated:
        value = checked(value, arguments[0], place, sizes)
        if sizes is not None and isinstance(arguments[1], Shape):
            check_lengths(value, arguments[1].axes, place, sizes)
        return value
    if origin in (Union, types.UnionType):
        return _checked_union(value, arguments, place, sizes)
    if origin is Literal:
        _require(value in arguments, value, f"one of {', '.join(map(repr, arguments))}", place)
        return value
    if origin is list:
        _require(isinstance(value, list), value, "a list", place)
        if arguments[0] in SCALARS and set(map(type, value)) <= set(SCALARS[arguments[0]][1]):
            return value
        return [checked(item, arguments[0], f"{place}[{index}]", sizes) for index, item in enumerate(value)]
    if origin is dict:
        _require(isinstance(value, dict), value, "a mapping", place)
        return {key: checked(item, arguments[1], f"{place}.{key}", sizes) for key, item in value.items()}
    if is_typeddict(kind):
        return _checked_fields(value, kind, place, sizes)
    name, allowed = SCALARS[type(None) if kind is None else kind]
    _require(type(value) in allowed, value, name, place)
    return value


def _checked_union(value: Any, kinds: tuple[Any, ...], place: str, sizes: Sizes | None) -> Any:
    """The first kind is the usual one, and its complaint the most useful."""
    problems = []
    for kind in kinds:
        try:
            return checked(value, kind, place, sizes)
        except Malformed as problem:
            problems.append(problem)
    raise problems[0]


def _checked_fields(value: Any, kind: Any, place: str, sizes: Sizes | None) -> Fields:
    _require(isinstance(value, dict), value, "a mapping", place)
    if missing := sorted(kind.__required_keys__ - value.keys()):
        raise Malformed(f"`{place}.{missing[0]}` is missing")
    kinds = hints(kind)
    return Fields({key: checked(value[key], kinds[key], f"{place}.{key}", sizes) for key in value if key in kinds})


def check_lengths(value: Any, axes: tuple[str, ...], place: str, sizes: Sizes) -> None:
    """An axis that `sizes` lacks takes its length from here."""
    if not axes:
        return
    if len(value) != sizes.setdefault(axes[0], len(value)):
        raise Malformed(f"`{place}` has {len(value)} {axes[0]}, and should have {sizes[axes[0]]}")
    for index, item in enumerate(value):
        check_lengths(item, axes[1:], f"{place}[{index}]", sizes)


def _require(holds: bool, value: Any, wanted: str, place: str) -> None:
    if not holds:
        raise Malformed(f"`{place}` is {repr(value)[:60]}, and should be {wanted}")
