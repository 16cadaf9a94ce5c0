"""`--against`, `--known` and `diff` give one answer, whatever becomes of a base's and a fork's cases."""

import json
import subprocess
import sys

import pytest
from helpers import ADAPTERS
from hypothesis import example, given, settings
from hypothesis import strategies as st

STACK = """
def here(): raise KeyError
def there(): raise KeyError
def act(outcome):
    if outcome == "full disk":
        open("/dev/full", "wb", buffering=0).write(b"0")
    return {"here": here, "there": there, "passed": lambda: 0, "one": lambda: 1, "two": lambda: 2}[outcome]()
"""
ERRORS, FAILURES = ("error", "full disk"), ("here", "there", "one", "two")
NAMES, MUSTS = ("a", "b", "optional"), ("a", "b")
OUTCOME = st.sampled_from(["passed", "unsupported", *ERRORS, *FAILURES])
# Most of a fork's cases are as its base's.
PAIR = st.one_of(OUTCOME.map(lambda same: (same, same)), st.just(("passed", "passed")), st.tuples(OUTCOME, OUTCOME))
SOUND = ("passed", "passed")
# One process for all commands spares their imports.
COMMANDS = """
import contextlib, io, json, sys
from rlconform.cli import main
for line in sys.stdin:
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(out):
        status = main(json.loads(line))
    print(json.dumps([status, out.getvalue()]), flush=True)
"""


@pytest.fixture(scope="module")
def rlconform(tmp_path_factory):
    folder, pipe = tmp_path_factory.mktemp("routes"), subprocess.PIPE
    command = ["env", f"XDG_CACHE_HOME={folder}", "GITHUB_STEP_SUMMARY=", sys.executable, "-c", COMMANDS]
    with subprocess.Popen(command, cwd=folder, stdin=pipe, stdout=pipe, text=True) as process:

        def call(*words):
            print(json.dumps([*map(str, words)]), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        call.folder = folder
        yield call


def got_worse(before, now):
    return now in ERRORS or (now != before and now != "passed" and (now, before) != ("unsupported", "unsupported"))


@pytest.mark.slow
@settings(max_examples=20, derandomize=True, database=None, deadline=None)
@given(st.tuples(PAIR, PAIR, PAIR))
@example((("one", "unsupported"), SOUND, SOUND))
@example((("error", "error"), SOUND, SOUND))
@example((("full disk", "full disk"), SOUND, SOUND))
@example((("error", "unsupported"), SOUND, SOUND))
@example((("here", "there"), SOUND, SOUND))
@example((("here", "here"), ("one", "one"), ("passed", "two")))
@example((SOUND, SOUND, ("error", "error")))
def test_the_three_routes_agree_and_exit_0_means_that_nothing_erred_or_got_worse(rlconform, pairs):
    folder, (base, fork) = rlconform.folder, (dict(zip(NAMES, side, strict=True)) for side in zip(*pairs, strict=True))
    for name, outcomes in (("base", base), ("fork", fork)):
        (folder / name / "tiny").mkdir(parents=True, exist_ok=True)
        (folder / name / "tiny/__init__.py").write_text(f"OUTCOMES = {outcomes}\n{STACK}")
    (folder / "known.toml").unlink(missing_ok=True)

    def run(source, report, *flags):
        target = ["--backend", ADAPTERS / "scripted.py", "--rules", ADAPTERS / "scripted_rules.py", "--rule=team"]
        status, _ = rlconform("run", *target, "--source", source, "--json", report, *flags)
        cases = json.loads((folder / report).read_text())["cases"]
        return status, {case["id"]: (case["outcome"], case.get("change")) for case in cases}

    run("base", "base.json")
    rlconform("accept", "base.json", "-o", "known.toml")
    listed, by_list = run("fork", "listed.json", "--known", "known.toml")
    against, by_base = run("fork", "against.json", "--against", "base")
    diff, said = rlconform("diff", "base.json", "against.json")

    assert by_list == by_base
    assert {line.split()[0] for line in said.splitlines() if line.startswith("  ")} >= {
        case_id for case_id, (_, change) in by_base.items() if change
    }
    # A list also has to be kept current.
    stale = any(change in ("fixed", "fails differently") for _, change in by_base.values())
    assert (diff, listed) == (against, 1 if stale else against)
    worse = any(got_worse(base[name], fork[name]) for name in MUSTS) or fork["optional"] in ERRORS
    lost = fork["optional"] == "unsupported" != base["optional"]
    assert (against == 0) == (not worse and not lost and set(fork.values()) != {"unsupported"})
