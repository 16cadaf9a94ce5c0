"""The full tier on verl's older releases, under transformers 4: `nox -s generations`."""

import pytest
from releases import OLDER_VERL, flags, transformers_4


@pytest.mark.parametrize("name", OLDER_VERL)
def test_a_release_has_verdicts_and_no_error(cli, name):
    run = cli("run", *flags(name), "--tier", "full", env=transformers_4())
    assert not [case["id"] for case in run.cases.values() if case["outcome"] == "error"]
    judged = {case["rule"].partition(".")[0] for case in run.cases.values() if case["outcome"] != "unsupported"}
    assert judged >= {"advantage", "loss", "data", "wiring", "update"}
