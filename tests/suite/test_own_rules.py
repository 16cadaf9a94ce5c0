"""`--rules` and `--jobs`."""

import re

import pytest
from helpers import ADAPTERS, REFERENCE_PYTHON, ROOT

RULES = '''
from rlconform.protocol.startup import ChooseBuilder
from rlconform.testing import cases, expect, rule


@rule("team.sees-images", source="Our handbook")
@cases(model_type=("gemma4", "qwen3_5"))
def sees_images(backend, model_type):
    """Our models see images."""
    expect("media", backend.call(ChooseBuilder(model_type=model_type, processor="multimodal"))["multimodal"], True)
'''
BROKEN = "team.sees-images/gemma4"


@pytest.fixture(autouse=True)
def rule_file(tmp_path):
    (tmp_path / "team.py").write_text(RULES)


def test_the_manuals_example_judges_the_reference(cli, tmp_path):
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/own-rules.md").read_text("utf-8"), re.DOTALL)[1]
    (tmp_path / "team_rules.py").write_text(example)
    run = cli("run", "--python", REFERENCE_PYTHON, "--rules", "team_rules.py", "--rule", "team", "--strict")
    assert (run.status, len(run.cases)) == (0, 2), run.out


def test_they_are_listed_selected_reported_and_accepted_like_ours(cli, toy, tmp_path):
    assert "Our models see images." in cli("rules", "team", "--rules", "team.py").out
    own = ["--rules", "team.py", "--rule", "team.*"]
    run = toy("wrong", *own, "--html", "report.html", "--junit", "report.xml")
    assert (run.status, run.cases[BROKEN]["outcome"]) == (1, "failed")
    assert f"--rules team.py --case {BROKEN}" in run.out
    assert all(BROKEN in (tmp_path / name).read_text() for name in ("report.html", "report.xml"))
    (tmp_path / "report.json").rename(tmp_path / "run.json")
    cli("accept", "run.json", "-o", "known.toml")
    assert toy("wrong", *own, "--known", "known.toml").status == 0


def test_any_number_of_jobs_gives_the_same_report(cli):
    def cases(jobs):
        selection = ["--rules", "team.py", "--rule", "team", "--rule", "family", "--rule", "loss", "--jobs", jobs]
        return cli("run", "--backend", ADAPTERS / "toy.py", *selection, env={"TROUBLE": "wrong"}).report["cases"]

    assert cases(1) == cases(3)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("team.sees-images", "sees-images", "line 6: ValueError: a rule's id is an area, a dot and a name"),
        ("team.sees-images", "loss.kl", "there is already a rule loss.kl"),
        ("def sees_images(", "def sees_images", "SyntaxError"),
        ("@rule", "# @rule", "it defines no rule"),
        ('("gemma4", "qwen3_5")', "4", "the cases of team.sees-images cannot be listed"),
    ],
)
def test_a_bad_file_gets_one_line(toy, tmp_path, old, new, message):
    (tmp_path / "team.py").write_text(RULES.replace(old, new))
    run = toy("", "--rules", "team.py")
    assert (run.status, run.err.count("\n")) == (2, 1)
    assert message in run.err


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("(backend, ", "(stack, ", "takes a `stack`"),
        ('["multimodal"], True', ".multimodal, True", "the rule itself broke"),
    ],
)
def test_a_bug_in_a_rule_is_an_error(toy, tmp_path, old, new, reason):
    (tmp_path / "team.py").write_text(RULES.replace(old, new))
    case = toy("", "--rules", "team.py", "--case", BROKEN).cases[BROKEN]
    assert case["outcome"] == "error"
    assert reason in case["reason"]
