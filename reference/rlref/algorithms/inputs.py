"""An estimator or a loss gets each input that it names. `algorithm.custom` holds a user's own settings for them."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

from rlref.errors import ConfigError, suggest

LOSS_ARGUMENTS = 7  # Those of verl's signature, which go by position.


def parameters(function: Callable[..., Any], skip: int = 0) -> dict[str, inspect.Parameter]:
    listed = list(inspect.signature(function).parameters.items())[skip:]
    return {name: each for name, each in listed if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)}


def named_inputs(function: Callable[..., Any], available: Mapping[str, Any], skip: int = 0) -> dict[str, Any]:
    wanted = parameters(function, skip)
    for name, parameter in wanted.items():
        if name not in available and parameter.default is parameter.empty:
            problem = f"{function.__name__} takes {name!r}, which nothing gives. Set this key, or rename the parameter."
            raise ConfigError(f"algorithm.custom.{name}", f"{problem} {suggest(name, available)}")
    return {name: available[name] for name in wanted if name in available}


def check_custom_keys(keys: Collection[str], *functions: Callable[..., Any]) -> None:
    """A misspelt one would leave its parameter at the default. Code may also read one from `config.custom`."""
    named = {name for function in functions for name in parameters(function)}
    modules = [inspect.getmodule(function) for function in functions]
    for key in (key for key in keys if key not in named):
        own = [module for module in modules if module and not module.__name__.startswith("rlref.")]
        if not any(key in inspect.getsource(module) for module in own):
            problem = f"neither the estimator nor the loss reads it. {suggest(key, named)}"
            raise ConfigError(f"algorithm.custom.{key}", problem)
