"""For `custom_reward_function`. The stack loads this file by its path."""

from typing import Any

from rlconform.backends.rehearsal.rewards import Reward


def compute_score(*positional: Any, **arguments: Any) -> Any:
    return Reward.current.call(*positional, **arguments)


async def compute_score_async(*positional: Any, **arguments: Any) -> Any:
    return await Reward.current.call_async(*positional, **arguments)
