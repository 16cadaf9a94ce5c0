"""SkyRL's advantages, through its trainer, and the losses of its registry."""

from operator import attrgetter
from typing import Any

from rlconform.backends.keys import chosen, off_default, require_first_trainer, require_well_formed
from rlconform.backends.skyrl.stack import ESTIMATORS, KL, Configs, aligned_right, batch_of, loss_keys, of_algorithm
from rlconform.backends.tensors import gradient_of
from rlconform.protocol import Unsupported
from rlconform.protocol.maths import Advantages, ClippedLoss, Divergence, LossWithMetrics, PerPosition, Setting, Weights
from rlconform.protocol.request import Settings
from rlconform.standins import STITCHED


def _controller_keys(options: Settings, prefix: str = "") -> Settings:
    names = {"type": "kl_ctrl.type", "kl_coef": "kl_loss_coef", "target_kl": "kl_ctrl.kl_target"}
    return of_algorithm(
        **{name: options.get(prefix + key) for key, name in (names | {"horizon": "kl_ctrl.horizon"}).items()}
    )


class Maths(Configs):
    def advantage(self, route: str, name: str, options: Settings, mask: Any, **fields: Any) -> Advantages:
        from skyrl.backends.skyrl_train.utils import ppo_utils

        rewards, lengths, groups = (fields[key] for key in ("rewards", "lengths", "groups"))
        if route == "keywords" or fields.keys() & {"dtype", "mask_dtype", "container"}:
            raise Unsupported("SkyRL's trainer makes the tensors and the ids that its estimators get")
        if route != "function":
            require_first_trainer(route)
            if not options.get("use_kl_in_reward"):
                raise Unsupported("SkyRL's trainer is the only route to its advantages")
        require_well_formed(rewards, lengths, groups)
        if not any(lengths):
            raise Unsupported("SkyRL's trainer takes no batch without a token")
        keys = _controller_keys(options, "kl_ctrl.") | of_algorithm(
            advantage_estimator=ESTIMATORS.get(name, name),
            gamma=options.get("gamma"),
            lambd=options.get("lam"),
            grpo_norm_by_std=options.get("norm_adv_by_std_in_grpo", True),
            advantage_batch_normalize=options.get("whiten_advantages"),
            kl_estimator_type=chosen(options.get("kl_penalty", "kl"), KL),
            loss_reduction="token_mean",
        )
        STITCHED.use()
        trainer = self.trainer(keys, len(mask))
        masks, scores = ([row[:length] for row, length in zip(rows, lengths, strict=True)] for rows in (mask, rewards))
        batch = batch_of(trainer, [[48]] * len(mask), [[48] * length for length in lengths], masks, scores)
        batch.metadata["uids"], batch["values"] = groups, aligned_right(fields["values"], lengths)
        before, answer = (
            {key: batch[key].clone() for key in ("rewards", "values", "response_mask")},
            Advantages(advantages=[]),
        )
        if options.get("use_kl_in_reward"):
            batch["action_log_probs"] = aligned_right(fields["old_log_probs"], lengths)
            batch["base_action_log_probs"] = aligned_right(fields["ref_log_probs"], lengths)
            trainer.reward_kl_controller = ppo_utils.get_kl_controller(trainer.cfg.trainer.algorithm)
            batch = trainer.apply_reward_kl_penalty(batch)
            answer |= {"kl": trainer.all_metrics["loss/avg_kl"], "kl_coef": trainer.reward_kl_controller.value}
        batch = trainer.compute_advantages_and_returns(batch)
        if options.get("whiten_advantages"):  # The same method then divides by the number of tokens, for the loss.
            batch = trainer._normalize_advantages(batch, [(0, len(mask))])
            batch["advantages"] *= batch["loss_mask"].sum()
        changed = [key for key in before if not before[key].nan_to_num().equal(batch[key].nan_to_num())]
        return answer | {"advantages": batch["advantages"], "returns": batch["returns"], "changed": changed}

    def policy_loss(
        self, name: str, mode: str, options: Settings, mask: Any, weights: Any = None, whole: Any = None, **fields: Any
    ) -> LossWithMetrics:
        """SkyRL's losses are sums. Its trainer makes means of them by scaling the advantages."""
        import torch
        from skyrl.backends.skyrl_train.utils import ppo_utils

        if whole:
            raise Unsupported("SkyRL's trainer scales a whole batch before it is split: see the update rules")
        config = self.config(loss_keys(name, mode, options, bool(weights), len(mask[0]))).trainer.algorithm
        dtype, live = getattr(torch, fields.pop("dtype", "float32")), torch.tensor(mask).float()
        x, old, advantages = (
            torch.tensor(fields[key], dtype=dtype) for key in ("log_probs", "old_log_probs", "advantages")
        )
        STITCHED.use()
        scaled = ppo_utils.apply_loss_reduction_to_advantages_minibatch(
            advantages, live, config.loss_reduction, len(mask), config.max_seq_len
        )
        sampled = old - torch.tensor(weights).log().where(live > 0, 0) if weights else old
        function = ppo_utils.PolicyLossRegistry.get(config.policy_loss_type)
        torch.manual_seed(0)
        loss, _ = function(x.requires_grad_(), old, scaled, config=config, loss_mask=live, rollout_logprobs=sampled)
        return {"loss": loss, "gradient": gradient_of(loss, x), "metrics": None}

    def own_settings(self, kind: str, name: str, mode: str = "token-mean") -> dict[str, Setting]:
        keys = of_algorithm(advantage_estimator=ESTIMATORS.get(name, name), grpo_norm_by_std=name == "grpo")
        if kind == "loss":
            keys = loss_keys(name, mode, {}, False, 1 if mode == "seq-mean-token-sum-norm" else None)
        return off_default(keys, lambda key: attrgetter(key)(self.config({})))

    def value_loss(self, mode: str, cliprange: float, mask: Any, predictions: Any, **others: Any) -> ClippedLoss:
        import torch
        from skyrl.backends.skyrl_train.utils.ppo_utils import ppo_critic_loss

        if mode != "seq-mean-token-mean":
            raise Unsupported("SkyRL's critic has one way to aggregate")
        x, config = torch.tensor(predictions, requires_grad=True), self.config(of_algorithm(value_clip=cliprange))
        old, returns = (torch.tensor(others[key]) for key in ("old_values", "returns"))
        loss, clipped = ppo_critic_loss(x, old, returns, config.trainer.algorithm, torch.tensor(mask))
        return {"loss": loss, "gradient": gradient_of(loss, x), "clipped": clipped}

    def kl(self, name: str, log_probs: Any, ref_log_probs: Any) -> Divergence:
        import torch
        from skyrl.backends.skyrl_train.utils.ppo_utils import compute_approx_kl

        x = torch.tensor(log_probs, requires_grad=True)
        kl = compute_approx_kl(x, torch.tensor(ref_log_probs), kl_estimator_type=chosen(name, KL))
        return {"kl": kl, "gradient": gradient_of(kl.sum(), x)}

    def kl_controller(self, options: Settings, updates: list[tuple[float, int]]) -> list[float]:
        from skyrl.backends.skyrl_train.utils.ppo_utils import get_kl_controller

        controller, values = get_kl_controller(self.config(_controller_keys(options)).trainer.algorithm), []
        for kl, samples in updates:
            controller.update(kl, samples)
            values.append(controller.value)
        return values

    def from_logits(self, name: str, logits: Any, labels: list[int], dtype: str) -> PerPosition:
        import torch
        from skyrl.backends.skyrl_train.utils.torch_utils import chunked_entropy_from_logits, logprobs_from_logits

        x = torch.tensor([logits], dtype=getattr(torch, dtype), requires_grad=True)
        if name == "entropy":
            values = chunked_entropy_from_logits(x, requires_grad=True)
        else:
            values = logprobs_from_logits(x, torch.tensor([labels]))
        return {"values": values[0], "gradient": gradient_of(values.sum(), x)[0]}

    def importance_weights(self, options: Settings, mask: Any, old_log_probs: Any, rollout_log_probs: Any) -> Weights:
        import torch
        from skyrl.backends.skyrl_train.utils.off_policy_correction_utils import compute_off_policy_correction

        level, bound = options["rollout_is"], options["rollout_is_threshold"]
        if isinstance(bound, str) or options.get("rollout_is_batch_normalize"):
            raise Unsupported("SkyRL's importance weights have one bound, and are not normalised")
        keys = {"tis_ratio_type": level, f"{level}_tis_ratio_clip_high": bound}
        config = self.config(of_algorithm(**{f"off_policy_correction.{key}": value for key, value in keys.items()}))
        old = torch.tensor(old_log_probs, requires_grad=True)
        weights, *_ = compute_off_policy_correction(
            old, torch.tensor(rollout_log_probs), torch.tensor(mask), config.trainer.algorithm.off_policy_correction
        )
        return {"weights": weights.expand_as(old), "requires_grad": weights.requires_grad}
