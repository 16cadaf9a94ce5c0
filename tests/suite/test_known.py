"""Known deviations, and the difference between two runs."""

import cProfile
import gzip
import json
import pstats
from pathlib import Path

import pytest

from rlconform.engine import known
from rlconform.engine.accepting import accepted as accepted_list
from rlconform.engine.baseline import Expected, compared
from rlconform.engine.selection import all_cases
from rlconform.reports.observations import same_observation
from rlconform.rules import all_rules
from rlconform.stacks import RELEASES
from rlconform.testing import Scope

BROKEN = "family.upgrade/gemma4/multimodal"
STORED = Path(__file__).parent / "stored"


@pytest.fixture
def accepted(toy, cli, tmp_path):
    """A file that accepts the toy's `wrong` answer."""
    toy("wrong", "--json", "first.json")
    (tmp_path / "known.toml").write_text(cli("accept", "first.json").out)
    return tmp_path / "known.toml"


def test_an_accepted_deviation_passes(toy, accepted):
    run = toy("wrong", "--known", accepted, "--strict")
    assert (run.status, run.cases[BROKEN]["outcome"]) == (0, "known")


@pytest.mark.parametrize(
    ("trouble", "word"), [("", "passes"), ("refuse", "another way"), ("unsupported", "no longer tested")]
)
def test_a_deviation_that_is_fixed_or_has_changed_fails_the_run(toy, accepted, trouble, word):
    run = toy(trouble, "--known", accepted)
    assert run.status == 1
    assert word in run.cases[BROKEN]["stale"]


def test_a_dead_worker_is_never_absorbed(toy, accepted):
    accepted.write_text(accepted.read_text().replace('= "false"', '= "*"'))
    assert toy("refuse", "--known", accepted, "--case", BROKEN).status == 0
    assert toy("exit", "--known", accepted, "--case", BROKEN).status == 1


def test_an_entry_that_matches_no_case_fails_the_run_unless_it_is_outside_the_selection(toy, accepted):
    accepted.write_text(
        accepted.read_text().replace("[deviation.cases]", '[deviation.cases]\n"family.upgrade/gone" = "*"')
    )
    run = toy("wrong", "--known", accepted)
    assert (run.status, run.report["unmatched"]) == (1, ["family.upgrade/gone"])
    assert toy("wrong", "--known", accepted, "--rule", "family.type-decides").status == 0
    assert toy("wrong", "--known", accepted, "--case", BROKEN).status == 0


def test_accepting_again_keeps_the_reasons_that_people_wrote(toy, cli, accepted):
    accepted.write_text(accepted.read_text().replace("family.upgrade: wrong", "We know: wrong"))
    toy("refuse", "--json", "second.json")
    cli("accept", "second.json", "-o", accepted)
    assert known.load(str(accepted)).deviations[BROKEN] == Expected(
        "failed", "raised ValueError in a library", "We know: wrong support for media", listed=True
    )


def test_any_text_survives_the_file(tmp_path):
    texts = ["a \"b\" 'c' \\ \n\t\x1b 漢🙂", '"', "[1.0000001, 2e-07]"]
    cases = [
        {"id": f"a.b/{n}", "rule": "a.b", "outcome": "failed", "reason": t, "observed": t} for n, t in enumerate(texts)
    ]
    (file := tmp_path / "known.toml").write_text(accepted_list({"cases": cases}), encoding="utf-16")
    assert {compared(case, known.load(str(file)).deviations)["outcome"] for case in cases} == {"known"}


@pytest.mark.parametrize(
    ("recorded", "seen", "same"),
    [
        ('{"class": "TokenizersBackend", "ids": [1]}', '{"class": "PreTrainedTokenizerFast", "ids": [1]}', True),
        ('{"class": "TokenizersBackend", "ids": [1]}', '{"class": "TokenizersBackend", "ids": [2]}', False),
        ('{"class": "Qwen2Tokenizer"}', '{"class": "custom CustomTokenizer"}', False),
        ("Qwen2VLImageProcessor", "Qwen2VLImageProcessorFast", True),
        (json.dumps([[0.1] * 20, [0.2] * 20]), json.dumps([0.1] * 20), True),
        (json.dumps([[0.1] * 20, [0.2] * 20]), json.dumps([0.3] * 20), False),
        ("[[1], [2]]", "[1]", False),
    ],
)
def test_an_entry_pins_neither_a_stock_class_nor_where_a_long_value_was_cut(recorded, seen, same):
    assert same_observation(recorded, seen) == same


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("format = 4", "newer rlconform"),
        ("format = 1\n[[deviations]]", "'deviations' is not understood"),
        ('format = 1\n[[deviation]]\n[deviation.cases]\n"a" = "*"', "deviation 1: it needs a `reason`"),
        ('format = 1\n[[deviation]]\nreason = "r"\n[deviation.cases]\nloss.kl = "*"', "both in quotes"),
        ("format = 2\n[judged]\ndevice = 'cpu'\n[judged.passed]\nloss.kl = ['k1']", "all in quotes"),
        ("format = ", "not valid TOML"),
    ],
)
def test_a_bad_file_gets_one_line(toy, tmp_path, text, message):
    (tmp_path / "bad.toml").write_text(text)
    run = toy("", "--known", "bad.toml")
    assert (run.status, run.err.count("\n")) == (2, 1)
    assert message in run.err


@pytest.mark.parametrize("name", ["verl-0.7.1", "verl-0.8.0", "verl-0.9.0", "verl-0.9.1"])
def test_a_shipped_list_names_only_rules_that_exist(name):
    assert {case_id.partition("/")[0] for case_id in known.load(name).deviations} <= {rule.id for rule in all_rules()}


@pytest.mark.parametrize(
    ("old", "new", "status", "heading"),
    [
        ("", "", 0, "No case changed."),
        ("", "wrong", 1, "broke (1)"),
        ("wrong", "", 0, "fixed (1)"),
        ("", "unsupported", 1, "no longer tested (3)"),
        ("wrong", "refuse", 1, "fails differently (1)"),
    ],
)
def test_diff(toy, cli, old, new, status, heading):
    toy(old, "--json", "old.json")
    toy(new, "--json", "new.json")
    run = cli("diff", "old.json", "new.json")
    assert run.status == status
    assert heading in run.out.splitlines()


@pytest.mark.parametrize(
    "text", ["", "[]", '{"schema": 1}', json.dumps({"schema": 1, "cases": [{"id": "a"}]}), '{"schema": 9}']
)
def test_a_file_that_is_no_report_gets_one_line(cli, tmp_path, text):
    (tmp_path / "bad.json").write_text(text)
    run = cli("accept", "bad.json")
    assert (run.status, run.err.count("\n")) == (2, 1)


def test_files_of_format_1_still_open(toy, cli):
    assert toy("wrong", "--known", STORED / "known-1.toml", "--json", "now.json").status == 0
    assert cli("diff", STORED / "report-1.json", "now.json").out == "No case changed.\n"


def test_a_case_that_stops_being_judged_fails_the_run(toy, cli):
    toy("", "--json", "run.json")
    cli("accept", "run.json", "-o", "known.toml")
    run = toy("unsupported", "--known", "known.toml")
    assert (run.status, run.cases[BROKEN]["change"]) == (1, "no longer judged")
    assert run.out.count("no builder here") == 1
    toy("unsupported", "--json", "run.json")
    cli("accept", "run.json", "-o", "known.toml")
    assert toy("unsupported", "--known", "known.toml").status == 0


def test_accepting_keeps_comments_and_wildcards_and_upgrades_format_1(toy, cli, tmp_path):
    text = (STORED / "known-1.toml").read_text().replace('= "false"', '= "*"  # Ticket 12.')
    (file := tmp_path / "known.toml").write_text(f"# Ask before you edit this.\n{text}")
    toy("refuse", "--json", "run.json")
    cli("accept", "run.json", "-o", file)
    assert file.read_text().startswith("# Ask before you edit this.\n")
    assert f'"{BROKEN}" = "*"  # Ticket 12.' in file.read_text()
    listed = known.load(str(file))
    assert (len(listed.deviations), len(listed.passed)) == (3, 6)
    toy("", "--json", "run.json")
    cli("accept", "run.json", "-o", file)
    listed = known.load(str(file))
    assert (len(listed.deviations), len(listed.passed)) == (0, 9)


def entry(name, outcome, observed=None):
    return {
        "id": f"a.b/{name}",
        "rule": "a.b",
        "level": "must",
        "outcome": outcome,
        "reason": "wrong",
        "observed": observed,
    }


def accept_into(file, device, *cases):
    file.write_text(accepted_list({"device": device, "cases": cases}, str(file) if file.exists() else None))


def test_accepting_another_devices_report_keeps_what_holds_for_each(tmp_path):
    on_a_cpu = [
        entry("both", "failed", 1),
        entry("cpu", "failed", 2),
        entry("cuda", "passed"),
        entry("own", "failed", 3),
    ]
    on_cuda = [
        entry("both", "failed", 1),
        entry("cpu", "passed"),
        entry("cuda", "failed", 4),
        entry("own", "failed", 5),
    ]
    accept_into(file := tmp_path / "known.toml", "cpu", *on_a_cpu)
    file.write_text(file.read_text().replace('= "2"', '= "2"  # Ticket 7.'))
    for device, cases in (("cuda", on_cuda), ("cpu", on_a_cpu), ("cuda", on_cuda)):
        accept_into(file, device, *cases)
        for name, own in (("cpu", on_a_cpu), ("cuda", on_cuda)):
            listed = known.load(str(file), name)
            judged = [compared(case, listed.passed | listed.deviations) for case in own]
            assert [case for case in judged if "change" in case or case["outcome"] == "failed"] == []
            assert len(listed.passed) == 1
    assert file.read_text().count("# Ticket 7.") == 1


def test_a_list_of_format_2_keeps_matching_and_accept_pins_its_functions(tmp_path):
    (file := tmp_path / "known.toml").write_text((STORED / "known-2.toml").read_text())
    before = known.load(str(file))
    crash = entry("crash", "failed", "raised KeyError") | {"raised_in": "Trainer.fit"}
    assert compared(crash, before.deviations)["outcome"] == "known"
    accept_into(file, "cpu", crash)
    after = known.load(str(file))
    assert (after.passed, after.deviations.keys()) == (before.passed, before.deviations.keys())
    assert compared(crash | {"raised_in": "other"}, after.deviations)["change"] == "fails differently"
    comments = [line[line.index("#") :] for line in (STORED / "known-2.toml").read_text().splitlines() if "#" in line]
    assert [comment for comment in comments if comment not in file.read_text()] == []


def test_the_shipped_lists_pin_the_function_of_each_exception():
    observed = {each.observed for name in RELEASES for each in known.load(name).deviations.values()}
    assert {" in " in text for text in observed if text.startswith("raised ")} == {True}


def test_accepting_takes_linear_work(tmp_path):
    def calls(count):
        cases = [entry(n, "failed" if n % 2 else "passed", n) for n in range(count)]
        with cProfile.Profile() as profile:
            accept_into(tmp_path / f"{count}.toml", "cpu", *cases)
            accept_into(tmp_path / f"{count}.toml", "cuda", *[entry(n, "failed", n % 4) for n in range(count)])
            accept_into(tmp_path / f"{count}.toml", "cpu", *[entry(n, "failed", 0) for n in range(count)])
        return pstats.Stats(profile).total_calls

    assert calls(1000) < 6 * calls(200)


def test_a_report_that_another_tool_has_rewritten_does_not_differ(cli, tmp_path):
    for name, value in (("old", {"b": 1.5, "a": [2.0]}), ("new", {"a": [2], "b": 1.5})):
        (tmp_path / name).write_text(json.dumps({"schema": 1, "cases": [entry("c", "failed", value)]}))
    assert cli("diff", "old", "new").out == "No case changed.\n"


def test_an_incomplete_report_is_not_compared(toy, cli):
    toy("start", "--json", "cut.json")
    run = cli("diff", "cut.json", "cut.json")
    assert run.status == 2
    assert "did not reach its end" in run.err


@pytest.mark.parametrize("release", [1, 2])
def test_every_case_of_an_earlier_release_still_exists(release):
    released = set(gzip.decompress((STORED / f"case-ids-{release}.txt.gz").read_bytes()).decode().split())
    assert len(released) > 1000
    assert released - {case.id for case in all_cases(Scope())} == set()
