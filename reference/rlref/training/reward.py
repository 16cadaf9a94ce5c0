"""Scores for sampled responses."""

import asyncio
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

from rlref.config import PPOConfig
from rlref.data import gsm8k
from rlref.errors import UsageError
from rlref.fs import load_extern_object

BUILT_IN: dict[Any, Callable[..., Any]] = {gsm8k.DATA_SOURCE: gsm8k.compute_score}


class RewardManager:
    """Calls `compute_score(data_source, solution_str, ground_truth, extra_info)`: the user's, or the source's own."""

    def __init__(self, config: PPOConfig, tokenizer: Any) -> None:
        self.tokenizer, self.source_key = tokenizer, config.data.reward_fn_key
        custom = config.reward.custom_reward_function
        self.custom = custom.path and load_extern_object(custom.path, custom.name, "reward.custom_reward_function")
        self.options = custom.reward_kwargs

    def check(self, values: Mapping[str, Any], origin: object) -> None:
        """What can be known of a row before anything is sampled."""
        for key in ("reward_model", "extra_info"):
            if not isinstance(values.get(key, {}), Mapping):
                raise UsageError(f"{origin}: {key!r} must have named fields, such as ground_truth.")
        if not self.custom and str(source := values.get(self.source_key)) not in BUILT_IN:
            fix = f"Use {', '.join(BUILT_IN)}, or set reward.custom_reward_function.path."
            raise UsageError(f"{origin}: there is no built-in reward for {self.source_key} {source!r}. {fix}")
        if not self.custom and "ground_truth" not in values.get("reward_model", {}):
            raise UsageError(f"{origin}: it has no reward_model.ground_truth to compare a response with.")

    def __call__(self, item: Mapping[str, Any], response: list[int]) -> dict[str, Any]:
        """The `score`, and whatever else the function returned beside it."""
        origin = item.get("origin", "a row")
        self.check(item, origin)
        function = self.custom or BUILT_IN[item[self.source_key]]
        try:
            result = function(
                data_source=item.get(self.source_key),
                solution_str=self.tokenizer.decode(response, skip_special_tokens=True),
                ground_truth=item.get("reward_model", {}).get("ground_truth"),
                extra_info=dict(item.get("extra_info", {})),
                **self.options,
            )
            result = asyncio.run(result) if inspect.iscoroutine(result) else result
        except Exception as error:
            frame = inspect.trace()[-1]
            problem = f"{type(error).__name__}: {error} ({frame.filename}, line {frame.lineno})"
            raise UsageError(f"{origin}: the reward function raised {problem}") from error
        scores = dict(result) if isinstance(result, Mapping) else {"score": result, "acc": result}
        if not hasattr(scores.get("score"), "__float__") or not math.isfinite(scores["score"]):
            raise UsageError(f"{origin}: the reward is {result!r}. Return a finite number, alone or under 'score'.")
        return {key: float(value) for key, value in scores.items() if hasattr(value, "__float__")}
