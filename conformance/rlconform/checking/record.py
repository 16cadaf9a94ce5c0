"""The laws that the record of a shrunk job breaks, as findings."""

from collections.abc import Iterator
from typing import Any

from rlconform.checking.job import Job
from rlconform.checking.problems import problem
from rlconform.engine.session import Session
from rlconform.errors import Deviation
from rlconform.laws.explanations import MICRO_BATCH_MEANS, UNEXPLAINED
from rlconform.protocol.settings import MODEL, ROLLOUT
from rlconform.reports.schema import Finding, LaunchEntry
from rlconform.reports.text import shown
from rlconform.testing import Oracle
from rlconform.testing.laws import LAWS, verdicts

# The areas whose cases find the same fault as a law, and name its workaround.
AREAS = {"law.advantages": ("advantage",), "law.gradient": ("loss", "update"), "law.old-policy": ("update",)}
AREAS |= {"law.better-is-reinforced": ("advantage",), "law.reference-policy": ("update",), "law.scores": ("reward",)}


def of_the_record(session: Session, job: Job, entry: LaunchEntry, of_the_cases: list[Finding]) -> Iterator[Finding]:
    if "record" not in job.rehearsed:
        return
    record, backend = job.rehearsed["record"], session.backend
    settings: Any = {"conventions": backend.conventions, "own": backend.offers.get("own", [])}
    record["settings"] |= settings | {"suppresses_placeholders": backend.has_trait("suppresses placeholders")}
    found = verdicts(record, Oracle(session.oracle_client))
    entry["steps"], entry["laws"] = len(record["steps"]), list(found)
    failed = {case.partition(".")[0] for finding in of_the_cases if finding["certain"] for case in finding["cases"]}
    for id, deviation in found.items():
        # The shrunk job has a sample in each micro-batch. The cases know the job's own split.
        if not deviation or deviation.details.get("explanation", "").endswith(MICRO_BATCH_MEANS.sentence[2:]):
            continue
        if id == "law.prompt-text":
            yield _of_a_lost_text(job, deviation)
        elif failed.isdisjoint(AREAS.get(id, ())):
            yield _of_a_law(job, id, deviation)


def _of_a_law(job: Job, id: str, deviation: Deviation) -> Finding:
    """It is certain if it ruins a run, and if no code of the user's can mean it."""
    rule, cause = LAWS[id].rule, deviation.details.get("explanation", UNEXPLAINED)
    own_code = job.own_module or job[f"{ROLLOUT}.agent.agent_loop_config_path"]
    is_a_mistake = cause != UNEXPLAINED and not deviation.details["methods"]
    certain = deviation.details.get("harm", rule.harm) == "ruins" and (is_a_mistake or not own_code)
    title = f"In the shrunk job, {deviation.reason}" if cause == UNEXPLAINED else cause
    fix = f"If that is on purpose, pass --own {rule.methods[0]}." if own_code and deviation.details["methods"] else ""
    seen = f"expected {shown(deviation.expected, 120)}, observed {shown(deviation.observed, 120)}"
    source = job.launch.path if job.own_module else job[f"{ROLLOUT}.agent.agent_loop_config_path"]
    return problem(certain, title, "", fix, rule=f"{id}: {rule.statement}", error=seen, source=source)


def _of_a_lost_text(job: Job, deviation: Deviation) -> Finding:
    text, prompt, key = deviation.expected, deviation.observed, f"{MODEL}.custom_chat_template"
    seen = f"{text!r:.100} becomes {prompt!r}"
    if "".join(text.split())[-40:] in "".join(prompt.split()):
        effect = "The class that transformers chooses does not fit tokenizer.json. Responses decode wrongly too."
        fix = f"Set tokenizer_class to PreTrainedTokenizerFast in {job[f'{MODEL}.path']}/tokenizer_config.json."
        spaces_lost = prompt.count(" ") < text[-100:].count(" ")
        return problem(spaces_lost, "The tokenizer changes a prompt's text", effect, fix, error=seen)
    fix = f"Give {key} the template's text, and not a file's name." if job[key] else "Mend the chat template."
    certain = not job[f"{ROLLOUT}.agent.agent_loop_config_path"] and len(prompt) < 120
    return problem(certain, "A prompt lacks its row's text", "The model never sees the question.", fix, error=seen)
