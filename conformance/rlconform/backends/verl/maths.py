"""verl's estimators and losses. Older generations have no registries, and other names for the same arguments."""

import inspect
import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from rlconform.backends.intercept import arguments_for, recording_entry, takes
from rlconform.backends.verl.checkout import IF_RENAMED
from rlconform.backends.verl.entrypoints import VerlPart
from rlconform.backends.verl.steps import Steps
from rlconform.backends.verl_like.maths import Maths
from rlconform.oracles.advantages import ADVANTAGES
from rlconform.oracles.losses import POLICY_LOSSES
from rlconform.protocol import NotAdapted, Unsupported
from rlconform.protocol.maths import Advantages, Divergence, LossWithMetrics
from rlconform.protocol.request import Settings
from rlconform.protocol.settings import ACTOR

NEEDS: dict[str, dict[str, Any]] = {
    "dro": {f"{ACTOR}.policy_loss.dro_beta": 0.1},
    "gdpo": {"algorithm.gdpo_reward_keys": ["score"]},
    "optimal_token_baseline": {f"{ACTOR}.calculate_sum_pi_squared": True},
    "tir_optimal_token_baseline": {f"{ACTOR}.calculate_sum_pi_squared": True},
}
# The arguments of a loss that takes no config, and their keys.
LOSS_ARGUMENTS = {
    "cliprange": "clip_ratio",
    "cliprange_low": "clip_ratio_low",
    "cliprange_high": "clip_ratio_high",
    "clip_ratio_c": "clip_ratio_c",
}
METRICS_IN_A_TUPLE = ("actor/pg_clipfrac", "actor/ppo_kl", "actor/pg_clipfrac_lower")
SCRIPTED_ARGUMENTS = {"token_level_rewards", "response_mask", "reward_baselines", "values", "old_log_probs"}
PLAIN_TOKENS: dict[str, Any] = {
    "mode": "token-mean",
    "options": {},
    "mask": [[1, 1], [1, 1]],
    **dict.fromkeys(("log_probs", "old_log_probs", "advantages"), ((-1.0, -2.0), (-3.0, -4.0))),
}
PLAIN_REWARDS: dict[str, Any] = {
    "mask": [[1, 1], [1, 1]],
    "lengths": [2, 2],
    "groups": ["a", "a"],
    "baselines": [0.0, 0.0],
    **dict.fromkeys(("rewards", "values", "old_log_probs"), ((0.0, -1.0), (0.0, -2.0))),
}


class VerlMaths(VerlPart, Maths):
    def __init__(self, steps: Steps) -> None:
        super().__init__(steps.startup)
        self.steps = steps

    def through_trainer(self, route: str, keys: Settings, batch: dict[str, Any], lengths: list[int]) -> Advantages:
        return self.steps.through_trainer(route, keys, batch, lengths)

    def estimators(self) -> list[str]:
        if self.stack.has("ADV_ESTIMATOR_REGISTRY"):
            return super().estimators()
        branches = inspect.getsource(self.stack.public("compute_advantage"))
        names = re.findall(r"""adv_estimator\s*==\s*(?:["'](\w+)["']|AdvantageEstimator\.(\w+))""", branches)
        if not names:
            raise NotAdapted(f"the stack has no `ADV_ESTIMATOR_REGISTRY`; {IF_RENAMED}")
        return list(
            dict.fromkeys(text or self.stack.public("AdvantageEstimator")[member].value for text, member in names)
        )

    def losses(self) -> list[str]:
        registered = super().losses() if self.stack.has("POLICY_LOSS_REGISTRY") else []
        if "vanilla" not in registered:
            self.stack.public("compute_policy_loss")
            self.stack.keys("v0")  # With a config of its own, it may choose among other losses there.
        return list(dict.fromkeys(["vanilla", *registered]))

    def modes(self) -> list[str]:
        return super().modes() if self.stack.keys("v0").has(f"{ACTOR}.loss_agg_mode") else ["token-mean"]

    def advantage(self, route: str, name: str, options: Settings, **fields: Any) -> Advantages:
        advantage = super().advantage
        if name in {*ADVANTAGES, *NEEDS}:
            return advantage(route, name, options, **fields)
        with self._may_need_more(name, lambda: advantage("function", name, {}, **PLAIN_REWARDS)):
            if route not in ("v0", "v1") or not self.stack.has("ADV_ESTIMATOR_REGISTRY"):
                return advantage(route, name, options, **fields)
            with recording_entry(self.stack.public("ADV_ESTIMATOR_REGISTRY"), name) as calls:
                result = advantage(route, name, options, **fields)
        tensors = {key for call in calls for key, value in call.items() if hasattr(value, "dim")}
        if unscripted := sorted(tensors - SCRIPTED_ARGUMENTS):
            raise NotAdapted(f"the trainer gives {name} a `{unscripted[0]}`, which the adapter cannot choose")
        return result

    def policy_loss(self, name: str, **fields: Any) -> LossWithMetrics:
        policy_loss = super().policy_loss
        if name in {*POLICY_LOSSES, *NEEDS}:
            return policy_loss(name, **fields)
        with self._may_need_more(name, lambda: policy_loss(name, **PLAIN_TOKENS)):
            return policy_loss(name, **fields)

    def _may_need_more(self, name: str, plain_request: Callable[[], object]) -> AbstractContextManager[None]:
        """An estimator or a loss of a fork's own may read a key or a field that only the fork's recipes set."""
        return self.stack.require_control_passes(f"a call of {name}", plain_request, hook="needs_of")

    def estimate(self, route: str, name: str, available: dict[str, Any]) -> tuple[Any, ...]:
        if self.stack.has("ADV_ESTIMATOR_REGISTRY"):
            return super().estimate(route, name, available)
        if route == "keywords" or not hasattr(available["index"], "astype"):
            raise Unsupported("the stack has no registry of estimators, which could be called apart from the trainer")
        mask, dispatch = available["response_mask"], self.stack.public("compute_advantage")
        tensors = {key: value for key, value in available.items() if hasattr(value, "dim")}
        tensors |= {"responses": mask.long(), "attention_mask": mask}
        data = self.stack.public("DataProto").from_dict(tensors, {"uid": available["index"]})
        arguments = arguments_for(dispatch, {**available, "data": data, "adv_estimator": name}, "estimate")
        batch = dispatch(**arguments).batch
        return batch["advantages"], batch["returns"]

    def section(self, key: str, values: Any) -> Any:
        from omegaconf import OmegaConf

        if "_target_" in self.stack.keys("v0").defaults["actor_rollout_ref"]["actor"]:
            return super().section(key, values)
        return self.stack.once(f"{key} {values}", lambda: OmegaConf.select(self.stack.config("v0", values), key))

    @property
    def loss_mask_dtype(self) -> str:
        return self.stack.can.engine.loss_mask_dtype

    def loss_of(self, name: str, available: dict[str, Any]) -> tuple[Any, Any]:
        registered = self.stack.has("POLICY_LOSS_REGISTRY") and name in super().losses()
        function = (
            self.stack.public("get_policy_loss_fn")(name) if registered else self.stack.public("compute_policy_loss")
        )
        if available["rollout_is_weights"] is not None and not self.stack.can.importance_weights:
            raise Unsupported("the stack has no importance weights")
        config = available["config"]
        available |= {argument: config.get(key) for argument, key in LOSS_ARGUMENTS.items() if config.get(key)}
        loss, *others = function(**arguments_for(function, available, "loss_of"))
        if others and isinstance(others[0], dict):
            return loss, others[0]
        return loss, dict(zip(METRICS_IN_A_TUPLE, others, strict=False))

    def kl(self, name: str, log_probs: Any, ref_log_probs: Any) -> Divergence:
        module = self.stack.public("kl_penalty").__module__
        parts = [name.rstrip("+"), "+"] if name.endswith("+") else [name]
        if not all(self.stack.once(f"kl {part}", partial(self.stack.code.uses, part, module)) for part in parts):
            raise Unsupported(f"the stack has no KL named {name}")
        return super().kl(name, log_probs, ref_log_probs)

    def kl_controller(self, options: Settings, updates: list[list[Any]]) -> list[float]:
        if not takes(self.stack.public("get_kl_controller"), "kl_ctrl"):
            raise NotAdapted("the stack's trainer builds its KL controller itself: see advantage.kl-in-reward")
        return super().kl_controller(options, updates)

    def weights_of(self, config: Any, old_log_probs: Any, rollout_log_probs: Any, mask: Any) -> Any:
        if isinstance(config.rollout_is_threshold, str) and not self.stack.can.importance_lower_bound:
            raise Unsupported("the stack has no lower bound for importance weights")
        return self._corrected(config, old_log_probs, rollout_log_probs, mask)["rollout_is_weights"]

    def kept_by(self, config: Any, old_log_probs: Any, rollout_log_probs: Any, mask: Any) -> Any:
        if not self.stack.can.named_rejection:
            raise Unsupported("the stack has no rejection by a named divergence")
        return self._corrected(config, old_log_probs, rollout_log_probs, mask)["response_mask"]

    def _corrected(self, config: Any, old_log_probs: Any, rollout_log_probs: Any, mask: Any) -> Any:
        add = self.stack.public("compute_rollout_correction_and_add_to_batch")
        tensors = {"old_log_probs": old_log_probs, "rollout_log_probs": rollout_log_probs, "response_mask": mask}
        return add(self.stack.public("DataProto").from_dict(tensors), config)[0].batch
