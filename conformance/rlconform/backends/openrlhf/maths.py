"""OpenRLHF's experience maker, and the losses that its trainers build."""

from types import SimpleNamespace
from typing import Any
from unittest import mock

from rlconform.backends.keys import chosen, off_default, require_first_trainer, require_well_formed
from rlconform.backends.openrlhf.stack import Configs, experience_of, loss_flags
from rlconform.backends.tensors import gradient_of
from rlconform.protocol import Unsupported
from rlconform.protocol.maths import Advantages, ClippedLoss, Divergence, Loss, LossWithMetrics, PerPosition, Setting
from rlconform.protocol.request import Settings
from rlconform.standins import STITCHED
from rlconform.standins.actors import ray_in_process

ESTIMATORS = {
    "gae": "gae",
    "rloo": "rloo",
    "grpo": "group_norm",
    "reinforce_plus_plus": "reinforce",
    "reinforce_plus_plus_baseline": "reinforce_baseline",
}
KL = {"kl": "k1", "mse": "k2", "low_var_kl": "k3", **{name: name for name in ("k1", "k2", "k3")}}


def _giving(rows: Any) -> Any:
    """A group of actors whose forward pass gives these."""
    import ray
    import torch

    def forward(action_mask: list[Any], **_: Any) -> Any:
        return [ray.put([torch.tensor(rows)[:, : action_mask[0].shape[1]]])]

    return SimpleNamespace(async_run_method_batch=forward) if rows else None


def _controller_flags(options: Settings, prefix: str = "") -> Settings:
    adaptive = options.get(f"{prefix}type") == "adaptive"
    return {
        "algo.kl.init_coef": options.get(f"{prefix}kl_coef", 0.0),
        "algo.kl.target": options[f"{prefix}target_kl"] if adaptive else None,
        "algo.kl.horizon": options.get(f"{prefix}horizon"),
    }


def _sizes(whole: Any) -> Settings:
    return {key: value for key, value in (whole or {}).items() if key != "loss_scale_factor"}


class Maths(Configs):
    def _trainer(self, flags: Settings, actor: Any = None, critic: Any = None, reference: Any = None) -> Any:
        from openrlhf.trainer.ppo_trainer import BasePPOTrainer

        return BasePPOTrainer(
            self.strategy(flags), actor, critic, None, reference, None, mock.MagicMock(pad_token_id=0)
        )

    def advantage(self, route: str, name: str, options: Settings, mask: Any, **fields: Any) -> Advantages:
        rewards, lengths, groups = (fields[key] for key in ("rewards", "lengths", "groups"))
        if route == "keywords" or "dtype" in fields or "mask_dtype" in fields:
            raise Unsupported("OpenRLHF takes rewards as Python numbers, and makes its own masks")
        if route != "function":
            require_first_trainer(route)
            if not options.get("use_kl_in_reward"):
                raise Unsupported("OpenRLHF's experience maker is the only route to its advantages")
        require_well_formed(rewards, lengths, groups)
        if not any(map(any, mask)) or any(not any(bits) and sum(row) for bits, row in zip(mask, rewards, strict=True)):
            raise Unsupported("OpenRLHF's sampler answers each request with a token at least")
        unscaled = name == "grpo" and not options.get("norm_adv_by_std_in_grpo", True)
        flags = _controller_flags(options, "kl_ctrl.") | {
            "algo.advantage.estimator": "dr_grpo" if unscaled else ESTIMATORS.get(name, name),
            "algo.advantage.gamma": options.get("gamma"),
            "algo.advantage.lambd": options.get("lam"),
            "algo.kl.estimator": chosen(options.get("kl_penalty", "kl"), KL),
            "rollout.n_samples_per_prompt": len(groups) // len(set(groups)),
            "rollout.batch_size": len(set(groups)),
            "rollout.micro_batch_size": len(groups),
        }
        samples = [
            experience_of([48], [48] * length, bits[:length], reward=float(sum(row)))
            for row, bits, length in zip(rewards, mask, lengths, strict=True)
        ]
        with ray_in_process():
            critic = _giving(fields["values"]) if name == "gae" else None
            trainer = self._trainer(
                flags, _giving(fields["old_log_probs"]), critic, _giving(fields.get("ref_log_probs"))
            )
            (batch,) = trainer.experience_maker.make_experience_batch(samples)
        STITCHED.use()
        kl = batch.info["kl"].mean().item()
        trainer.kl_ctl.update(kl, len(samples))  # As its step does once the actor has reported that mean.
        return {"advantages": batch.advantages, "returns": batch.returns, "kl": kl, "kl_coef": trainer.kl_ctl.value}

    def policy_loss(
        self, name: str, mode: str, options: Settings, mask: Any, weights: Any = None, whole: Any = None, **fields: Any
    ) -> LossWithMetrics:
        import torch
        from openrlhf.trainer.ray.ppo_actor import ActorPPOTrainer

        dtype = getattr(torch, fields.pop("dtype", "float32"))
        x, old, advantages = (
            torch.tensor(fields[key], dtype=dtype) for key in ("log_probs", "old_log_probs", "advantages")
        )
        strategy = self.strategy(loss_flags(name, mode, options, bool(weights)))
        strategy.setup_distributed()
        loss, *_ = ActorPPOTrainer(strategy, None, None, None, None).actor_loss_fn(
            x.requires_grad_(),
            old,
            advantages,
            action_mask=torch.tensor(mask),
            rollout_log_probs=old - torch.tensor(weights).log() if weights else None,
            **_sizes(whole),
        )
        return {"loss": loss, "gradient": gradient_of(loss, x), "metrics": None}

    def own_settings(self, kind: str, name: str, mode: str = "token-mean") -> dict[str, Setting]:
        flags = {"algo.advantage.estimator": ESTIMATORS.get(name, name)}
        return off_default(
            loss_flags(name, mode, {}, False) if kind == "loss" else flags, lambda key: self.flag(key).default
        )

    def aggregate(self, mode: str, mask: Any, values: Any, whole: dict[str, int]) -> Loss:
        import torch
        from openrlhf.models import aggregate_loss

        by_token = chosen(mode, {"token-mean": True, "seq-mean-token-mean": False})
        x = torch.tensor(values, requires_grad=True)
        loss = aggregate_loss(x, torch.tensor(mask), by_token, **_sizes(whole))
        return {"loss": loss, "gradient": gradient_of(loss, x)}

    def value_loss(self, mode: str, cliprange: float, mask: Any, predictions: Any, **others: Any) -> ClippedLoss:
        import torch
        from openrlhf.models import ValueLoss

        x = torch.tensor(predictions, requires_grad=True)
        function = ValueLoss(cliprange, token_level_loss=mode == "token-mean")
        loss = function(x, *(torch.tensor(others[key]) for key in ("old_values", "returns")), torch.tensor(mask))
        return {"loss": loss, "gradient": gradient_of(loss, x)}

    def kl(self, name: str, log_probs: Any, ref_log_probs: Any) -> Divergence:
        import torch
        from openrlhf.models.utils import compute_approx_kl

        x, estimator = torch.tensor(log_probs, requires_grad=True), chosen(name.removesuffix("+"), KL)
        kl = compute_approx_kl(x, torch.tensor(ref_log_probs), kl_estimator=estimator, unbiased_gradient="+" in name)
        return {"kl": kl, "gradient": gradient_of(kl.sum(), x)}

    def kl_controller(self, options: Settings, updates: list[tuple[float, int]]) -> list[float]:
        controller, values = self._trainer(_controller_flags(options)).kl_ctl, []
        for kl, samples in updates:
            controller.update(kl, samples)
            values.append(controller.value)
        return values

    def from_logits(self, name: str, logits: Any, labels: list[int], dtype: str) -> PerPosition:
        import torch
        from openrlhf.models.utils import compute_entropy, log_probs_from_logits

        x = torch.tensor([logits], dtype=getattr(torch, dtype), requires_grad=True)
        values = compute_entropy(x) if name == "entropy" else log_probs_from_logits(x, torch.tensor([labels]))
        return {"values": values[0], "gradient": gradient_of(values.sum(), x)[0]}
