"""A plain training loop over given samples. It reads the few keys of verl's config that the run rules set."""

import math
from typing import Any

import torch

from rlconform.oracles import advantages
from rlconform.oracles.model import Model, Rows
from rlconform.oracles.probes import summarise_gradient
from rlconform.protocol.conventions import Conventions

Config = dict[str, Any]
Samples = list[dict[str, Any]]
Update = dict[str, float]  # The size of the clipped gradient, and of the move.


def _section(config: Config, name: str) -> Config:
    return {key.removeprefix(f"{name}."): value for key, value in config.items() if key.startswith(f"{name}.")}


class Learner:
    def __init__(self, role: str, path: str, optim: Config, total_steps: int, conventions: Conventions) -> None:
        self.role, self.model, self.optim, self.total_steps = role, Model(path), optim, total_steps
        fewest_axes = 2 if conventions["weight_decay"] == "matrices" else 0
        groups = [
            {"params": [weight], "weight_decay": optim["weight_decay"] if weight.ndim >= fewest_axes else 0.0}
            for weight in self.model.trained
        ]
        self.optimizer = torch.optim.AdamW(groups, betas=optim["betas"])

    def rate(self, step: int) -> float:
        """Steps count from 0, and so does the warm-up."""
        warm_up = self.optim["lr_warmup_steps"]
        warm_up = warm_up if warm_up > 0 else int(self.optim["lr_warmup_steps_ratio"] * self.total_steps)
        if step < warm_up:
            return self.optim["lr"] * step / warm_up
        if self.optim.get("lr_scheduler_type") != "cosine":
            return self.optim["lr"]
        floor, progress = self.optim["min_lr_ratio"], (step - warm_up) / (self.total_steps - warm_up)
        return self.optim["lr"] * (floor + (1 - floor) * math.cos(math.pi / 2 * progress) ** 2)

    def update(self, step: int, samples: Samples, settings: Config) -> Update:
        weights = self.model.trained
        self.model.clear_gradient()
        self.model.backward(self.role, samples, settings, False)
        torch.nn.utils.clip_grad_norm_(weights, self.optim["clip_grad"])
        before, gradient = torch.nn.utils.parameters_to_vector(weights), summarise_gradient(weights)[0]
        for group in self.optimizer.param_groups:
            group["lr"] = self.rate(step)
        self.optimizer.step()
        return {"gradient": gradient, "move": (torch.nn.utils.parameters_to_vector(weights) - before).norm().item()}


@torch.no_grad()
def _scores(model: Model, samples: Samples, temperature: float, key: str = "log_probs") -> Rows:
    return [model.score(sample, temperature, False)[key].tolist() for sample in samples]


def sft(path: str, steps: list[Samples], config: Config, conventions: Conventions) -> list[dict[str, list[Update]]]:
    learner = Learner("sft", path, _section(config, "optim"), len(steps), conventions)
    return [{"actor": [learner.update(step, samples, {})], "critic": []} for step, samples in enumerate(steps)]


def ppo(path: str, steps: list[Samples], config: Config, conventions: Conventions) -> list[dict[str, list[Update]]]:
    """Each step is one mini-batch, of samples that have a `score` and the sampler's `log_probs`."""
    algorithm, temperature = _section(config, "algorithm"), config["actor_rollout_ref.rollout.temperature"]
    settings: Config = _section(config, "actor_rollout_ref.actor") | {"temperature": temperature, **conventions}
    estimator, reference, updates = algorithm["adv_estimator"], Model(path), []
    if estimator == "rloo" and conventions["rloo_mode"]:
        settings["loss_agg_mode"] = conventions["rloo_mode"]
    actor, critic = Learner("actor", path, _section(settings, "optim"), len(steps), conventions), None
    if estimator == "gae":
        critic = Learner(
            "critic", config["critic.model.path"], _section(config, "critic.optim"), len(steps), conventions
        )

    for step, samples in enumerate(steps):
        old, frozen = _scores(actor.model, samples, temperature), _scores(reference, samples, temperature)
        beta = algorithm["kl_ctrl.kl_coef"] if algorithm["use_kl_in_reward"] else 0.0
        rewards = [[beta * (f - o) for o, f in zip(*rows, strict=True)] for rows in zip(old, frozen, strict=True)]
        for row, sample in zip(rewards, samples, strict=True):
            row[-1] += sample["score"]

        values = _scores(critic.model, samples, 1.0, "values") if critic else []
        groups: list[Any] = [tuple(sample["prompt"]) for sample in samples]
        problem = advantages.Problem(rewards, values, groups, [], algorithm, conventions=conventions)
        fields = {
            "old_log_probs": old,
            "ref_log_probs": frozen,
            "advantages": advantages.ADVANTAGES[estimator](problem),
        }
        if critic:
            fields |= {"old_values": values, "returns": advantages.gae_returns(problem)}
        if threshold := algorithm.get("rollout_correction.rollout_is_threshold"):
            fields["weights"] = [
                [min(math.exp(o - s), threshold) for o, s in zip(row, sample["log_probs"], strict=True)]
                for row, sample in zip(old, samples, strict=True)
            ]

        batch = [sample | {name: rows[row] for name, rows in fields.items()} for row, sample in enumerate(samples)]
        epochs = range(settings.get("ppo_epochs", 1))
        of_critic = [critic.update(step, batch, _section(config, "critic")) for _ in epochs] if critic else []
        updates.append({"actor": [actor.update(step, batch, settings) for _ in epochs], "critic": of_critic})
    return updates
