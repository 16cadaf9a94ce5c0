"""Whatever a backend does, each case gets a verdict, the run goes on, and nothing is left running."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest
from helpers import ADAPTERS, is_running, wait_until

TROUBLED, BEFORE = "family.upgrade/gemma4/multimodal", "family.upgrade/qwen3_5/none"


@pytest.mark.parametrize(
    ("trouble", "outcome", "reason"),
    [
        ("exit", "error", "exited with status 3"),
        ("segfault", "error", "Segmentation fault"),
        ("hang", "error", "no answer within 1 s"),
        ("prompt", "error", "EOFError"),
        ("sys.exit", "error", "SystemExit: bye"),
        ("bug", "error", "KeyError: 'key' (toy.py:"),
        ("shapeless", "error", "`choose_builder.classes` is missing"),
        ("refuse", "failed", "it raised ValueError: no"),
        ("wrong", "failed", "wrong support for media"),
    ],
)
def test_trouble_gets_a_verdict_and_the_run_goes_on(toy, trouble, outcome, reason):
    after = "family.upgrade-logged/qwen3_5"
    run = toy(trouble, "--case", BEFORE, "--case", TROUBLED, "--case", after, "--timeout", 1)
    assert [case["outcome"] for case in run.cases.values()] == ["passed", outcome, "failed"]
    assert reason in run.cases[TROUBLED]["reason"]
    assert (run.status, run.err) == (1, "")


def test_junk_on_standard_output_does_not_reach_the_protocol(toy):
    assert toy("junk").status == 0


def test_a_wrapper_script_may_print_before_the_worker_starts(toy, tmp_path):
    wrapper = tmp_path / "python"
    wrapper.write_text(f'#!/bin/sh\necho 42; printf "no line break"\nexec {sys.executable} "$@"\n')
    wrapper.chmod(0o755)
    assert toy("", "--python", "./python").status == 0


def test_a_request_that_always_kills_the_worker_is_given_up(toy):
    reasons = [case["reason"] for case in toy("exit!").cases.values()]
    assert ["not tried" in reason for reason in reasons] == [False] * 3 + [True] * 6


def test_unsupported_is_no_pass(toy):
    assert toy("unsupported").status == 0
    assert toy("unsupported", "--strict").status == 1
    assert toy("unsupported!").status == 125


def test_what_the_adapter_declines_is_no_fault_of_a_stack_that_wraps_it(toy):
    case = toy("wrapped").cases[TROUBLED]
    assert (case["outcome"], case["reason"]) == ("unsupported", "no service here")


def test_a_missing_operation_is_unsupported(toy):
    run = toy("", "--rule", "wiring.datasets")
    assert {case["reason"] for case in run.cases.values()} == {"the adapter has no `wire` operation"}
    assert run.status == 125


def test_a_backend_that_does_not_start_gets_one_line_and_an_empty_report(toy):
    run = toy("start")
    assert (run.status, run.err.count("\n"), run.report["complete"], run.cases) == (125, 1, False, {})
    assert "no_such_stack" in run.err


def test_a_program_that_is_no_python_does_not_start(toy):
    run = toy("", "--python", "true")
    assert (run.status, run.err.count("\n")) == (125, 1)


def test_a_backends_text_cannot_drive_the_terminal(toy):
    out = toy("markup").out
    assert r"\x1b[2J[bold red]<script>" in out
    assert not {"\x1b", "\x00"} & set(out)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_leaves_no_process_behind(tmp_path, number):
    pids, report = tmp_path / "pids", tmp_path / "report.json"
    arguments = ["run", "--backend", ADAPTERS / "toy.py", "--rule", "family.upgrade", "--json", report]
    environment = os.environ | {"TROUBLE": "hang", "PID_FILE": str(pids), "TMPDIR": str(tmp_path)}
    with subprocess.Popen(
        [sys.executable, "-m", "rlconform", *arguments],
        env=environment,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as run:
        wait_until(lambda: pids.exists() and pids.read_text().endswith("\n"))
        run.send_signal(number)
        assert run.communicate()[1] == b""
    wait_until(lambda: not any(map(is_running, pids.read_text().split())))
    if number != signal.SIGKILL:
        written = json.loads(report.read_text())
        assert (run.returncode, written["complete"], len(written["cases"])) == (130, False, 6)
        assert not list(tmp_path.glob("rlconform-*"))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_second_ctrl_c_neither_hangs_nor_loses_the_report(tmp_path):
    pids, report = tmp_path / "pids", tmp_path / "report.json"
    arguments = ["run", "--backend", ADAPTERS / "toy.py", "--rule", "family", "--jobs", "3", "--json", report]
    with subprocess.Popen(
        [sys.executable, "-m", "rlconform", *arguments],
        env=os.environ | {"TROUBLE": "hang", "PID_FILE": str(pids), "TMPDIR": str(tmp_path)},
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as run:
        wait_until(lambda: pids.exists() and pids.read_text().endswith("\n"))
        for _ in range(3):
            run.send_signal(signal.SIGINT)
            time.sleep(0.005)
        assert run.communicate(timeout=60)[1] == b""
    wait_until(lambda: not any(map(is_running, pids.read_text().split())))
    assert (run.returncode, json.loads(report.read_text())["complete"]) == (130, False)
