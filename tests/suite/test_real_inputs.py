"""Vendors' templates, models from the Hub, a second stack, and the debugger."""

import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import jinja2
import pytest
from helpers import REFERENCE_PYTHON, ROOT

from rlconform.rules import AREAS
from rlconform.rules.rollout.formats import FORMATS
from rlconform.rules.rollout.parsers import VALUES


def outcomes(run, rule):
    return Counter(case["outcome"] for case in run.cases.values() if case["rule"].startswith(rule))


@pytest.fixture(scope="module")
def vendors_templates():
    find = "import importlib.util; print(importlib.util.find_spec('trl').submodule_search_locations[0])"
    return Path(subprocess.check_output([REFERENCE_PYTHON, "-c", find], text=True).strip(), "chat_templates")


@pytest.mark.parametrize(
    ("name", "template"),
    [("hermes", "qwen3"), ("qwen3_coder", "qwen3_6"), ("glm", "glm4moe"), ("gemma4", "gemma4_v10")],
)
def test_the_rules_write_a_call_as_its_vendors_template_does(vendors_templates, name, template):
    environment = jinja2.Environment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    environment.filters["tojson"] = lambda value, **_: json.dumps(value, ensure_ascii=False)
    render = environment.from_string((vendors_templates / f"{template}.jinja").read_text("utf-8")).render
    for value in (value for _, values in VALUES.values() for value in values):
        call = {"type": "function", "function": {"name": "look", "arguments": {"value": value}}}
        messages = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
        assert FORMATS[name].call("look", {"value": value}) in render(messages=messages)


def test_the_reference_matches_every_vendors_template(cli, vendors_templates):
    run = cli("run", "--python", REFERENCE_PYTHON, "--templates", vendors_templates)
    assert set(outcomes(run, "tokens")) == {"passed", "unsupported"}, run.out
    passed = Counter(
        case["params"].get("scenario", case["rule"]) for case in run.cases.values() if case["outcome"] == "passed"
    )
    assert [passed[name] for name in ("user", "five-users", "tokens.mask", "tokens.cut-off")] == [108] * 4
    assert passed["tool"] >= 90
    assert passed["images"] >= 56


@pytest.mark.parametrize(
    ("model", "scenario"), [("SmolLM2-135M-Instruct", "five-users"), ("SmolVLM-256M-Instruct", "images")]
)
def test_the_reference_passes_on_a_model_from_the_hub(cli, model, scenario):
    run = cli("run", "--python", REFERENCE_PYTHON, "--model", f"HuggingFaceTB/{model}")
    assert set(outcomes(run, "")) <= {"passed", "unsupported"}, run.out
    assert run.cases[f"tokens.stream/own-model/{scenario}"]["outcome"] == "passed"


def test_trl_gets_real_verdicts(cli):
    run = cli("run", "--backend", "trl", "--python", REFERENCE_PYTHON, "--known", "trl-1.20")
    assert (run.status, outcomes(run, "")["error"]) == (0, 0), run.out
    untested = {area for area in AREAS if not outcomes(run, area)["passed"]}
    assert untested == {"family", "recipe", "device", "vllm", "megatron", "sweep"}


def test_generated_jobs_run_on_trls_other_trainers(cli):
    jobs = ["dpo/given.train_dataset=implicit-preference-as-text", "online-dpo/plug-in=lora", "kto/plug-in=config-file"]
    jobs += ["absent/plain"]
    run = cli("run", "--backend", "trl", "--python", REFERENCE_PYTHON, *(f"--case=sweep.job/{each}" for each in jobs))
    assert [run.cases[f"sweep.job/{each}"]["outcome"] for each in jobs] == [*["passed"] * 3, "unsupported"]


def test_a_gpu_host_does_not_change_a_cpu_verdict(cli, gpu_host):
    run = cli("run", "--python", REFERENCE_PYTHON, "--strict", env=gpu_host)
    assert run.status == 0, run.out


def test_replay_stops_inside_the_stack():
    command = [sys.executable, "-m", "rlconform", "replay", "family.upgrade/qwen3_5/none", "--python", REFERENCE_PYTHON]
    out = subprocess.run(command, input="p hf_model_type\nc\nq\n", capture_output=True, text=True, check=True).stdout
    assert "(Pdb) 'qwen3_5'" in out
    assert "ContinuousTokenBuilder" in out


def test_the_fixtures_are_what_their_generator_writes(tmp_path):
    subprocess.run([REFERENCE_PYTHON, ROOT / "fixtures/generate.py", tmp_path], check=True, capture_output=True)
    stored = ROOT / "fixtures/checkpoints"
    assert all((tmp_path / file.relative_to(stored)).read_bytes() == file.read_bytes() for file in stored.glob("*/*"))
