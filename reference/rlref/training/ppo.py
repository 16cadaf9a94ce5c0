"""The one RL loop, under both entrypoints: sample, score, estimate advantages, update."""

import math
import random
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean
from typing import Any

import torch
from omegaconf import DictConfig

from rlref import algorithms
from rlref.algorithms.inputs import LOSS_ARGUMENTS, check_custom_keys, parameters
from rlref.algorithms.masked import masked_mean
from rlref.config import PPOConfig, omega_conf_to_dataclass
from rlref.config.schema import LearnerConfig, PolicyLossConfig, SamplingConfig
from rlref.errors import ConfigError
from rlref.tokens.episode import check_format
from rlref.training import reporting
from rlref.training.batch import Batch, Sample, padded
from rlref.training.engine import Engine, LossFunction
from rlref.training.loop import Loop, Metrics
from rlref.training.reward import PENALTY, RewardManager
from rlref.training.rollout import Rollout
from rlref.training.worker import ActorRolloutRefWorker, split_of

GREEDY = SamplingConfig(do_sample=False)
HOPELESS = 1000  # Prompts in a row, and at least the whole dataset, that the group filter may drop.


@dataclass
class Trial(Sample):
    """A sample, with how it came about and how it was judged."""

    log_probs: Sequence[float] = ()
    turns: int = 1
    source: Any = None
    truth: Any = None
    scores: Any = None
    calls: int = 0
    failures: Sequence[str] = ()

    @property
    def reward(self) -> float:
        return self.scores["score"] + self.scores.get(PENALTY, 0.0)

    @property
    def extras(self) -> dict[str, float]:
        return {key: value for key, value in self.scores.items() if key not in ("score", "pred", PENALTY)}


def train(
    config: DictConfig, settings: PPOConfig, tokenizer: Any, processor: Any, train_set: Any, val_set: Any
) -> None:
    reward = RewardManager(settings, tokenizer)
    for row in (*getattr(train_set, "rows", ()), *getattr(val_set, "rows", ())):
        reward.check(row.values, row)
    PPOLoop(config, settings, reward, train_set, val_set).run()


class PPOLoop(Loop):
    config: PPOConfig

    def __init__(self, raw: DictConfig, config: PPOConfig, reward: RewardManager, train_set: Any, val_set: Any) -> None:
        self.actor_config, self.sampling = config.actor_rollout_ref.actor, config.actor_rollout_ref.rollout
        super().__init__(config, train_set, val_set, self.sampling.seed)
        self.reward, self.validates_first = reward, config.trainer.val_before_train
        estimator = algorithms.get_adv_estimator_fn(config.algorithm.adv_estimator)
        loss = algorithms.get_policy_loss_fn(self.actor_config.policy_loss.loss_mode)
        check_custom_keys(config.algorithm.custom, estimator, loss)
        self.estimator_takes = set(parameters(estimator))
        self.inputs = self.estimator_takes | set(parameters(loss, LOSS_ARGUMENTS))
        with_ref = config.algorithm.use_kl_in_reward or self.actor_config.use_kl_loss or "ref_log_prob" in self.inputs
        self.worker = ActorRolloutRefWorker(raw.actor_rollout_ref, self.ranks, with_ref)
        self.worker.init_model()
        self.worker.init_sampler(self.sampling, config.data.max_prompt_length + config.response_length)
        self.rollout = Rollout(config, self.worker.model_config, self.worker.generate)
        if self.rollout.tools and self.sampling.agent.default_agent_loop != "single_turn_agent":
            check_format(self.rollout.builder, self.rollout.tools, self.sampling.multi_turn.format)
        self.engines["actor"] = self.worker.actor
        if config.use_critic:
            critic, model_config = config.critic, omega_conf_to_dataclass(raw.critic.model)
            self.engines["critic"] = Engine(
                model_config, self.ranks, critic.fsdp, split_of(critic), critic.optim, critic=True
            )
        for engine in self.engines.values():
            engine.scorer.remove_dropout()
        self.contents = {"actor": self.actor_config.checkpoint, "critic": config.critic.checkpoint}
        self.state |= {"kl_coef": config.algorithm.kl_ctrl.kl_coef, "rows_skipped": 0}
        self.correction = config.algorithm.rollout_correction
        if self.correction.loss_type == "reinforce":
            self.actor_config = replace(self.actor_config, policy_loss=PolicyLossConfig(loss_mode="gpg"))

    def _try(self, dataset: Any, indices: Sequence[int], sampling: SamplingConfig, seed: str) -> list[Trial]:
        """`sampling.n` scored samples of each row, in order. Each rank samples its share, and learns of the others'."""
        rank, size = self.ranks.rank, self.ranks.size
        # A batch that spans two epochs may have a row twice.
        counts, keys = Counter[int](), []
        for index in indices:
            keys.append(f"{seed} {index}" + (f" {counts[index]}" if counts[index] else ""))
            counts[index] += 1
        items = {key: dataset[index] for key, index in zip(keys[rank::size], indices[rank::size], strict=True)}
        own = []
        for item, episodes in zip(items.values(), self.rollout(items, sampling), strict=True):
            about = item.get(self.config.data.reward_fn_key), item.get("reward_model", {}).get("ground_truth")
            for e in episodes:
                sample = e.prompt_ids, e.response_ids, e.mask, e.features, rank
                scores = self.reward(
                    item, e.response_ids, e.prompt_ids, num_turns=2 * e.turns, tool_rewards=e.tool_rewards
                )
                own.append(Trial(*sample, e.log_probs, e.turns, *about, scores, e.calls, e.failures))
        everyone = self.ranks.gather([replace(trial, features={}) for trial in own])
        everyone[rank] = own
        n = sampling.n
        return [everyone[place % size][place // size * n + k] for place in range(len(indices)) for k in range(n)]

    def _filter_groups(self, step: int, indices: list[int], trials: list[Trial]) -> tuple[list[int], list[Trial]]:
        """Each prompt whose samples all score alike gives way to the next row. Yu et al., arXiv:2503.14476."""
        config, data, n = self.config.algorithm.filter_groups, self.config.data, self.sampling.n
        limit = config.max_num_gen_batches * (data.gen_batch_size or data.train_batch_size)
        kept_indices, kept, drawn = list[int](), list[Trial](), 0
        while True:
            for place, index in enumerate(indices):
                group = trials[place * n : (place + 1) * n]
                if n == 1 or len({_filtered_value(trial, config.metric) for trial in group}) > 1:
                    kept_indices.append(index)
                    kept += group
            drawn += len(indices)
            if not (missing := data.train_batch_size - len(kept_indices)):
                return kept_indices, kept
            if drawn + missing > limit > 0 or (not kept and drawn >= max(len(self.train_set), HOPELESS)):
                problem = f"only {len(kept_indices)} of {drawn} prompts had samples that differ in {config.metric}."
                fix = "Raise max_num_gen_batches or rollout.n, or use rows that the model sometimes gets right."
                raise ConfigError("algorithm.filter_groups", f"in step {step}, {problem} {fix}")
            indices = self._indices(step, missing)
            self.state["rows_skipped"] += missing
            trials = self._try(self.train_set, indices, self.sampling, f"step {step} after {drawn}")

    def train_step(self, step: int, indices: list[int]) -> Metrics:
        n, device, skipped = self.sampling.n, self.ranks.device, self.state["rows_skipped"]
        with self.timed("gen"):
            self.worker.update_sampling_weights()
            trials = self._try(self.train_set, indices, self.sampling, f"step {step}")
            if self.config.algorithm.filter_groups.enable:
                indices, trials = self._filter_groups(step, indices, trials)
            batch = Batch(trials, device)
            batch["index"] = [row // n for row in range(len(trials))]
            batch["rollout_log_probs"] = padded([trial.log_probs for trial in trials], torch.float32).to(device)
            batch["token_level_scores"] = padded(list(map(_on_last_sampled, trials)), torch.float32).to(device)
            batch["step"] = step
            if "reward_extra" in self.inputs:
                names = dict.fromkeys(name for trial in trials for name in trial.extras)
                columns = {name: [trial.extras.get(name, math.nan) for trial in trials] for name in names}
                batch["reward_extra"] = {name: torch.tensor(column).to(device) for name, column in columns.items()}
            if "reward_baselines" in self.inputs:
                greedy = [trial.reward for trial in self._try(self.train_set, indices, GREEDY, "")]
                batch["reward_baselines"] = torch.tensor(greedy).repeat_interleave(n).to(device)
        self.worker.release_sampler()
        self._dump(self.config.trainer.rollout_data_dir, step, trials)
        metrics = self.learn(step, batch)
        if self.config.algorithm.filter_groups.enable:
            metrics["training/filter_groups/evicted_samples"] = self.state["rows_skipped"] - skipped
        return metrics | reporting.batch_metrics(batch, self.config.response_length)

    def learn(self, step: int, batch: Batch) -> Metrics:
        actor, algorithm, metrics = self.actor_config, self.config.algorithm, Metrics()
        # A single update is on-policy, and its own forward pass gives the old log-probabilities.
        on_policy = actor.ppo_epochs == 1 and actor.ppo_mini_batch_size == self.config.data.train_batch_size
        compares = algorithm.use_kl_in_reward or self.correction.rollout_is or self.correction.rollout_rs
        needs_old = not on_policy or compares or "old_log_probs" in self.estimator_takes
        if "entropy" in self.estimator_takes or (needs_old and not self.correction.bypass_mode):
            with self.timed("old_log_prob"):
                scored = self.worker.actor.infer(batch, entropy="entropy" in self.estimator_takes)
                batch |= {"old_log_probs": scored["log_probs"], "entropy": scored.get("entropy")}
        if self.correction.bypass_mode:
            batch["old_log_probs"] = batch["rollout_log_probs"]
        if self.worker.with_ref:
            with self.timed("ref"):
                batch["ref_log_prob"] = self.worker.compute_ref_log_prob(batch)
        if "critic" in self.engines:
            with self.timed("values"):
                batch["values"] = self.engines["critic"].infer(batch)["values"]
        with self.timed("adv"):
            metrics |= add_advantages(batch, algorithm, self.state)
        if "critic" in self.engines:
            with self.timed("update_critic"):
                loss = partial(algorithms.value_loss, self.config.critic)
                metrics |= self._update("critic", self.config.critic, loss, batch)
        if step >= self.config.trainer.critic_warmup:
            with self.timed("update_actor"):
                loss = partial(algorithms.ppo_loss, actor, **{**algorithm.custom, "custom": algorithm.custom})
                metrics |= self._update("actor", actor, loss, batch)
        return metrics

    def _update(self, role: str, config: LearnerConfig, loss: LossFunction, batch: Batch) -> Metrics:
        engine, n, history = self.engines[role], self.sampling.n, defaultdict(list)
        history["lr"].append(engine.start_step(self.planned))
        prompts = list(range(len(batch.samples) // n))
        for epoch in range(config.ppo_epochs):
            if config.shuffle:  # Whole groups, so that their responses can still share the prompt.
                random.Random(f"{config.data_loader_seed} {int(engine.steps)} {epoch}").shuffle(prompts)
            for start in range(0, len(prompts), config.ppo_mini_batch_size):
                chosen = prompts[start : start + config.ppo_mini_batch_size]
                rows = [prompt * n + k for prompt in chosen for k in range(n)]
                if role == "actor" and self.correction.bypass_mode:
                    self._weigh_by_the_current_policy(batch, rows)
                for key, value in engine.update(batch, rows, loss, entropy=role == "actor").items():
                    history[key].append(value)
        return {key if "/" in key else f"{role}/{key}": fmean(values) for key, values in history.items()}

    def _weigh_by_the_current_policy(self, batch: Batch, rows: list[int]) -> None:
        """In bypass mode, for one mini-batch. PPO's ratio is the importance weight already, and REINFORCE has none."""
        config, mask = self.correction, batch["response_mask"]
        weighs = config.rollout_is and config.loss_type == "reinforce"
        if not weighs and not config.rollout_rs:
            return
        current = self.worker.actor.infer(batch, rows=rows)["log_probs"]
        arguments = current[rows], batch["rollout_log_probs"][rows], mask[rows], config
        weights = algorithms.compute_rollout_is_weights(*arguments) if weighs else 1.0
        batch["rollout_is_weights"] = torch.zeros_like(current)
        batch["rollout_is_weights"][rows] = weights * algorithms.compute_rollout_rejection_mask(*arguments)

    def validate(self, step: int) -> Metrics:
        self.worker.update_sampling_weights()
        trials = self._try(self.val_set, range(len(self.val_set)), self.sampling.val_kwargs, f"validation {step}")
        self._dump(self.config.trainer.validation_data_dir, step, trials)
        return reporting.validation_metrics(trials, self.sampling.val_kwargs.n)

    def _dump(self, folder: str | None, step: int, trials: Sequence[Trial]) -> None:
        if folder and self.ranks.leads:
            reporting.dump_trials(folder, step, trials, self.reward.tokenizer)


def _filtered_value(trial: Trial, metric: str | None) -> Any:
    if metric in ("reward", "seq_reward"):
        return trial.reward
    if metric not in trial.scores:
        known = ", ".join(["reward", *trial.extras])
        raise ConfigError("algorithm.filter_groups.metric", f"the reward has no {metric!r}. Choose from: {known}.")
    return trial.scores[metric]


def _on_last_sampled(trial: Trial) -> list[float]:
    """The score belongs to the last token that the policy chose."""
    last = max((place for place, live in enumerate(trial.mask) if live), default=-1)
    return [trial.reward if place == last else 0.0 for place in range(len(trial.mask))]


def add_advantages(batch: dict[str, Any], config: Any, state: dict[str, Any]) -> Metrics:
    """From scores to rewards, importance weights, advantages and returns. `state` holds the KL coefficient."""
    metrics: Metrics = {}
    batch["token_level_rewards"] = batch["token_level_scores"]
    if config.use_kl_in_reward:
        controller = algorithms.get_kl_controller(config.kl_ctrl)
        controller.value = state["kl_coef"] if config.kl_ctrl.type == "adaptive" else controller.value
        metrics = algorithms.apply_kl_penalty(batch, controller, config.kl_penalty)
        state["kl_coef"] = controller.value
    batch["advantages"], batch["returns"] = algorithms.compute_advantage(batch, config)
    correction = config.rollout_correction
    if (correction.rollout_is or correction.rollout_rs) and not correction.bypass_mode:
        metrics |= _correct(batch, correction)
    return metrics


def _correct(batch: Any, config: Any) -> Metrics:
    """After the advantages, so that a response keeps its reward when its last token is rejected."""
    old, sampled, mask = batch["old_log_probs"], batch["rollout_log_probs"], batch["response_mask"]
    watched = {"kl": sampled - old}
    if config.rollout_is:
        weights = algorithms.compute_rollout_is_weights(old, sampled, mask, config)
        batch["rollout_is_weights"] = watched["rollout_is_mean"] = weights
    if config.rollout_rs:
        kept = batch["response_mask"] = algorithms.compute_rollout_rejection_mask(old, sampled, mask, config)
        masks = zip(batch.samples, kept.int().tolist(), strict=True)
        batch.samples = [replace(sample, mask=bits[: len(sample.mask)]) for sample, bits in masks]
        watched["rollout_rs_masked_fraction"] = ~kept
    return {f"rollout_corr/{name}": masked_mean(values, mask).item() for name, values in watched.items()}
