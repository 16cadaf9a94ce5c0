"""What the sampler holds whenever it is asked for a sample."""

from dataclasses import replace

from rlconform.protocol.request import Settings
from rlconform.rules.run.runs import VARIANTS
from rlconform.rules.shared.checkpoints import small_weights, value_head
from rlconform.rules.shared.jobs import ACTOR, ROLLOUT, Plan, Record
from rlconform.rules.shared.offered import BOTH, NEWEST, those_registered, with_feature
from rlconform.rules.shared.policies import POLICIES, expect_policy, two_steps
from rlconform.testing import Backend, Oracle, Scope, Workspace, cases, expect, require, rule
from rlconform.testing.tolerances import LOG_PROBS

ON_POLICY = "A policy gradient is an expectation under the policy that is trained"
APART = those_registered("sync_routes", ["apart"])


def _longest_route(scope: Scope) -> list[str]:
    return APART(scope) or ["colocated"]


def expect_held(backend: Backend, oracle: Oracle, record: Record, updates: int, step: int) -> None:
    """Each sampling after so many updates had the weights with which `step` began."""
    held = {sampling["weights"] for sampling in record.job["samplings"] if sampling["updates"] == updates}
    require(held, f"nothing was sampled after {updates} updates", expected="a sample", observed="none")
    for folder in held:
        require(folder, "the sampler is asked while it sleeps", expected="an engine that is awake", observed="asleep")
        expect_policy(backend, oracle, "the sampler's weights", str(folder), record, step)


@rule("sync.weights", source=ON_POLICY)
@cases(entrypoint=NEWEST, route=["colocated"], policy=["tied"])
@cases(entrypoint=["v0"], route=_longest_route, policy=["lora"])
@cases(entrypoint=BOTH, route=["colocated"], policy=POLICIES, tier="full")
@cases(entrypoint=["v0"], route=APART, policy=("dense", "tied-fsdp2", "moe", "lora-merged"), tier="full")
def weights(backend: Backend, oracle: Oracle, files: Workspace, entrypoint: str, route: str, policy: str) -> None:
    """The weights that the sampler holds give the trainer's log-probabilities, at the start and after an update.

    A sampler that misses a tensor or an adapter goes on giving fluent text, and the run learns from another policy.
    """
    record = two_steps(files, entrypoint, policy, sync=route).run(backend, files)
    for updates in (0, 1):
        expect_held(backend, oracle, record, updates, step=updates + 1)


@rule("sync.occasions", source=ON_POLICY)
@cases(entrypoint=BOTH, occasion=("validation", "resume", "critic-warmup"), tier="full")
def occasions(backend: Backend, oracle: Oracle, files: Workspace, entrypoint: str, occasion: str) -> None:
    """The sampler has the current weights in validation, after a resume, and after a step that trained only the critic.

    Each has a path of its own through the trainer, and each path must wake the sampler and bring it up to date.
    """
    plan = two_steps(files, entrypoint, "dense", sync="colocated")
    if occasion == "validation":
        expect_held(backend, oracle, replace(plan, validates=True).run(backend, files), updates=1, step=2)
    elif occasion == "resume":
        expect_held(backend, oracle, plan.run_resumed(backend, files), updates=0, step=2)
    else:
        critic = {
            "critic.model.path": files.checkpoint("llama", value_head),
            "critic.ppo_mini_batch_size": len(plan.rows),
        }
        warming = VARIANTS["ppo"] | critic | {"trainer.critic_warmup": 2, "trainer.total_epochs": 2}
        expect_held(backend, oracle, replace(plan.with_keys(warming), steps=1).run(backend, files), updates=0, step=1)


SAMPLINGS: dict[str, Settings] = {"plain": {}, "top-p": {f"{ROLLOUT}.top_p": 0.5}, "top-k": {f"{ROLLOUT}.top_k": 5}}


@rule("sync.own-sampler", source=ON_POLICY)
@cases(with_feature("own sampler"), entrypoint=NEWEST, sampling=SAMPLINGS)
def own_sampler(backend: Backend, files: Workspace, entrypoint: str, sampling: str) -> None:
    """A sampler in the trainer's process reports the log-probabilities that the trainer computes, at every step.

    They are those of the whole distribution at the temperature. After top-p, every importance weight is below 1.
    """
    config = SAMPLINGS[sampling] | {f"{ACTOR}.entropy_coeff": 0.5}  # The weights move even if all samples score alike.
    model = files.checkpoint("llama", small_weights)
    record = Plan(entrypoint, config, texts=None, steps=2, model=model).run(backend, files)
    for step in (1, 2):
        seen, right = ([row[key] for row in record.rows(step)] for key in ("rollout_log_probs", "old_log_probs"))
        expect(f"log-probabilities of the sampler in step {step}", seen, right, LOG_PROBS["float32"])
