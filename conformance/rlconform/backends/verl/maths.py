"""verl's two trainers, taken through the step that turns rewards into advantages."""

import copy
from collections import defaultdict
from typing import Any
from unittest import mock

from rlconform.backends.intercept import find, run_until
from rlconform.backends.maths import Maths
from rlconform.backends.verl.entrypoints import Entrypoints
from rlconform.backends.verl.queue import in_memory_queue

NEEDS: dict[str, dict[str, Any]] = {
    "dro": {"actor_rollout_ref.actor.policy_loss.dro_beta": 0.1},
    "gdpo": {"algorithm.gdpo_reward_keys": ["score"]},
    **{
        name: {"actor_rollout_ref.actor.calculate_sum_pi_squared": True}
        for name in ("optimal_token_baseline", "tir_optimal_token_baseline")
    },
}


class VerlMaths(Entrypoints, Maths):
    def needs_of(self, name: str) -> dict[str, Any]:
        return NEEDS.get(name, {})

    def weights_of(self, config: Any, old_log_probs: Any, rollout_log_probs: Any, mask: Any) -> Any:
        add = find(
            "rollout correction", "verl.trainer.ppo.rollout_corr_helper:compute_rollout_correction_and_add_to_batch"
        )
        tensors = {"old_log_probs": old_log_probs, "rollout_log_probs": rollout_log_probs, "response_mask": mask}
        return add(find("DataProto", "verl:DataProto").from_dict(tensors), config)[0].batch["rollout_is_weights"]

    def idle_trainer(self, entrypoint: str, config: Any) -> Any:
        """A trainer that `main` built and that has no workers yet, now under `config`."""
        trainer = copy.copy(self.idle(entrypoint))
        trainer.config, trainer.global_steps = config, 1
        trainer.kl_ctrl_in_reward = self.public("get_kl_controller")(config.algorithm.kl_ctrl)
        return trainer

    def through_trainer(self, route: str, config: Any, batch: dict[str, Any], lengths: list[int]) -> dict[str, Any]:
        import torch

        groups = list(dict.fromkeys(batch["index"]))
        config.actor_rollout_ref.rollout.n = len(lengths) // len(groups)
        trainer = self.idle_trainer(route, config)
        batch["rm_scores"] = batch.pop("token_level_rewards")
        in_response = torch.arange(batch["rm_scores"].shape[1]) < torch.tensor(lengths)[:, None]
        result, metrics = (_through_v0 if route == "v0" else _through_v1)(
            trainer, batch, in_response.to(self.device), groups
        )
        return {
            **result,
            "kl": metrics.get("actor/reward_kl_penalty"),
            "kl_coef": float(trainer.kl_ctrl_in_reward.value),
        }


def _through_v0(trainer: Any, batch: dict[str, Any], in_response: Any, groups: list[Any]) -> tuple[Any, Any]:
    """The real `fit`, up to its first update. The workers' answers come from the request."""
    import numpy as np
    import torch
    from verl import DataProto

    waiting = defaultdict(list)
    for row, group in enumerate(batch["index"]):
        waiting[group].append(row)
    first_rows = {group: rows[0] for group, rows in waiting.items()}

    def generate(prompts: Any) -> Any:
        sampled = prompts.non_tensor_batch.get(
            "__do_sample__", [prompts.meta_info.get("do_sample", True)] * len(prompts)
        )
        asked = list(zip(prompts.non_tensor_batch["raw_prompt"], sampled, strict=True))
        rows = torch.tensor([waiting[group].pop(0) if sample else first_rows[group] for group, sample in asked])
        scores = batch["rm_scores"][rows]
        ones = torch.ones(len(rows), 1, dtype=torch.long, device=in_response.device)
        for place in (place for place, (_, sample) in enumerate(asked) if not sample):
            scores[place] = 0
            scores[place, 0] = batch["reward_baselines"][rows[place]]
        mask = torch.cat([ones, in_response[rows].long()], 1)
        tensors = {
            "prompts": ones,
            "responses": mask[:, 1:],
            "input_ids": mask,
            "attention_mask": mask,
            "position_ids": mask,
        }
        tensors |= {"response_mask": batch["response_mask"][rows], "rm_scores": scores, "row": rows}
        extras = (
            {"score": np.array(scores.sum(-1).tolist())} if trainer.config.algorithm.adv_estimator == "gdpo" else {}
        )
        others = {"multi_modal_inputs": np.array([{}] * len(rows)), **extras}
        return DataProto.from_dict(tensors, others, {"timing": {}, "reward_extra_keys": list(extras)})

    def worker(**fields: str) -> Any:
        return lambda data: DataProto.from_dict(
            {name: batch[field][data.batch["row"]] for name, field in fields.items()}
        )

    old = worker(old_log_probs="old_log_probs", entropys="values", sum_pi_squared="sum_pi_squared")
    settings = trainer.config.trainer
    settings.logger = []
    settings.val_before_train = False
    settings.resume_mode = "disable"
    settings.balance_batch = False
    vars(trainer).update(
        train_dataloader=[{"dummy_tensor": torch.zeros(len(groups), 1), "raw_prompt": np.array(groups, dtype=object)}],
        async_rollout_manager=mock.Mock(generate_sequences=generate),
        async_rollout_mode=True,
        checkpoint_manager=mock.Mock(),
        actor_rollout_wg=mock.Mock(),
        use_critic=True,
        use_reference_policy="ref_log_prob" in batch,
        _compute_old_log_prob=lambda data: (old(data), 0.0),
        _compute_ref_log_prob=worker(ref_log_prob="ref_log_prob"),
        _compute_values=worker(values="values"),
    )
    call = run_until(trainer, "_update_critic", trainer.fit)
    data = call["args"][0].batch
    return {key: data[key][data["row"].argsort()] for key in ("advantages", "returns")}, call["locals"].get(
        "metrics", {}
    )


def _through_v1(trainer: Any, batch: dict[str, Any], in_response: Any, groups: list[Any]) -> tuple[Any, Any]:
    """Its advantage step, on a queue that holds every field that an estimator could ask for."""
    import torch

    keys = [f"{group}_{row}_0" for row, group in enumerate(batch["index"])]
    metrics = dict[str, Any]()
    with in_memory_queue() as queue:
        for row, key in enumerate(keys):
            fields = {
                name: value[row][in_response[row]] if value.dim() > 1 else value[row]
                for name, value in batch.items()
                if name != "index"
            }
            ones = torch.ones_like(fields["response_mask"])
            extras = {
                "prompts": ones[:1],
                "responses": ones,
                "extra_fields": {"reward_extra_info": {"score": fields["rm_scores"].sum().item()}},
            }
            queue.kv_put(key, "train", {**fields, **extras, "uid": batch["index"][row]})
        trainer._compute_advantage(queue.meta(keys, "train"), metrics)
        return {name: [queue.rows["train", key][name] for key in keys] for name in ("advantages", "returns")}, metrics
