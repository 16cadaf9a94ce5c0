import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

ROOT = Path(__file__).parents[1]
ADAPTERS = Path(__file__).parent / "adapters"

# The suite needs no torch. tox names the interpreter that has it.
REFERENCE_PYTHON = os.environ.get("RLCONFORM_REFERENCE_PYTHON", sys.executable)


def run_cli(*arguments, cwd, command=(sys.executable, "-m", "rlconform"), env=None):
    """Run the command as a user would. `run` also writes a report, which comes back parsed.

    It carries results over only in a test that has a cache of its own.
    """
    report = Path(cwd) / "report.json"
    report.unlink(missing_ok=True)
    words = [*command, *map(str, arguments)]
    if arguments[0] == "run" and "--json" not in arguments:
        words += ["--json", str(report)]
    if arguments[0] == "run" and "XDG_CACHE_HOME" not in (env or {}):
        words.append("--fresh")
    env = os.environ | {"GITHUB_STEP_SUMMARY": ""} | (env or {})
    done = subprocess.run(words, cwd=cwd, env=env, capture_output=True, text=True, check=False)
    parsed = json.loads(report.read_text()) if report.exists() else None
    cases = {case["id"]: case for case in parsed["cases"]} if parsed else {}
    return SimpleNamespace(status=done.returncode, out=done.stdout, err=done.stderr, report=parsed, cases=cases)


FORBID = """
import errno, os, platform, sys
from rlconform import sandbox
numbers = {"namespaces": {"x86_64": 272, "aarch64": 97}[platform.machine()], "landlock": 444}
refusals = [each for name in sys.argv[1].split() for each in sandbox.answering(numbers[name], errno.EPERM)]
sandbox.install_filter([*refusals, (sandbox.RETURN, 0, 0, sandbox.ALLOW)])
os.execv(sys.argv[2], sys.argv[2:])
"""


def forbidding(*features, command=(sys.executable, "-m", "rlconform")):
    """The command under a seccomp filter that refuses `namespaces`, or `landlock`."""
    return [sys.executable, "-c", FORBID, " ".join(features), *command]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def git(folder, *words):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    return subprocess.run(["git", *identity, *words], cwd=folder, check=True, capture_output=True, text=True).stdout


def start_repository(folder):
    """With all that the folder holds as its first commit."""
    for words in (["init"], ["add", "-A"], ["commit", "-m", "base"]):
        git(folder, *words)


@contextmanager
def browsing(file, **settings):
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("there is no Chromium on the PATH")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium)
        page, problems = browser.new_page(**settings), []
        page.on("pageerror", problems.append)
        page.on("request", lambda request: request.url == file.as_uri() or problems.append(request.url))
        page.goto(file.as_uri())
        yield page
        browser.close()
    assert not problems
