"""Faults planted around the real engines, the fakes beside the real things, and other releases."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
from itertools import groupby
from pathlib import Path

import pytest
from broken.on_engines import ON_ENGINES
from faults import FAULTS
from releases import engines_of, flags, listed_faults, reproduced, source

GROUPS = {what: list(faults) for what, faults in groupby(ON_ENGINES, lambda fault: fault.what)}


@pytest.mark.parametrize("what", GROUPS)
def test_a_planted_fault_is_caught(cli, tmp_path, what):
    fork, faults = shutil.copytree(source("verl-0.9.1") / "verl", tmp_path / "fork/verl"), GROUPS[what]
    for file, old, new in faults[0].edits:
        text = (fork / file).read_text()
        assert old in text, old
        (fork / file).write_text(text.replace(old, new))
    run = cli("run", "--backend=verl", "--source=fork", *(f"--case={fault.cases}" for fault in faults))
    seen = {id: (case["outcome"], str(case.get("observed")).startswith("raised")) for id, case in run.cases.items()}
    assert seen == {fault.cases: ("failed", fault.raises) for fault in faults}, run.out


def test_an_older_verl_with_its_own_engines_is_as_its_list_says(cli):
    name = "verl-0.8.0"
    run = cli("run", *flags(name), "--known", name, "--engine=vllm", "--engine=megatron", env=engines_of(name))
    assert run.status == 0, run.out
    assert "the_base_weights_do_not_fit_vllm_under_lora" in {finding["fault"] for finding in run.report["findings"]}
    faults = [fault for fault in listed_faults(name) if FAULTS[fault].engine]
    assert reproduced(name, faults) == faults


def test_an_engine_that_cannot_be_driven_fails_no_case(cli, tmp_path):
    """A release whose attention takes other arguments than the stand-in for its kernel."""
    installed = Path(importlib.util.find_spec("vllm").origin).parent
    release = shutil.copytree(installed, tmp_path / "other/vllm", copy_function=os.symlink)
    text = (file := release / "v1/attention/backends/cpu_attn.py").read_text()
    file.unlink()
    file.write_text(text.replace("seq_lens=attn_metadata.seq_lens", "lengths=attn_metadata.seq_lens"))
    run = cli("run", "--backend=verl", "--engine=vllm", "--rule=vllm.stops", env={"PYTHONPATH": str(release.parent)})
    assert (run.status, [case["cause"] for case in run.cases.values()]) == (125, ["environment"]), run.out


def test_the_reference_learns_the_toy_task_on_vllm(tmp_path):
    keys = ["rollout.vllm_on_cpu=true", "model.external_lib=rlconform.standins.vllm.on_import"]
    command = [sys.executable, "-m", "rlref.toy", *(f"actor_rollout_ref.{key}" for key in keys)]
    assert "Sampling on vLLM." in subprocess.check_output(command, cwd=tmp_path, text=True)
    steps = map(json.loads, (tmp_path / "outputs/toy/digits/run/metrics.jsonl").read_text().splitlines())
    scores = [step["data"]["critic/score/mean"] for step in steps if "critic/score/mean" in step["data"]]
    assert scores[0] < 0.3 < 0.9 < scores[-1]


def test_our_queue_answers_as_transfer_queue_does(tmp_path):
    command = [sys.executable, Path(__file__).with_name("queues.py")]
    ours, real = json.loads(subprocess.check_output(command, cwd=tmp_path, text=True).splitlines()[-1])
    assert ours == real
    assert len(real) == 7
