"""Scores for sampled responses."""

import copy
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from rlref.background import awaited
from rlref.config import PPOConfig
from rlref.data.scorers import BUILT_IN
from rlref.errors import UsageError
from rlref.fs import load_extern_object

FLOAT32_MAX = 3.4e38
PENALTY = "_penalty"  # Among the scores: what is added to `score`, whatever names the user's function returns.


def _built_in(source: Any) -> Callable[..., Any] | None:
    return next((function for name, function in BUILT_IN.items() if fnmatchcase(str(source), name)), None)


def _as_number(value: Any) -> float | None:
    """None for text, and for an array of several values."""
    try:
        return float(value) if hasattr(value, "__float__") and not isinstance(value, str) else None
    except (TypeError, ValueError, RuntimeError, OverflowError):
        return None


class RewardManager:
    """Calls `compute_score(data_source, solution_str, ground_truth, extra_info)`: the user's, or the source's own."""

    def __init__(self, config: PPOConfig, tokenizer: Any) -> None:
        self.tokenizer, self.source_key = tokenizer, config.data.reward_fn_key
        custom = config.reward.custom_reward_function
        self.custom = custom.path and load_extern_object(custom.path, custom.name, "reward.custom_reward_function")
        self.options = custom.reward_kwargs
        self.overlong = config.reward.reward_kwargs.overlong_buffer_cfg
        self.longest = config.reward.reward_kwargs.max_resp_len or config.response_length

    def check(self, values: Mapping[str, Any], origin: object) -> None:
        """What can be known of a row before anything is sampled."""
        for key in ("reward_model", "extra_info"):
            if not isinstance(values.get(key, {}), Mapping):
                raise UsageError(f"{origin}: {key!r} must have named fields, such as ground_truth.")
        if not self.custom and not _built_in(source := values.get(self.source_key)):
            fix = f"Use {', '.join(BUILT_IN)}, or set reward.custom_reward_function.path."
            raise UsageError(f"{origin}: there is no built-in reward for {self.source_key} {source!r}. {fix}")
        if not self.custom and values.get("reward_model", {}).get("ground_truth") is None:
            raise UsageError(f"{origin}: it has no reward_model.ground_truth to compare a response with.")

    def __call__(
        self, item: Mapping[str, Any], response: list[int], prompt: Sequence[int] = (), **about: Any
    ) -> dict[str, Any]:
        """The `score`, with the other numbers and the `pred` that the function returned. `about` joins `extra_info`."""
        origin = item.get("origin", "a row")
        self.check(item, origin)
        arguments = {
            "data_source": item.get(self.source_key),
            "solution_str": self.tokenizer.decode(response, skip_special_tokens=True),
            "ground_truth": item.get("reward_model", {}).get("ground_truth"),
            "extra_info": {**about, **item.get("extra_info", {})},
        }
        if not self.custom and prompt and self.tokenizer.decode(prompt[-12:]).rstrip().endswith("<think>"):
            arguments["solution_str"] = f"<think>{arguments['solution_str']}"  # The template has opened the thought.
        function: Any = self.custom or _built_in(arguments["data_source"])
        try:
            result = awaited(function(**copy.deepcopy(arguments | self.options)))  # It may change what it is given.
        except (Exception, SystemExit) as error:
            frame = inspect.trace()[-1]
            problem = f"{type(error).__name__}: {error} ({frame.filename}, line {frame.lineno})"
            raise UsageError(f"{origin}: the reward function raised {problem}") from error
        returned = dict(result) if isinstance(result, Mapping) else {"score": result, "acc": result}
        scores: dict[str, Any] = {key: n for key, value in returned.items() if (n := _as_number(value)) is not None}
        if not abs(scores.get("score", math.nan)) < FLOAT32_MAX:
            raise UsageError(f"{origin}: the reward is {result!r}. Return a finite number, alone or under 'score'.")
        if returned.get("pred") is not None:
            scores["pred"] = str(returned["pred"])
        if self.overlong.enable:  # Yu et al., arXiv:2503.14476, equation 13.
            excess = max(len(response) - (self.longest - self.overlong.len), 0)
            scores[PENALTY] = -excess / self.overlong.len * self.overlong.penalty_factor
            if self.overlong.log:
                scores |= {"overlong_reward": scores[PENALTY], "overlong": float(excess > 0)}
        return scores
