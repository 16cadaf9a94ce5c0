"""A reward function for rollouts that are judged on their tokens alone. The stack loads this file by its path."""

from typing import Any


def no_reward(*_: Any, **__: Any) -> float:
    return 0.0
