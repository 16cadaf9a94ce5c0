"""Installed without torch, the command judges another interpreter's stack from any folder."""

import shutil
import subprocess
import sys

import pytest
from helpers import REFERENCE_PYTHON, ROOT, run_cli


def call(*command, cwd):
    return subprocess.run(list(map(str, command)), cwd=cwd, check=True, capture_output=True, text=True).stdout


@pytest.mark.parametrize("route", ["sdist", pytest.param("git", marks=pytest.mark.slow)])
def test_an_installation_works_from_anywhere(tmp_path, route):
    source, folder = tmp_path / "source", tmp_path / "a fork"
    for name in call("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0")[:-1]:
        if (ROOT / name).exists():
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, source / name)
    if route == "sdist":
        call(sys.executable, "-m", "build", cwd=source)  # It builds the wheel from the sdist.
        (package,) = source.glob("dist/*.whl")
    else:
        for words in ("init", "add -A", "-c user.name=test -c user.email=test@example.invalid commit -m test"):
            call("git", *words.split(), cwd=source)
        package = f"git+{source.as_uri()}"
    call(sys.executable, "-m", "venv", "environment", cwd=tmp_path)
    call(tmp_path / "environment/bin/pip", "install", package, cwd=tmp_path)
    shutil.rmtree(source)
    folder.mkdir()
    (folder / "conftest.py").write_text("raise SystemExit('conftest.py was read')")

    command = [tmp_path / "environment/bin/rlconform"]
    without_torch = run_cli("run", cwd=folder, command=command)
    assert (without_torch.status, without_torch.err.count("\n")) == (125, 1)
    assert "`reference` extra" in without_torch.err

    rules = ["--rule", "wiring.plain-load", "--rule", "tokens.cut-off", "--rule", "recipe.*", "--html", "report.html"]
    run = run_cli("run", "--python", REFERENCE_PYTHON, "--strict", *rules, cwd=folder, command=command)
    assert run.status == 0, run.out + run.err
    assert {case["rule"] for case in run.cases.values()} > {"wiring.plain-load", "tokens.cut-off", "recipe.values"}
