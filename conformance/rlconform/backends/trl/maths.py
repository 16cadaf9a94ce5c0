"""TRL computes its advantages and losses inside its trainers."""

import math
from typing import Any

from rlconform.backends.keys import off_default, require_first_trainer, require_well_formed
from rlconform.backends.tensors import gradient_of
from rlconform.backends.trl.settings import loss_arguments
from rlconform.backends.trl.trainers import Trainers, script_sampler
from rlconform.protocol import NotAdapted, Unsupported
from rlconform.protocol.maths import Advantages, Divergence, LossWithMetrics, PerPosition, Setting
from rlconform.protocol.request import Settings
from rlconform.standins import REQUEST_VALUES


class Maths(Trainers):
    def advantage(
        self,
        route: str,
        name: str,
        options: Settings,
        rewards: Any,
        lengths: list[int],
        groups: list[Any],
        **others: Any,
    ) -> Advantages:
        if route == "keywords" or "dtype" in others or "mask_dtype" in others:
            raise Unsupported("TRL takes rewards as Python numbers, and makes its own masks")
        if route != "function":
            require_first_trainer(route)
            raise NotAdapted("TRL's trainers are the only route to its advantages, and the run rules judge their KL")
        require_well_formed(rewards, lengths, groups)
        if any(math.isnan(sum(row)) for row in rewards):
            raise Unsupported("to TRL a NaN means that the function does not score this row")
        if options.get("whiten_advantages") and 0 in lengths:
            raise Unsupported("TRL's samplers never abort a request")
        size = len(rewards) // len(set(groups))
        arguments = {"num_generations": size, "per_device_train_batch_size": size, "beta": 0.0}
        if name == "grpo":
            arguments |= {"scale_rewards": options.get("norm_adv_by_std_in_grpo", True)}
        else:
            arguments |= {"normalize_advantages": options.get("whiten_advantages", False)}
        trainer = self.kept_trainer(name.upper(), **arguments)
        samples = ([48] * max(length, 1) for length in lengths)
        script_sampler(trainer, lambda *_: (ids := next(samples), [-1.0] * len(ids)))
        batch = trainer._generate_and_score_completions([{"prompt": "?", "score": sum(row)} for row in rewards])
        return {"advantages": batch["advantages"][:, None]}

    def own_settings(self, kind: str, name: str, mode: str = "token-mean") -> dict[str, Setting]:
        import trl

        if kind == "estimator":
            return {"trainer": {"value": f"{name.upper()}Trainer", "default": None}}
        given = loss_arguments(name, mode, {})
        for key in ("router_aux_loss_coef", "vllm_importance_sampling_mode", "use_bias_correction_kl"):  # Other terms.
            del given[key]
        if given["epsilon_high"] == given["epsilon"]:
            del given["epsilon_high"]
        return off_default(given, lambda key: getattr(trl.GRPOConfig, key))

    def _loss(self, arguments: Settings, log_probs: Any, mask: Any, **fields: Any) -> Any:
        """GRPO's, where the model gives these `log_probs`."""
        trainer = self.kept_trainer("GRPO", **arguments)
        inputs = dict.fromkeys(("prompt_ids", "prompt_mask", "completion_ids", "completion_mask"), mask)
        trainer.use_vllm, trainer.current_gradient_accumulation_steps = "sampling_per_token_logps" in fields, 1
        scored = (log_probs, log_probs.detach(), None)
        with REQUEST_VALUES.patch(trainer, _get_per_token_logps_and_entropies=lambda *_, **__: scored):
            return trainer.compute_loss(trainer.model, inputs | fields | {"num_items_in_batch": mask.sum()})

    def policy_loss(
        self,
        name: str,
        mode: str,
        options: Settings,
        mask: Any,
        weights: Any = None,
        whole: Any = None,
        **fields: Any,
    ) -> LossWithMetrics:
        import torch

        if whole:
            raise Unsupported("TRL's trainer splits a batch itself: see the update rules")
        dtype = getattr(torch, fields.pop("dtype", "float32"))
        x, old, advantages = (
            torch.tensor(fields[key], dtype=dtype) for key in ("log_probs", "old_log_probs", "advantages")
        )
        inputs = {"advantages": advantages, "old_per_token_logps": old}
        if weights:  # TRL derives them from the sampler's log-probabilities.
            inputs["sampling_per_token_logps"] = old - torch.tensor(weights).log()
        arguments = loss_arguments(name, mode, options) | {"max_completion_length": len(mask[0])}
        loss = self._loss(arguments, x.requires_grad_(), torch.tensor(mask), **inputs)
        return {"loss": loss, "gradient": gradient_of(loss, x), "metrics": None}

    def kl(self, name: str, log_probs: Any, ref_log_probs: Any) -> Divergence:
        """The loss of each token alone, without an advantage."""
        import torch

        if name not in ("k3", "low_var_kl"):
            raise Unsupported("TRL's loss has only k3")
        x, reference, one = torch.tensor(log_probs, requires_grad=True), torch.tensor(ref_log_probs), torch.ones(1, 1)
        arguments = {"beta": 1.0, "use_bias_correction_kl": False}
        terms = [
            self._loss(arguments, own, one, advantages=0 * one, ref_per_token_logps=other)
            for own, other in zip(x.view(-1, 1, 1), reference.view(-1, 1, 1), strict=True)
        ]
        values: Any = torch.stack(terms).view_as(x)
        return {"kl": values, "gradient": gradient_of(values.sum(), x)}

    def from_logits(self, name: str, logits: Any, labels: list[int], dtype: str) -> PerPosition:
        import torch
        from trl.trainer.utils import entropy_from_logits, selective_log_softmax

        x: Any = torch.tensor([logits], dtype=getattr(torch, dtype), requires_grad=True)
        values = entropy_from_logits(x) if name == "entropy" else selective_log_softmax(x, torch.tensor([labels]))
        return {"values": values[0], "gradient": gradient_of(values.sum(), x)[0]}
