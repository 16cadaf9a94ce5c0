"""Unedited verl under real Ray, on the real vLLM and in bfloat16. `nox -s audits` runs these."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from rlconform.resources import LLAMA

LAUNCH = [sys.executable, Path(__file__).with_name("under_ray") / "launch.py"]
WEIGHTS = "run/global_step_2/actor/huggingface/model.safetensors"


@pytest.mark.parametrize("v1", [False, True])
def test_its_record_and_its_log_are_clean_but_for_known_faults_and_its_weights_are_the_same(cli, tmp_path, v1):
    command = [*LAUNCH, f"trainer.use_v1={v1}"]
    recorded = cli("record", "-o", "record", "--", *command)
    assert recorded.status == 0, recorded.err[-3000:]
    (tmp_path / "console.log").write_text(recorded.out)
    for target, laws in ((["record", "--model", LLAMA], 14), (["console.log"], 7)):
        run = cli("audit", *target, "--json", "report.json")
        assert (run.status, len(run.report["runs"][0]["laws"])) == (0, laws), run.out
        assert [finding.get("fault") for finding in run.report["findings"]] == [
            "v1_takes_the_longest_row_for_the_limit"
        ] * v1
    (alone := tmp_path / "alone").mkdir()
    subprocess.run(command, cwd=alone, check=True, capture_output=True)
    # Requests end in any order, and so the rows' gradients are added in any. An update moves a weight by 1e-2.
    torch.testing.assert_close(load_file(alone / WEIGHTS), load_file(tmp_path / WEIGHTS), rtol=0, atol=1e-6)
