"""Watching a stack's real code, and stopping it where hardware would be needed."""

import functools
import importlib
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from unittest import mock

from rlconform.backends.adapter import Unsupported


class Stop(BaseException):
    """No Exception, so that it passes the stack's own handlers."""


def run_until(owner: Any, name: str, start: Callable[[], object]) -> dict[str, Any]:
    """Run `start` until it calls `owner.name`. Returns that call's `args` and `kwargs`, and the caller's `locals`."""
    call: dict[str, Any] = {}

    def stop(*args: Any, **kwargs: Any) -> None:
        call.update(args=args, kwargs=kwargs, locals=dict(sys._getframe(1).f_locals))
        raise Stop

    with mock.patch.object(owner, name, stop), suppress(Stop):
        start()
    if not call:
        raise RuntimeError(f"the stack returned without calling {name}")
    return call


@contextmanager
def recording(owner: Any, name: str) -> Iterator[list[dict[str, Any]]]:
    """Yield the keyword arguments of each call of `owner.name`, which goes on as usual."""
    calls: list[dict[str, Any]] = []
    original = getattr(owner, name)

    def record(*args: Any, **kwargs: Any) -> Any:
        calls.append(dict(kwargs))
        return original(*args, **kwargs)

    with mock.patch.object(owner, name, record):
        yield calls


@contextmanager
def logging_from(package: str, level: str) -> Iterator[None]:
    """Print what the package logs at `level` or above."""
    logger, handler = logging.getLogger(package), logging.StreamHandler(sys.stderr)
    handler.setLevel(level)
    previous = logger.level
    logger.setLevel(level)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous)


@functools.cache
def find(what: str, *places: str) -> Any:
    """The first of `places`, each `module` or `module:name`, that the stack has. Releases and forks move things."""
    for place in places:
        module_name, _, name = place.partition(":")
        try:
            module = importlib.import_module(module_name)
        except ModuleNotFoundError as error:
            if not f"{module_name}.".startswith(f"{error.name}."):
                raise  # It is there, and one of its own imports is not.
            continue
        if not name or hasattr(module, name):
            return getattr(module, name) if name else module
    raise Unsupported(f"the stack has no {what}")
