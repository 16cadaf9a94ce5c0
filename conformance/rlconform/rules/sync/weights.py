"""What the sampler holds whenever it is asked for a sample."""

from dataclasses import replace

from rlconform.laws.policies import ON_POLICY, sampler_log_probs, sampler_weights
from rlconform.protocol.request import Settings
from rlconform.protocol.settings import ACTOR, ROLLOUT
from rlconform.rules.run.runs import VARIANTS
from rlconform.rules.shared.checkpoints import small_weights, value_head
from rlconform.rules.shared.jobs import TEXTS, Plan
from rlconform.rules.shared.offered import BOTH, default_trainer, those_registered, with_feature
from rlconform.rules.shared.policies import POLICIES, two_steps
from rlconform.testing import Backend, Oracle, Scope, Workspace, cases, require, rule

APART = those_registered("sync_routes", ["apart"])


def _longest_route(scope: Scope) -> list[str]:
    return APART(scope) or ["colocated"]


@rule("sync.weights", source=ON_POLICY)
@cases(entrypoint=default_trainer, route=["colocated"], policy=["tied"])
@cases(entrypoint=["v0"], route=_longest_route, policy=["lora"])
@cases(entrypoint=BOTH, route=["colocated"], policy=POLICIES, tier="full")
@cases(entrypoint=["v0"], route=APART, policy=("dense", "tied-fsdp2", "moe", "lora-merged"), tier="full")
def weights(backend: Backend, oracle: Oracle, files: Workspace, entrypoint: str, route: str, policy: str) -> None:
    """The weights that the sampler holds give the trainer's log-probabilities, at the start and after an update.

    A sampler that misses a tensor or an adapter goes on giving fluent text, and the run learns from another policy.
    """
    two_steps(files, entrypoint, policy, sync=route).run(backend, files).obeys(sampler_weights, oracle)


@rule("sync.occasions", source=ON_POLICY)
@cases(entrypoint=BOTH, occasion=("validation", "resume", "critic-warmup"), tier="full")
def occasions(backend: Backend, oracle: Oracle, files: Workspace, entrypoint: str, occasion: str) -> None:
    """The sampler has the current weights in validation, after a resume, and after a step that trained only the critic.

    Each has a path of its own through the trainer, and each path must wake the sampler and bring it up to date.
    """
    plan = two_steps(files, entrypoint, "dense", sync="colocated")
    if occasion == "critic-warmup":
        critic = {"critic.model.path": files.checkpoint("llama", value_head), "critic.ppo_mini_batch_size": len(TEXTS)}
        warming = VARIANTS["ppo"] | critic | {"trainer.critic_warmup": 2, "trainer.total_epochs": 2}
        plan = replace(plan.with_keys(warming), steps=1)
    plan = replace(plan, validates=occasion == "validation")
    job = plan.run(backend, files, resumed=occasion == "resume")
    require(
        job.starts[-1]["samplings"], f"nothing was sampled after the {occasion}", expected="a sample", observed="none"
    )
    job.obeys(sampler_weights, oracle)


SAMPLINGS: dict[str, Settings] = {"plain": {}, "top-p": {f"{ROLLOUT}.top_p": 0.5}, "top-k": {f"{ROLLOUT}.top_k": 5}}


@rule("sync.own-sampler", source=ON_POLICY)
@cases(with_feature("own sampler"), entrypoint=default_trainer, sampling=SAMPLINGS)
def own_sampler(backend: Backend, oracle: Oracle, files: Workspace, entrypoint: str, sampling: str) -> None:
    """A sampler in the trainer's process reports the log-probabilities that the trainer computes, at every step.

    They are those of the whole distribution at the temperature. After top-p, every importance weight is below 1.
    """
    config = SAMPLINGS[sampling] | {f"{ACTOR}.entropy_coeff": 0.5}  # The weights move even if all samples score alike.
    model = files.checkpoint("llama", small_weights)
    Plan(entrypoint, config, texts=None, steps=2, model=model).run(backend, files).obeys(sampler_log_probs, oracle)
