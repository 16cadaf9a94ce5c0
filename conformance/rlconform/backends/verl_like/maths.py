"""The maths operations of any stack that keeps the names and signatures of verl's `core_algos`."""

from collections.abc import Mapping
from typing import Any

from rlconform.backends.intercept import arguments_for, takes
from rlconform.backends.keys import off_default, under
from rlconform.backends.tensors import gradient_of
from rlconform.backends.verl_like.checkout import Part
from rlconform.protocol import NotAdapted, Unsupported
from rlconform.protocol.maths import (
    Advantage,
    Advantages,
    ClippedLoss,
    Divergence,
    Loss,
    LossWithMetrics,
    PerPosition,
    PolicyLoss,
    Setting,
    Weights,
)
from rlconform.protocol.offers import Offers
from rlconform.protocol.request import Settings
from rlconform.protocol.settings import ACTOR

MODES = ("token-mean", "token-sum", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm")
MASK_NAMES = ("response_mask", "eos_mask")
NO_GLOBAL_SIZES = "the stack has no way to tell a loss the whole batch's sizes"


class Maths(Part):
    def through_trainer(self, route: str, keys: Settings, batch: dict[str, Any], lengths: list[int]) -> Advantages:
        """`advantages` and `returns` as the v0 or v1 trainer computes them, with the `kl` and the next `kl_coef`."""
        raise NotImplementedError

    def offers(self) -> Offers:
        return {"estimators": self.estimators(), "losses": self.losses(), "modes": self.modes()}

    def own_settings(self, kind: str, name: str, mode: str = "token-mean") -> dict[str, Setting]:
        from omegaconf import OmegaConf

        of_loss = {f"{ACTOR}.policy_loss.loss_mode": name, f"{ACTOR}.loss_agg_mode": mode}
        keys = of_loss if kind == "loss" else {"algorithm.adv_estimator": name}
        return off_default(keys, lambda key: OmegaConf.select(self.stack.unset("v0"), key))

    def estimators(self) -> list[str]:
        return list(self.stack.public("ADV_ESTIMATOR_REGISTRY"))

    def losses(self) -> list[str]:
        return list(self.stack.public("POLICY_LOSS_REGISTRY"))

    def modes(self) -> list[str]:
        """They are in no registry. One that crashes, and is not refused by its name, is there."""
        modes, aggregate = list(MODES), self.stack.public("agg_loss")
        for mode in MODES:
            try:
                aggregate(self.tensor([[1.0]]), self.tensor([[1]]), mode)
            except (ValueError, NotImplementedError, KeyError) as error:
                if isinstance(error, NotImplementedError) or mode in str(error):
                    modes.remove(mode)
        return modes

    def tensor(self, values: Any, dtype: str | None = None, grad: bool = False) -> Any:
        import torch

        return (
            torch.tensor(values, dtype=getattr(torch, dtype) if dtype else None)
            .to(self.stack.device)
            .requires_grad_(grad)
        )

    def section(self, key: str, values: Mapping[str, Any]) -> Any:
        """The dataclass of the section `key`, once the config has `values`."""
        from omegaconf import OmegaConf

        build = self.stack.public("omega_conf_to_dataclass")
        return self.stack.once(f"{key} {values}", lambda: build(OmegaConf.select(self.stack.config("v0", values), key)))

    def _ids(self, groups: list[Any], container: str) -> Any:
        import numpy as np

        if container == "array":
            return np.array(groups, dtype=object)
        if container == "tensors":
            return list(self.tensor(groups))
        return self.tensor(groups) if container == "tensor" else groups

    def advantage(self, route: str, name: str, options: Settings, **fields: Any) -> Advantages:
        request = Advantage(route=route, name=name, options=options, **fields)
        tensors = {
            "token_level_rewards": request.rewards,
            "values": request.values,
            "reward_baselines": request.baselines,
            "old_log_probs": request.old_log_probs,
        }
        batch = {key: self.tensor(value, request.dtype) for key, value in tensors.items()} | {
            "response_mask": self.tensor(request.mask, request.mask_dtype)
        }
        batch["sum_pi_squared"] = batch["old_log_probs"].exp().square() + 0.125
        if request.ref_log_probs:
            batch["ref_log_prob"] = self.tensor(request.ref_log_probs, request.dtype)
        before = {key: value.clone() for key, value in batch.items()}
        batch["index"] = self._ids(request.groups, request.container)

        keys = under("algorithm", {"adv_estimator": name, **options}) | self.adapter.needs_of(name)
        if route in ("v0", "v1"):
            return self.adapter.through_trainer(route, keys, batch, request.lengths)
        if route == "function":
            config = self.stack.once(f"algorithm {keys}", lambda: self.stack.config("v0", keys).algorithm)
            options = {key: config[key] for key in ("gamma", "lam", "norm_adv_by_std_in_grpo") if key in config}
            options["config"] = config
        advantages, returns, *_ = self.adapter.estimate(route, name, batch | options)
        changed = [key for key, value in before.items() if not (value == batch[key]).logical_or(value.isnan()).all()]
        return {"advantages": advantages, "returns": returns, "changed": changed}

    def estimate(self, route: str, name: str, available: dict[str, Any]) -> tuple[Any, ...]:
        estimator = self.stack.public("get_adv_estimator_fn")(name)
        if route == "keywords" and "f_norm" in available and not takes(estimator, "f_norm"):
            raise Unsupported(f"the stack has no `f_norm` in {name}")
        return estimator(**arguments_for(estimator, available, "estimate"))

    def policy_loss(self, name: str, **fields: Any) -> LossWithMetrics:
        import torch

        request = PolicyLoss(name=name, **fields)
        keys = under(ACTOR, {"policy_loss.loss_mode": name, **request.options}) | self.adapter.needs_of(name)
        config = self.section(ACTOR, keys)
        x = self.tensor(request.log_probs, request.dtype, grad=True)
        if hasattr(config, "global_batch_info"):
            config.global_batch_info.clear()
            config.global_batch_info.update(self._sizes(request.whole or {}))
        elif request.whole:
            raise Unsupported(NO_GLOBAL_SIZES)
        torch.manual_seed(0)
        available = {
            "old_log_prob": self.tensor(request.old_log_probs, request.dtype),
            "log_prob": x,
            "advantages": self.tensor(request.advantages, request.dtype),
            **dict.fromkeys(MASK_NAMES, self.tensor(request.mask, self.loss_mask_dtype)),
            "loss_agg_mode": request.mode,
            "config": config,
            "rollout_is_weights": request.weights and self.tensor(request.weights, request.dtype),
        }
        loss, metrics = self.adapter.loss_of(name, available)
        return {"loss": loss, "gradient": gradient_of(loss, x), "metrics": metrics}

    @property
    def loss_mask_dtype(self) -> str:
        return "bool"

    def loss_of(self, name: str, available: dict[str, Any]) -> tuple[Any, Any]:
        """The loss and its metrics."""
        function = self.stack.public("get_policy_loss_fn")(name)
        return function(**arguments_for(function, available, "loss_of"))

    def _sizes(self, whole: Settings) -> dict[str, Any]:
        if not all(takes(self.stack.public("agg_loss"), name) for name in whole):
            raise Unsupported(NO_GLOBAL_SIZES)
        return whole

    def aggregate(self, mode: str, values: Any, mask: Any, whole: Settings) -> Loss:
        x = self.tensor(values, grad=True)
        loss = self.stack.public("agg_loss")(x, self.tensor(mask), mode, **self._sizes(whole))
        return {"loss": loss, "gradient": gradient_of(loss, x)}

    def kl(self, name: str, log_probs: Any, ref_log_probs: Any) -> Divergence:
        x = self.tensor(log_probs, grad=True)
        kl = self.stack.public("kl_penalty")(x, self.tensor(ref_log_probs), name)
        return {"kl": kl, "gradient": gradient_of(kl.sum(), x)}

    def kl_controller(self, options: Settings, updates: list[list[Any]]) -> list[float]:
        controller = self.stack.public("get_kl_controller")(
            self.stack.config("v0", under("algorithm.kl_ctrl", options)).algorithm.kl_ctrl
        )
        return [controller.update(current_kl=kl, n_steps=count) or float(controller.value) for kl, count in updates]

    def value_loss(
        self, mode: str, cliprange: float, mask: Any, predictions: Any, old_values: Any, returns: Any
    ) -> ClippedLoss:
        x = self.tensor(predictions, grad=True)
        others = {"returns": returns, "values": old_values, **dict.fromkeys(MASK_NAMES, mask)}
        available = {key: self.tensor(value) for key, value in others.items()}
        available |= {"vpreds": x, "cliprange_value": cliprange, "loss_agg_mode": mode}
        function = self.stack.public("compute_value_loss")
        if mode != "token-mean" and not takes(function, "loss_agg_mode"):
            raise Unsupported("the stack has no `loss_agg_mode` in its value loss")
        loss, clipped, *_ = function(**arguments_for(function, available, "value_loss"))
        return {"loss": loss, "gradient": gradient_of(loss, x), "clipped": clipped}

    def from_logits(self, name: str, logits: Any, labels: list[int], dtype: str) -> PerPosition:
        x = self.tensor(logits, dtype, grad=True)
        if name not in ("entropy", "log_probs"):
            raise NotAdapted(f"the adapter cannot compute {name} from logits")
        values = (
            self.stack.public("entropy_from_logits")(x)
            if name == "entropy"
            else self.stack.public("logprobs_from_logits")(x * 1, self.tensor(labels))
        )
        return {"values": values, "gradient": gradient_of(values.sum(), x)}

    def importance_weights(self, options: Settings, old_log_probs: Any, rollout_log_probs: Any, mask: Any) -> Weights:
        config = self.stack.config("v0", under("algorithm.rollout_correction", options)).algorithm.rollout_correction
        weights = self.weights_of(
            config, self.tensor(old_log_probs, grad=True), self.tensor(rollout_log_probs), self.tensor(mask)
        )
        return {"weights": weights, "requires_grad": weights.requires_grad}

    def rejection_mask(self, options: Settings, old_log_probs: Any, rollout_log_probs: Any, mask: Any) -> Any:
        config = self.stack.config("v0", under("algorithm.rollout_correction", options)).algorithm.rollout_correction
        return self.kept_by(config, *map(self.tensor, (old_log_probs, rollout_log_probs, mask))).int()

    def kept_by(self, config: Any, old_log_probs: Any, rollout_log_probs: Any, mask: Any) -> Any:
        return self.stack.public("compute_rollout_rejection_mask")(old_log_probs, rollout_log_probs, mask, config)

    def weights_of(self, config: Any, old_log_probs: Any, rollout_log_probs: Any, mask: Any) -> Any:
        raise NotImplementedError
