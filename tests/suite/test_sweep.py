"""Generated jobs, from a stack's schema to their verdicts."""

import ctypes
import json
import shutil
import subprocess
import textwrap

import pytest
from helpers import REFERENCE_PYTHON, ROOT, run_cli

from rlconform import sandbox

JOB = "sweep.job/v1"
# A fork with a key of its own. In the base it works, and the fork has edited the function that reads it.
OWN_KEY = (
    "config/schema.py",
    "    prompt_key: str",
    '    pace: Literal["even", "brisk"] = "even"\n    prompt_key: str',
)
READER = ("main_ppo.py", '    settings.data.warn_of_trust("actor_rollout_ref.model")\n')


def reference_with(folder, statement):
    shutil.copytree(ROOT / "reference/rlref", folder / "rlref", ignore=shutil.ignore_patterns("__pycache__"))
    for file, old, new in (OWN_KEY, (*READER, READER[1] + textwrap.indent(statement, "    ") + "\n")):
        text = (folder / "rlref" / file).read_text()
        assert text.count(old) == 1
        (folder / "rlref" / file).write_text(text.replace(old, new))
    return folder


@pytest.fixture(scope="module")
def verdicts(tmp_path_factory):
    """Of one fork that mistreats several settings, alone and against a base that does not."""
    folder = tmp_path_factory.mktemp("forks")
    outside = folder / "the-users-file"
    reference_with(folder / "base", "pass")
    mistakes = f"""\
if settings.data.pace == "brisk":
    raise ValueError("data.pace=brisk is not supported")
if settings.data.seed == 1:
    raise ValueError("No.")
if settings.data.seed == 2:
    None.absent
if settings.data.seed == 3:
    open({str(outside)!r}, "w")
if str(settings.data.train_files).endswith(".jsonl"):
    None.absent"""
    reference_with(folder / "fork", mistakes)
    choices = ["data.pace=brisk", "data.seed=1", "data.seed=2", "data.seed=3", "files=jsonl", "judged=shared"]
    flags = ["--python", REFERENCE_PYTHON, "--source", "fork", *(f"--case={JOB}/{each}" for each in choices)]
    runs = [run_cli("run", *flags, *more, cwd=folder) for more in ([], ["--against", "base"])]
    return {each: [run.cases[f"{JOB}/{each}"] for run in runs] for each in choices} | {"written": outside.exists()}


@pytest.mark.parametrize(
    ("choice", "alone"),
    [
        ("data.pace=brisk", ("passed", "must")),
        ("data.seed=1", ("failed", "should")),
        ("data.seed=2", ("failed", "should")),
        ("files=jsonl", ("failed", "must")),
    ],
)
def test_only_what_is_known_to_make_sense_has_to_run(verdicts, choice, alone):
    assert [(case["outcome"], case["level"]) for case in verdicts[choice]] == [alone, ("failed", "must")]


def test_a_refusal_that_names_nothing_is_called_that(verdicts):
    assert "without naming the cause" in verdicts["data.seed=1"][0]["reason"]


def test_a_refusal_may_name_a_feature_by_one_of_its_keys(verdicts):
    assert [case["outcome"] for case in verdicts["judged=shared"]] == ["passed", "passed"]


def test_a_generated_job_writes_nothing_of_the_users(verdicts):
    if ctypes.CDLL(None).syscall(sandbox.LANDLOCK_CREATE_RULESET, None, 0, 1) < 0:
        pytest.skip("the system has no Landlock")
    assert (verdicts["written"], verdicts["data.seed=3"][0]["outcome"]) == (False, "unsupported")


@pytest.mark.slow
def test_other_numbers_than_the_bases_are_a_should_unless_they_are_random(cli, tmp_path):
    rate = "config.actor_rollout_ref.actor.optim.lr"
    drawn = f'if settings.data.seed == 2:\n    {rate} *= 2 ** (8 * __import__("random").SystemRandom().random() - 8)'
    reference_with(tmp_path / "base", drawn)
    reference_with(tmp_path / "fork", f"{drawn}\nif settings.data.seed == 1:\n    {rate} /= 2")
    cases = [f"{JOB}/{each}" for each in ("plain", "data.seed=1", "data.seed=1,dumped", "data.seed=2")]
    flags = ["--python", REFERENCE_PYTHON, "--source", "fork", "--against", "base"]
    run = cli("run", *flags, *(f"--case={each}" for each in cases))
    (finding,) = run.report["findings"]
    assert (run.status, finding["level"], finding["cases"]) == (0, "should", cases[1:2])
    assert (finding["suspects"], "move of the weights at step 1" in finding["title"]) == (
        ["rlref/main_ppo.py:run_ppo"],
        True,
    )
    assert not any("numbers" in case for case in run.cases.values())
    accepted = cli("accept", (tmp_path / "report.json").rename(tmp_path / "kept.json")).out
    assert ("data.seed=1" in accepted, "[[deviation]]" in accepted) == (True, False)


@pytest.mark.slow
def test_a_job_that_loses_its_worker_is_not_taken_for_the_bases(cli, tmp_path):
    reference_with(tmp_path / "base", "pass")
    reference_with(tmp_path / "fork", '__import__("os")._exit(1)')
    flags = ["--python", REFERENCE_PYTHON, "--source", "fork", "--case", f"{JOB}/data.seed=4", "--against", "base"]
    run = cli("run", *flags, env={"XDG_CACHE_HOME": str(tmp_path / "cache")})
    assert (run.status, run.cases[f"{JOB}/data.seed=4"]["change"]) == (1, "no longer judged")


def test_a_sweep_finds_the_edit_behind_a_forks_own_key_and_a_second_goes_on(cli, tmp_path):
    reference_with(tmp_path / "base", 'if settings.data.pace == "brisk":\n    pass')
    reference_with(tmp_path / "fork", 'if settings.data.pace == "brisk":\n    None.absent')
    flags = ["--python", REFERENCE_PYTHON, "--source", "fork", "--tier", "sweep", "--rule", "sweep", "--budget", "0.4"]
    first = cli("run", *flags, "--against", "base", env={"XDG_CACHE_HOME": str(tmp_path / "cache")})
    (finding,) = first.report["findings"]
    assert (first.status, finding["level"], finding["cases"][0].rpartition("/")[2]) == (1, "must", "data.pace=brisk")
    assert "with data.pace=brisk on v" in first.out
    second = cli("run", *flags[:-1], "0.1", env={"XDG_CACHE_HOME": str(tmp_path / "cache")})
    assert all("carried_over" in second.cases[name] for name in first.cases.keys() & second.cases.keys())
    assert second.report["sweep"]["jobs"] > first.report["sweep"]["jobs"]


SCHEMA = '''
import dataclasses, json, pathlib, typing
from rlconform.backends.schema import keys_of_dataclass, schema_of
from rlconform.backends.schema.names import Names

@dataclasses.dataclass
class Config:
    """
    Args:
        side (str): Where to cut: "left" or "right", and never "elsewhere".
    """
    side: str = "left"
    fused: bool = False
    order: typing.Literal["up", "down"] = "up"
    estimator: str = "gae"
    pad_mode: str = "none"
    schedule: str = "flat"
    rate: float = 1
    clip_ratio_low: float = 0.2
    limit: typing.Optional[int] = 512
    dump_dir: typing.Optional[str] = None
    push_to_hub: bool = False
    hook_cmd: str = "left"

keys = keys_of_dataclass(Config, "a")
print(json.dumps(schema_of(keys, Names([pathlib.Path("stack")]), [])))
'''
STACK = """
from transformers.models.mistral import modeling_mistral
@register_estimator("gae")
def first(): return "right", "sloped"
@register_estimator("rloo")
def second(config):
    if config.get("pad_mode") in ("none", "both"): pass
    if config.mode == "unrelated": pass
"""


def test_values_come_from_types_documentation_and_registered_names(tmp_path):
    (tmp_path / "stack").mkdir()
    (tmp_path / "stack/code.py").write_text(STACK)
    (tmp_path / "stack/config.yaml").write_text("# One of flat, sloped or absent.\nschedule: flat\n")
    schema = json.loads(subprocess.check_output([REFERENCE_PYTHON, "-c", SCHEMA], cwd=tmp_path))
    assert schema["architectures"] == ["mistral"]
    assert {key.removeprefix("a."): values for key, values in schema["settings"].items()} == {
        "side": ["right"],
        "fused": [True],
        "order": ["down"],
        "estimator": ["rloo"],
        "pad_mode": ["both"],
        "schedule": ["sloped"],
        "rate": [0.5, 0.0],
        "clip_ratio_low": [0.1],
        "limit": [None, 64],
        "dump_dir": ["FOLDER"],
    }
