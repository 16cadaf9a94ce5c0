"""Laws over records: on every job, from a user's file, and after a record has been on disk."""

import copy
import json
import re

import pytest
from helpers import REFERENCE_PYTHON, ROOT

from rlconform.engine.session import open_session
from rlconform.errors import Deviation, UsageError
from rlconform.rules import all_rules
from rlconform.rules.shared.policies import two_steps
from rlconform.testing import Oracle, law, read_record, verdicts, write_record
from rlconform.testing.laws import LAWS, hold_to_every_law
from rlconform.testing.options import Options


@pytest.fixture(scope="module")
def job():
    """A record with all parts but a real sampler's, and the oracles."""
    all_rules()
    with open_session(Options(python=REFERENCE_PYTHON)) as session:
        plan = two_steps(session.workspace, "v1", "dense", sync="colocated", exporter="saver")
        plan = plan.with_keys({"actor_rollout_ref.actor.use_kl_loss": True})
        yield plan.run(session.backend, session.workspace).record, Oracle(session.oracle_client)


def tampered(record, *fields):
    record = copy.deepcopy(record)
    for field in fields:
        record["steps"][0]["rows"][0][field][0] += 0.5
    return record


def summary(found):
    return {id: deviation and vars(deviation) for id, deviation in found.items()}


def test_a_sound_job_obeys_every_law_that_it_has_the_parts_for(job):
    assert verdicts(*job) == {
        id: None for id in LAWS if id != "law.sampler-log-probs" and "settings.real_run" not in LAWS[id].needs
    }


@pytest.mark.parametrize("fields", [(), ("scores",), ("old_log_probs", "advantages"), ("ref_log_probs",)])
def test_a_record_gives_the_same_verdicts_when_it_is_read_back(job, tmp_path, fields):
    record, oracle = tampered(job[0], *fields), job[1]
    write_record(record, tmp_path / "record.json")
    before, after = verdicts(record, oracle), verdicts(read_record(tmp_path / "record.json"), oracle)
    assert summary(after) == summary(before)
    assert any(before.values()) == bool(fields)


def test_a_stored_record_of_format_1_opens_and_is_judged(job):
    found = verdicts(read_record(ROOT / "tests/suite/stored/record-1.json"), job[1])
    assert {id: bool(deviation) for id, deviation in found.items()} == {
        "law.mask": False,
        "law.scores": False,
        "law.advantages": True,
        "law.better-is-reinforced": False,
        "law.moves": False,
        "law.metrics": False,
    }


def test_a_law_without_its_parts_is_not_judged(job):
    record, oracle = job
    assert verdicts({}, oracle) == {}
    assert list(verdicts({"steps": [{"updates": record["steps"][0]["updates"]}]}, oracle)) == ["law.moves"]


def test_one_broken_law_does_not_hide_another(job):
    def observed(*fields):
        with pytest.raises(Deviation) as caught:
            hold_to_every_law(tampered(job[0], *fields), job[1])
        return set(caught.value.observed)

    assert observed("rollout_log_probs") == {"law.sampled-log-probs"}
    assert observed("rollout_log_probs", "scores") >= {"law.sampled-log-probs", "law.scores"}


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "is no record"),
        ("[]", "has no `format`"),
        ('{"format": 2}', "needs a newer rlconform"),
        ('{"format": 1, "steps": [{"rows": [{"prompt": [1], "response": [2], "mask": "1"}]}]}', "rows[0].mask"),
        ('{"format": 1, "steps": [{"rows": [{"prompt": [1], "response": [2], "mask": [1, 1]}]}]}', "rows[0].mask"),
    ],
)
def test_a_file_that_is_no_record_is_named_with_the_cause(tmp_path, text, said):
    (tmp_path / "mine.json").write_text(text)
    with pytest.raises(UsageError, match=rf"mine\.json.*{re.escape(said)}"):
        read_record(tmp_path / "mine.json")


def test_a_law_that_needs_a_misspelt_part_is_refused():
    with pytest.raises(ValueError, match=r"'rows\.advantage', which no record has"):
        law("team.mine", needs=["rows.advantage"])


@pytest.mark.parametrize(("bound", "outcome"), [("5", "passed"), ("0.5", "failed")])
def test_the_manuals_law_is_one_file_and_is_held_on_other_rules_jobs(cli, tmp_path, bound, outcome):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/own-rules.md").read_text("utf-8"), re.DOTALL)
    (source,) = (example for example in examples if "@law" in example)
    (tmp_path / "team_laws.py").write_text(source.replace("<= 5", f"<= {bound}"))
    selection = ["--rule=team", "--case=reward.placement/v1/naive/mapping"]
    run = cli("run", "--python", REFERENCE_PYTHON, "--rules", "team_laws.py", *selection)
    assert [case["outcome"] for case in run.cases.values()] == [outcome] * 2
    other = run.cases["reward.placement/v1/naive/mapping"]
    assert "team.bounded-advantages" in other.get("laws", [other.get("law")])
    assert "sampler" in other["stand_ins"]
    assert len(run.report["findings"]) == (outcome == "failed")
    assert "sampler: scripted samples" in json.dumps(run.report["backend"]["stand_ins"])


def test_an_adapter_whose_jobs_have_no_settings_keeps_its_verdicts(cli, tmp_path):
    (tmp_path / "older.py").write_text(
        "from rlconform.backends.reference import ReferenceAdapter\n"
        "class Older(ReferenceAdapter):\n"
        "    def run_job(self, **request):\n"
        "        job = super().run_job(**request)\n"
        "        return {key: job[key] for key in job.keys() - {'settings', 'samples'}}\n"
    )
    rules = [f"--rule={rule}" for rule in ("sync", "export.policy", "run.resumed-reference", "reward.placement")]
    run = cli("run", "--backend", "older.py", "--python", REFERENCE_PYTHON, "--strict", *rules)
    assert run.status == 0, run.out
