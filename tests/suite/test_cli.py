import shlex

import pytest
from helpers import ADAPTERS


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "--python", "/no/such/python"], "--python /no/such/python: not a program"),
        (["run", "--backend", "verll"], "Did you mean 'verl'?"),
        (["run", "--backend", "missing.py"], "no such backend or file"),
        (["run", "--rule", "wirng.*"], "Did you mean 'wiring.*'?"),
        (["run", "--case", "family.upgrad/x"], "Did you mean 'family.upgrade'?"),
        (["run", "--source", "nowhere"], "--source nowhere: not a folder"),
        (["run", "--json", "."], "cannot write a file there"),
        (["run", "--tier", "slow"], "invalid choice"),
        (["run", "--jobs", "0"], "--jobs 0: give a number from 1 on"),
        (["run", "--rules", "missing.py"], "--rules missing.py: no such Python file"),
        (["rules", "nothing"], "no rule matches 'nothing'"),
    ],
)
def test_wrong_usage_gets_one_line(cli, arguments, message):
    run = cli(*arguments)
    assert (run.status, run.err.count("\n")) == (2, 1)
    assert message in run.err


def test_a_mistyped_case_gets_the_nearest(toy):
    run = toy("", "--case", "family.upgrade/qwen3_5/non")
    assert (run.status, run.report) == (2, None)
    assert "Did you mean 'family.upgrade/qwen3_5/none'?" in run.err


def test_a_rule_that_the_quick_tier_lacks_names_the_full_one(toy):
    run = toy("", "--rule", "run.plain-loop")
    assert (run.status, "Add --tier full." in run.err) == (125, True)


def test_rules_lists_statement_reason_and_source(cli):
    out = cli("rules", "family.upgrade").out
    assert [line.split()[0] for line in out.splitlines() if line] == ["family.upgrade", "A", "Why:", "Source:"]


def test_a_failure_shows_the_rule_the_input_both_values_and_how_to_rerun_it(toy, cli):
    run = toy("wrong", "--verbose")
    lines = dict(line.split(maxsplit=1) for line in run.out.splitlines() if line.startswith("    "))
    assert "A unified family gets its vision builder" in run.out
    assert '"model_type": "gemma4"' in lines["input"]
    assert (lines["expected"], lines["observed"]) == ("true", "false")

    again = cli(*shlex.split(lines["rerun"])[1:], env={"TROUBLE": "wrong"})
    assert list(again.cases.values()) == [run.cases["family.upgrade/gemma4/multimodal"]]


def test_the_report_keeps_its_contract(toy):
    report = toy("wrong").report
    assert (report["schema"], report["device"], report["backend"]["name"]) == (1, "cpu", "toy")
    assert report["cases"][0] == {
        "id": "family.upgrade/qwen3_5/multimodal",
        "rule": "family.upgrade",
        "level": "must",
        "params": {"model_type": "qwen3_5", "processor": "multimodal"},
        "outcome": "passed",
    }


def test_a_failed_should_fails_only_a_strict_run(toy):
    assert toy("", "--rule", "family.upgrade-logged").status == 0
    assert toy("", "--rule", "family.upgrade-logged", "--strict").status == 1


def test_the_callers_pytest_setup_is_ignored_and_the_folder_stays_clean(cli, tmp_path):
    (tmp_path / "conftest.py").write_text("raise SystemExit('conftest.py was read')")
    (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = --no-such-flag")
    environment = {"PYTEST_ADDOPTS": "--no-such-flag", "PYTEST_PLUGINS": "no_such_plugin"}
    run = cli("run", "--backend", ADAPTERS / "toy.py", "--rule", "family.type-decides", env=environment)
    assert run.status == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["conftest.py", "pytest.ini", "report.json"]


def test_a_report_that_cannot_be_written_does_not_cost_the_others(toy, tmp_path):
    run = toy("", "--json", "/dev/full", "--junit", "junit.xml")
    assert (run.status, run.err.count("\n")) == (2, 1)
    assert "Conforms" in run.out
    assert (tmp_path / "junit.xml").exists()


def test_list_prints_the_ids_that_a_run_would_take_and_runs_none(toy):
    listed = toy("refuse", "--list", "--skip", "*/qwen3_5/*")
    assert (listed.status, listed.report) == (0, None)
    assert listed.out.split() == list(toy("", "--skip", "*/qwen3_5/*").cases)
