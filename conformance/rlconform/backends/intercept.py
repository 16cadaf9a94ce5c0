"""Watching a stack's real code, and stopping it where hardware would be needed."""

import functools
import importlib
import inspect
import logging
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from rlconform.protocol import NotAdapted
from rlconform.resources import FIXTURES
from rlconform.standins import tap, tap_items

PASSES_BLAME = True


class Stop(BaseException):
    """No Exception, so that it passes the stack's own handlers."""


def arguments_for(function: Callable[..., Any], available: Mapping[str, Any], hook: str) -> dict[str, Any]:
    """Those of `available` that `function` takes. `hook` is the adapter's method that leads to the call."""
    arguments = {}
    for name, parameter in inspect.signature(function).parameters.items():
        if name in available:
            arguments[name] = available[name]
        elif parameter.default is parameter.empty and parameter.kind < parameter.VAR_POSITIONAL:
            raise NotAdapted(
                f"`{function.__name__}` needs a `{name}` that the adapter does not know: override its `{hook}`"
            )
    return arguments


def takes(function: Callable[..., Any], name: str) -> bool:
    return name in inspect.signature(function).parameters


def run_until(owner: Any, name: str, start: Callable[[], object]) -> dict[str, Any]:
    """Run `start` until it calls `name` of the owner, or of one in a list.

    Returns that call's `args` and `kwargs`, and the caller's `locals`.
    """
    call: dict[str, Any] = {}

    def stop(*args: Any, **kwargs: Any) -> None:
        call.update(args=args, kwargs=kwargs, locals=dict(sys._getframe(1).f_locals))
        raise Stop

    with ExitStack() as patches, suppress(Stop):
        for each in owner if isinstance(owner, list) else [owner]:
            patches.enter_context(tap(each, **{name: stop}))
        start()
    if not call:
        raise NotAdapted(f"the stack never calls `{name}`, where the adapter waits for it")
    return call


def _recorder(function: Callable[..., Any], calls: list[dict[str, Any]]) -> Callable[..., Any]:
    @functools.wraps(function)
    def record(*args: Any, **kwargs: Any) -> Any:
        calls.append(dict(kwargs))
        return function(*args, **kwargs)

    return record


@contextmanager
def recording(owner: Any, name: str) -> Iterator[list[dict[str, Any]]]:
    """Yield the keyword arguments of each call of `owner.name`, which goes on as usual."""
    calls: list[dict[str, Any]] = []
    with tap(owner, **{name: _recorder(getattr(owner, name), calls)}):
        yield calls


@contextmanager
def results_of(owner: Any, name: str) -> Iterator[list[Any]]:
    """Yield what each call of `owner.name` returns."""
    function, results = getattr(owner, name), []

    def keep(*args: Any, **kwargs: Any) -> Any:
        results.append(function(*args, **kwargs))
        return results[-1]

    with tap(owner, **{name: keep}):
        yield results


@contextmanager
def recording_entry(registry: dict[str, Any], name: str) -> Iterator[list[dict[str, Any]]]:
    """The same for a function in a registry."""
    calls: list[dict[str, Any]] = []
    with tap_items(registry, {name: _recorder(registry[name], calls)}):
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


def forget_custom_code(external_lib: str | None = None) -> None:
    """So that code which ran for an earlier request has to run again, and a warning given once is given again."""
    from transformers.utils import logging

    for name in [name for name in sys.modules if name.startswith("transformers_modules.") or name == external_lib]:
        del sys.modules[name]
    logging.warning_once.cache_clear()
    if external_lib:
        sys.path.append(str(FIXTURES / "custom_code"))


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
    raise NotAdapted(f"the stack has no {what}")
