"""A training step's metrics, against the batch that it trained on."""

from collections.abc import Callable
from dataclasses import replace
from math import exp
from statistics import fmean

from rlconform.laws.metrics import DEFINITIONS, RECOMPUTED, Metrics, all_live, expect_reported, summary
from rlconform.protocol.record import Row
from rlconform.protocol.settings import ACTOR
from rlconform.rules.run.runs import VARIANTS
from rlconform.rules.shared.checkpoints import small_weights, value_head
from rlconform.rules.shared.jobs import TEXTS, Plan
from rlconform.rules.shared.offered import BOTH, default_trainer
from rlconform.testing import Backend, Workspace, cases, live, rule


def _kl(rows: list[Row]) -> Metrics:
    means = [fmean(live(row, "old_log_probs")) - fmean(live(row, "ref_log_probs")) for row in rows]
    return {"actor/reward_kl_penalty": fmean(means), "actor/reward_kl_penalty_coeff": 0.5}


# The law's, each alone, and those that follow from this job's own settings.
FAMILIES: dict[str, Callable[[list[Row]], Metrics]] = {
    **{field: RECOMPUTED[field] for field in ("scores", "rewards", "advantages", "returns", "values")},
    "kl": _kl,
    "lengths": lambda rows: RECOMPUTED["prompt"](rows) | summary("num_turns", [2]),
    # No prompt and no response is as long as its limit.
    "clip-ratios": lambda _: dict.fromkeys(("response_length/clip_ratio", "prompt_length/clip_ratio"), 0.0),
    "progress": lambda _: {"training/global_step": 2, "training/epoch": 1},
}


def ppo(backend: Backend, files: Workspace, entrypoint: str) -> Plan:
    """In its second step, the policy is no longer the reference. A stack without a critic runs GRPO."""
    if "gae" not in backend.offers.get("estimators", ["gae"]):
        return Plan(entrypoint, {f"{ACTOR}.optim.lr": 1e-3}, steps=2)
    critic = {"critic.model.path": files.checkpoint("llama", value_head), "critic.ppo_mini_batch_size": len(TEXTS)}
    kl = {"algorithm.use_kl_in_reward": True, "algorithm.kl_ctrl.kl_coef": 0.5, f"{ACTOR}.optim.lr": 1e-3}
    return Plan(entrypoint, VARIANTS["ppo"] | critic | kl, steps=2)


@rule("metrics.step", source=DEFINITIONS)
@cases(entrypoint=default_trainer, metrics=FAMILIES)
@cases(entrypoint=BOTH, metrics=FAMILIES, tier="full")
def step(backend: Backend, files: Workspace, entrypoint: str, metrics: str) -> None:
    """A step's metric equals its recomputation from the batch, whatever the padding.

    People steer by these. A clip ratio that is never 0 has them raise a limit that nothing reaches.
    """
    job = ppo(backend, files, entrypoint).run(backend, files)
    own = ("num_turns/",) if "entrypoint" in backend.offers else ()  # A project's loop has turns of its own kind.
    right = {name: value for name, value in FAMILIES[metrics](job.rows(2)).items() if not name.startswith(own)}
    expect_reported(job.metrics(2), right)


@rule("metrics.at-the-limit", source=DEFINITIONS)
@cases(entrypoint=BOTH, tier="full")
def at_the_limit(backend: Backend, files: Workspace, entrypoint: str) -> None:
    """`response_length/clip_ratio` is the share of the responses that are as long as their limit.

    It is how a user learns that the policy's answers are being cut off.
    """
    plan = Plan(entrypoint, {"data.max_response_length": 4}, texts=[["a", "bcd"], ["efg", "jk"], ["lmn", "o"]])
    expect_reported(plan.run(backend, files).metrics(), {"response_length/clip_ratio": 0.5})


@rule("metrics.mismatch", source="verl's guide to rollout correction")
@cases(entrypoint=BOTH, tier="full")
def mismatch(backend: Backend, files: Workspace, entrypoint: str) -> None:
    """The metrics that compare the sampler with the trainer are those of the batch's own log-probabilities.

    They are what tells a broken weight sync or kernel from a hard task.
    """
    keys = {
        "algorithm.rollout_correction.rollout_is": "token",
        "algorithm.rollout_correction.rollout_is_threshold": 1e6,
    }
    job = Plan(entrypoint, keys, model=files.checkpoint("llama", small_weights)).run(backend, files)
    pairs = list(zip(all_live(job.rows(), "old_log_probs"), all_live(job.rows(), "rollout_log_probs"), strict=True))
    log_ratios, gaps = [old - sampled for old, sampled in pairs], [abs(exp(a) - exp(b)) for a, b in pairs]
    right = {
        "rollout_corr/kl": -fmean(log_ratios),
        "rollout_corr/k3_kl": fmean(exp(x) - 1 - x for x in log_ratios),
        "rollout_corr/chi2_token": fmean(exp(2 * x) for x in log_ratios) - 1,
        "rollout_corr/rollout_is_mean": fmean(map(exp, log_ratios)),
        "rollout_corr/rollout_is_max": exp(max(log_ratios)),
        "rollout_corr/rollout_is_min": exp(min(log_ratios)),
        "rollout_corr/rollout_is_eff_sample_size": fmean(map(exp, log_ratios)) ** 2
        / fmean(exp(2 * x) for x in log_ratios),
        "training/rollout_probs_diff_max": max(gaps),
        "training/rollout_probs_diff_mean": fmean(gaps),
    }
    expect_reported(job.metrics(), right)


LOSSES = ("actor/pg_loss", "actor/kl_loss", "actor/entropy", "actor/grad_norm", "critic/vf_loss", "critic/grad_norm")
DIAGNOSTICS = ("actor/ppo_kl", "actor/pg_clipfrac", "critic/vf_clipfrac")


@rule("metrics.split", source=DEFINITIONS)
@cases(entrypoint=BOTH, metric=LOSSES, tier="full")
@cases(entrypoint=BOTH, metric=DIAGNOSTICS, tier="full", held_to="should")
def split(backend: Backend, files: Workspace, entrypoint: str, metric: str) -> None:
    """A metric of an update does not depend on the size of its micro-batches.

    Otherwise two runs that train alike draw different curves. For a diagnostic, a mean of means is common: a `should`.
    """
    twice = {
        f"{ACTOR}.ppo_epochs": 2,
        "critic.ppo_epochs": 2,
        "critic.cliprange_value": 0.1,
        f"{ACTOR}.use_kl_loss": True,
    }
    plan = replace(ppo(backend, files, entrypoint).with_keys(twice), steps=1)
    sizes = (f"{ACTOR}.ppo_micro_batch_size_per_gpu", "critic.ppo_micro_batch_size_per_gpu")
    whole, singles = (plan.with_keys(dict.fromkeys(sizes, size)).run(backend, files).metrics() for size in (6, 1))
    expect_reported(singles if metric in whole else {}, {metric: whole.get(metric, 0.0)})
