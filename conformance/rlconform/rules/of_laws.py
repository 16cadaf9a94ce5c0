"""Each law as a rule, so that it can be selected, listed and run alone."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from rlconform.protocol import Unsupported
from rlconform.protocol.settings import ACTOR
from rlconform.rules.shared.checkpoints import small_weights
from rlconform.rules.shared.jobs import Plan
from rlconform.rules.shared.offered import default_trainer
from rlconform.testing import Backend, Oracle, Workspace, cases
from rlconform.testing.catalog import RULES
from rlconform.testing.laws import LAWS, Law


def _jobs(backend: Backend, files: Workspace, entrypoint: str) -> Iterator[Plan]:
    """The plainest first, and then those whose records have further parts. Clipping would hide a wrong scale."""
    yield Plan(entrypoint, {f"{ACTOR}.optim.clip_grad": 1e6})
    plan = Plan(entrypoint, {f"{ACTOR}.use_kl_loss": True}, steps=2, model=files.checkpoint("llama", small_weights))
    yield replace(plan, sync="colocated", exporter="saver")
    if "own sampler" in backend.offers.get("features", ["own sampler"]):
        yield replace(plan, texts=None)


def _on_its_own_job(law: Law) -> Callable[..., None]:
    @cases(entrypoint=default_trainer)
    def check(backend: Backend, oracle: Oracle, files: Workspace, entrypoint: str) -> None:
        for plan in _jobs(backend, files, entrypoint):
            job = plan.finished(backend, files, backend.call(plan.request(files), patience=3))
            job.expect_all_steps()
            if law.steps_of(job.record):
                return law(job.record, oracle)
        raise Unsupported(f"no job's record has all of {', '.join(law.needs)}")

    check.__doc__, check.__module__ = law.rule.check.__doc__, law.rule.check.__module__
    return check


def add_rules_of_the_laws() -> None:
    """No job of the suite's is a real run."""
    for id in [id for id in LAWS if id not in RULES and "settings.real_run" not in LAWS[id].needs]:
        RULES[id] = replace(LAWS[id].rule, check=_on_its_own_job(LAWS[id]))
