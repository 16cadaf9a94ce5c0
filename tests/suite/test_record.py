"""`record` around real jobs of the reference and of TRL, and `audit` of what it keeps."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from broken.real_runs import IN_REAL_RUNS
from helpers import ADAPTERS, REFERENCE_PYTHON, ROOT, browsing, run_cli, wait_until

STORED, LLAMA = Path(__file__).with_name("stored"), ROOT / "fixtures/checkpoints/llama"
WITH_THE_MODEL = ["--model", LLAMA, "--python", REFERENCE_PYTHON]
KEYS = ["actor_rollout_ref.actor.fsdp_config.dtype=bfloat16", "actor_rollout_ref.actor.optim.lr=1e-2"]


def job(fault="none", *keys):
    return [REFERENCE_PYTHON, ADAPTERS / "real_job.py", LLAMA, fault, *KEYS, *keys]


def audit(cli, path, *flags):
    run = cli("audit", path, "--json", "report.json", *flags)
    assert run.report["complete"], run.err
    return run


def test_a_job_has_the_same_weights_with_the_recorder_and_a_clean_audit(cli, tmp_path):
    keys, weights = (
        ["trainer.save_freq=1", "actor_rollout_ref.rollout.top_p=0.8"],
        "run/global_step_2/actor/huggingface",
    )
    (tmp_path / "alone").mkdir()
    subprocess.run(job("masked_tool_output", *keys), cwd=tmp_path / "alone", check=True, capture_output=True)
    recorded = cli(
        "record", "-o", "record", "--", *job("masked_tool_output", *keys), env={"HF_TOKEN": "hf_s3cr3tvalue"}
    )
    assert (recorded.status, "your prompts" in recorded.err) == (0, True)
    assert (
        len({(folder / weights / "model.safetensors").read_bytes() for folder in (tmp_path, tmp_path / "alone")}) == 1
    )
    assert not [file for file in (tmp_path / "record").rglob("*.json") if "s3cr3t" in file.read_text()]
    run = audit(cli, "record", *WITH_THE_MODEL)
    assert (run.status, run.report["findings"]) == (0, []), run.out
    assert [gaps["own_weights"] for gaps in run.report["runs"][0]["gaps"]] == [True, True]
    assert {"law.old-policy", "law.sampler-log-probs", "law.advantages", "law.metrics"} <= {
        *run.report["runs"][0]["laws"]
    }


@pytest.mark.parametrize("name", ["lost adapter", "groups"])
def test_a_fault_in_a_job_gets_its_side_and_its_explanation(cli, name):
    """`nox -s audits` has all of them, on vLLM."""
    fault, keys, side, title = IN_REAL_RUNS[name]
    assert cli("record", "-o", "record", "--", *job(fault, *keys)).status == 0
    run = audit(cli, "record", *WITH_THE_MODEL)
    first = run.report["findings"][0]
    assert (run.status, first["side"], first["title"][: len(title)], "row" in first["place"]) == (1, side, title, True)


def test_trl_is_recorded(cli):
    assert cli("record", "-o", "record", "--", REFERENCE_PYTHON, ADAPTERS / "trl_job.py", LLAMA, "GRPO").status == 0
    run = audit(cli, "record", *WITH_THE_MODEL)
    assert (run.status, run.report["findings"], run.report["runs"][0]["rows"]) == (0, [], 16)
    assert {"law.old-policy", "law.advantages"} <= set(run.report["runs"][0]["laws"])


def test_a_fault_of_the_recorder_does_not_stop_the_job(cli, tmp_path):
    run = cli("record", "-o", "record", "--", "sh", "-c", 'echo [ > record/hook/options.json; "$@"', "sh", *job())
    assert (run.status, "step 2/2" in run.out, "stopped early" in run.err) == (125, True, True)
    assert "trouble.txt says why" in cli("audit", "record").err


@pytest.mark.parametrize(
    ("settings", "advantage", "reward", "title"),
    [
        ({}, 0.0, None, "The advantage estimate is 0 for every sample"),
        ({"estimator": "grpo_passk"}, 0.0, None, None),
        ({}, 1.0, float("-inf"), "A reward is not finite"),
    ],
)
def test_advantages_are_judged_without_a_model(cli, tmp_path, settings, advantage, reward, title):
    def edit(row, own):
        own.update(settings)
        row["advantages"] = [advantage] * len(row["mask"])
        row["rewards"][-1] = row["scores"][-1] = reward or row["rewards"][-1]

    findings = audit(cli, edited(tmp_path, edit)).report["findings"]
    assert [finding["title"] for finding in findings if finding["certain"]] == [title] * bool(title)


def test_the_job_keeps_its_status_its_own_sitecustomize_and_its_signals(cli, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import os\nos.environ.setdefault('SEEN', '') or print('mine')")
    run = cli("record", "-o", "a", "--", sys.executable, "-c", "raise SystemExit(7)", env={"PYTHONPATH": str(tmp_path)})
    assert (run.status, run.out.count("mine"), "Ray cluster" in run.err) == (7, 2, True)  # The command's own is one.
    assert cli("record", "-o", "a", "--", "true").status == 2
    script = "trap 'exit 9' TERM; touch ready; while sleep 0.1; do :; done"
    command = [sys.executable, "-m", "rlconform", "record", "-o", "b", "--", "sh", "-c", script]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL) as process:
        wait_until((tmp_path / "ready").exists)
        os.kill(process.pid, signal.SIGTERM)
    assert process.returncode == 9


def edited(tmp_path, edit, name="record-on-cpu.json"):
    record = json.loads((STORED / name).read_text())
    for step in record["steps"]:
        for row in step["rows"]:
            edit(row, record["settings"])
    (tmp_path / "edited.json").write_text(json.dumps(record))
    return "edited.json"


def noisier(field, by=0.4):
    return lambda row, _: row.update({field: [value - by * (t % 3) for t, value in enumerate(row[field])]})


def test_the_forward_pass_tells_which_side_is_off_and_the_config_may_excuse_it(cli, tmp_path):
    run = audit(cli, edited(tmp_path, noisier("old_log_probs")), *WITH_THE_MODEL)
    assert [(finding["side"], finding["certain"]) for finding in run.report["findings"]] == [("trainer", True)]
    file = edited(tmp_path, noisier("rollout_log_probs"))
    assert [finding["side"] for finding in audit(cli, file, *WITH_THE_MODEL).report["findings"]] == ["sampler"]
    assert audit(cli, file, *WITH_THE_MODEL, "--set=inexact_sampler=true").status == 0


@pytest.mark.parametrize(
    ("edit", "stage"),
    [
        (lambda row, settings: None, None),
        (lambda row, settings: settings.update(temperature=1.0), "settings"),
        (lambda row, settings: row["prompt"].insert(0, 1), "prompts"),
        (noisier("old_log_probs"), "actor's log-probabilities"),
        (noisier("advantages"), "advantages"),
    ],
)
def test_two_devices_side_by_side(cli, tmp_path, edit, stage):
    run = audit(cli, STORED / "record-on-cpu.json", "--beside", edited(tmp_path, edit))
    assert next((each["name"] for each in run.report["stages"] if each["outcome"] == "part"), None) == stage
    assert run.status == bool(stage)


@pytest.mark.parametrize("width", [1366, 375])
def test_the_page_marks_the_step_and_the_token(tmp_path, width):
    def tool_output(row, _):
        row["rollout_log_probs"][3:] = [0.0] * len(row["mask"][3:])

    (tmp_path / edited(tmp_path, tool_output)).rename(file := tmp_path / "<img src=x onerror=alert(1)>.json")
    assert run_cli("audit", file.name, "--html", "page.html", *WITH_THE_MODEL, cwd=tmp_path).status == 1
    with browsing(tmp_path / "page.html", viewport={"width": width, "height": 700}) as page:
        assert (file.name in page.inner_text("h1"), page.locator("img").count()) == (True, 0)
        assert "trains on tool output" in page.locator(".finding").first.inner_text()
        assert page.locator("[data-plot='critic/score/mean'] .mark").count() == 1
        assert page.locator("[data-plot=sampler]").first.locator("circle").count() >= 24
        assert page.locator(".episode .first").get_attribute("title").startswith("token 3, sampler 0.0, actor -")
        assert "Tom has 3 pears" in page.locator(".episode").first.inner_text()
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_the_recorder_needs_only_its_folder_and_the_standard_library(cli, tmp_path):
    cli("record", "-o", "record", "--", "true")
    code = "from rlconform.recording import reference, trl, verl"
    subprocess.run([sys.executable, "-S", "-c", code], cwd=tmp_path / "record/hook/lib", env={}, check=True)


def test_two_records_with_no_token_in_common_are_no_pass(cli, tmp_path):
    other = edited(tmp_path, lambda row, _: row.update(response=[303 - id for id in row["response"]]))
    run = audit(cli, STORED / "record-on-cpu.json", "--beside", other)
    assert (run.status, "too few tokens in common" in run.out.splitlines()[-1]) == (125, True)


def test_a_sampler_that_nothing_can_be_held_to_does_not_pass(cli, tmp_path):
    record = json.loads((STORED / "record-on-cpu.json").read_text())
    record["settings"]["old_policy"] = "sampler"
    del record["steps"][0]["weights"]
    (tmp_path / "resumed.json").write_text(json.dumps(record))
    assert audit(cli, "resumed.json", *WITH_THE_MODEL).cases["law.sampler-log-probs/run 1"]["outcome"] == "unsupported"
