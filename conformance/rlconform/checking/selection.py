"""The cases that a job's own settings select."""

from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any

from rlconform.checking.job import Job
from rlconform.findings.faults import Fault
from rlconform.protocol.settings import ACTOR, MODEL, ROLLOUT
from rlconform.rules.shared import settings
from rlconform.testing.catalog import Case

KEYS: dict[str, Any] = {**settings.ESTIMATOR, **settings.LOSS, **settings.KL_LOSS, **settings.KL_IN_REWARD}
KEYS |= {**settings.MANAGER, **settings.TOOL_FORMAT}


def patterns_of(job: Job, through_its_module: bool) -> dict[str, bool]:
    """Globs of case ids, each with whether the job is sure to meet what such a case finds."""
    if job.trainer == "sft":
        return {"update.sft/sft/llama/budget/packed": job.fsdp, "tokens.sft/three-turns": False}
    estimator, loss, mode, kl_loss, kl = (job[KEYS[name]] for name in ("estimator", "loss", "mode", "name", "kl"))
    loss, mode, entrypoint = loss or "vanilla", mode or "token-mean", job.entrypoint
    option = "no-std" if job["algorithm.norm_adv_by_std_in_grpo"] is False and "grpo" in str(estimator) else "default"
    patterns = {
        f"advantage.formula/{estimator}/{option}/*": False,
        f"advantage.formula/{estimator}/{option}/ordinary": True,
        f"advantage.direction/{estimator}/{option}": True,
        f"loss.formula/{loss}/*": False,
        f"loss.formula/{loss}/default/clips": True,
        f"loss.mode/{loss}/{mode}": True,
        f"loss.on-policy/{loss}": True,
        f"loss.masked/{loss}/{mode}/finite": True,
        f"loss.split/{loss}/{mode}": job.micro_batches,
        f"loss.aggregation/{mode}/*": False,
    }
    if through_its_module or not job.own_module:  # Another trainer may not take these routes.
        patterns[f"advantage.dispatch/{estimator}/{option}/{entrypoint}"] = True
        patterns[f"reward.arguments/{entrypoint}/{job[KEYS['manager']] or 'naive'}/plain"] = True
    if through_its_module:
        patterns |= dict.fromkeys(_of_its_own_trainer(job), True)
    elif job.fsdp:  # Its loss has an entropy bonus and a KL term, which the job may not.
        patterns[f"update.actor/{entrypoint}/llama/text/{loss}/{mode}/singles/padded"] = False
        patterns[f"update.log-probs/{entrypoint}/llama/text/{loss}/{mode}/singles/padded"] = True
    if job[f"{ACTOR}.use_kl_loss"]:
        patterns[f"loss.kl/{kl_loss}/ordinary"] = True
    if job["algorithm.use_kl_in_reward"]:
        patterns[f"loss.kl/{kl}/ordinary"] = patterns[f"loss.kl-controller/{job[KEYS['controller']]}"] = True
    if estimator == "gae":
        patterns[f"loss.value/{mode}/finite"] = True
    if job[f"{ROLLOUT}.multi_turn.enable"]:
        patterns[f"rollout.call*/{job[KEYS['format']]}/*"] = patterns["tokens.stream/own-model/*"] = False
    return patterns


def _of_its_own_trainer(job: Job) -> Iterator[str]:
    yield "law.*/v0"
    if job[f"{ROLLOUT}.multi_turn.enable"]:
        yield "rollout.tool-arguments/v0"
    if job["algorithm.use_kl_in_reward"]:
        yield "advantage.kl-in-reward/v0/kl/fixed"
    if job.fact("one_batch"):
        yield "run.one-batch/v0"


def own_model(job: Job) -> str | None:
    """The checkpoint whose template the job's turns follow, if it has turns and that is here."""
    if job.trainer == "sft" or not job[f"{ROLLOUT}.multi_turn.enable"] or not job.rehearsed["model"]:
        return None
    folder = job.launch.folder / job[f"{MODEL}.path"]
    return str(folder) if folder.is_dir() else job[f"{MODEL}.path"]


def cases_of(
    job: Job, cases: Sequence[Case], faults: Iterable[Fault], through_its_module: bool
) -> tuple[list[Case], set[str]]:
    """With one for each known fault that the job would meet, if this stack has it. The ids are of the sure ones."""
    patterns = patterns_of(job, through_its_module)
    chosen = [case for case in cases if case.level == "must" and any(fnmatchcase(case.id, glob) for glob in patterns)]
    for fault in faults:
        showing = [case for case in cases if case.id in fault.observed]
        if fault.check and job.meets(fault) and showing and not any(case in chosen for case in showing):
            chosen.append(min(showing, key=lambda case: _remoteness(case, job)))
    return chosen, {
        case.id for case in chosen if any(fnmatchcase(case.id, glob) for glob in patterns if patterns[glob])
    }


def _remoteness(case: Case, job: Job) -> tuple[int, ...]:
    differences = sum(job[key] != value for key, value in case.settings.items())
    return bool(case.rule.engines), differences, case.tier != "quick"
