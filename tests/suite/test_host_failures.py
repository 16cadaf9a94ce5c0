"""A worker that is killed, hangs or finds its disk full never gives exit 0, and leaves nothing wrong behind."""

import json
import os
import subprocess
import sys
import textwrap

import psutil
import pytest
from helpers import ADAPTERS, REFERENCE_PYTHON, ROOT, run_cli, start_repository, wait_until

# Every Python in a run imports this. A worker of the side that STAGE names meets TROUBLE at that operation.
SITE = """
import ctypes, json, os, signal, sys

def meet_trouble():
    if os.environ["TROUBLE"] == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    if os.environ["TROUBLE"] == "hangs":
        ctypes.PyDLL(None).sleep(600)
    try:
        open("/dev/full", "wb", buffering=0).write(b"0")
    except OSError as error:
        from rlconform.backends import stack_call
        with stack_call():
            raise RuntimeError("cannot save") from error

def side_of(args):
    if not args.get("adapter"):
        return "oracle"
    return "base" if args.get("is_base") else "rehearsal" if args.get("probes") is False else "stack"

def watch(frame, event, _):
    if frame.f_code.co_name == "perform":
        op, args = frame.f_locals["op"], frame.f_locals["args"]
        side = vars(watch).setdefault("side", side_of(args))
        hit = os.environ["STAGE"] in (f"{side} {op}", f"{side} {op.partition('.')[0]}")
        if hit or not os.environ["STAGE"].startswith(side):
            sys.settrace(None)
        if hit:
            meet_trouble()

if os.environ.get("STAGE") and sys.orig_argv[-1].endswith("worker/main.py"):
    sys.settrace(watch)
"""
TROUBLES = ("killed", "hangs", "full disk")
BLIND = 'def is_multimodal(model_type, processor):\n    return processor == "multimodal" and model_type != "gemma4"\n'
TINY = ["--backend", ADAPTERS / "checkout.py", "--source", "fork", "--case", "family.upgrade/gemma4/multimodal"]
TINY += ["--case", "family.upgrade/qwen3_5/none"]
# It answers as the reference would, without its libraries.
REHEARSING = """
from rlconform.backends import Adapter

class Mine(Adapter):
    def compose_command(self, keys, **_):
        values = dict.fromkeys(keys) | {"algorithm.use_kl_in_reward": True, "algorithm.kl_penalty": "k1"}
        return {"values": values | {"actor_rollout_ref.actor.strategy": "own"}, "unread": [], "changed": [],
                "entrypoint": "v0", "own": True}

    def rehearse(self, **_):
        return {"absent": {}, "unknown_names": {}, "setbacks": [], "skipped": [], "model": None, "training_rows": None,
                "prompt_lengths": [], "rounds_batches": False}

    def kl(self, log_probs, ref_log_probs, **_):
        rows = [[x - y for x, y in zip(*pair)] for pair in zip(log_probs, ref_log_probs)]
        return {"kl": rows, "gradient": [[1.0] * len(row) for row in rows]}
"""
IMPATIENT = (
    "import sys, rlconform.cli, rlconform.engine.client as c; c.START_TIMEOUT = 0; sys.exit(rlconform.cli.main())"
)


@pytest.fixture
def troubled(tmp_path):
    files = {"site/sitecustomize.py": SITE, "mine.py": REHEARSING, "run.sh": "python3 -m mine.train a.b=1"}
    # They differ, so that neither gets the other's results.
    files |= {f"{side}/tiny/__init__.py": f"SIDE = {side!r}\n{BLIND}" for side in ("base", "fork")}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    def run(command, *words, stage="", trouble=""):
        env = {"PYTHONPATH": str(tmp_path / "site"), "XDG_CACHE_HOME": str(tmp_path / "cache")}
        env |= {"STAGE": stage, "TROUBLE": trouble}
        timeout = ["--timeout", 3 if trouble == "hangs" else 120]
        done = run_cli(command, *timeout, *words, cwd=tmp_path, env=env, command=(sys.executable, "-c", IMPATIENT))
        assert "Traceback" not in done.err
        return done

    return run


@pytest.mark.parametrize("trouble", TROUBLES)
@pytest.mark.parametrize("stage", ["stack start", "stack choose_builder", "base start", "base choose_builder"])
def test_no_trouble_passes_against_a_base_and_none_is_cached(troubled, stage, trouble):
    assert troubled("run", *TINY, "--against", "base", stage=stage, trouble=trouble).status in (1, 125)
    sound = troubled("run", *TINY, "--against", "base")
    assert (sound.status, [case["outcome"] for case in sound.cases.values()]) == (0, ["passed", "known"])


@pytest.mark.parametrize("trouble", TROUBLES)
@pytest.mark.parametrize("stage", ["stack start", "stack choose_builder"])
def test_no_trouble_passes_a_run_or_can_be_accepted(troubled, cli, stage, trouble):
    flags = [*TINY[:4], "--case", "family.upgrade/qwen3_5/none"]
    assert troubled("run", *flags, "--json", "run.json", stage=stage, trouble=trouble).status in (1, 125)
    if cli("accept", "run.json", "-o", "known.toml").status == 0:
        assert troubled("run", *flags, "--known", "known.toml", stage=stage, trouble=trouble).status == 1
    assert troubled("run", *flags).status == 0


@pytest.mark.parametrize("trouble", TROUBLES)
def test_no_trouble_of_an_oracle_passes(troubled, trouble):
    flags = [*TINY[:4], "--case", "family.upgrade/qwen3_5/none", "--case", "tokens.stream/chatml/user"]
    run = troubled("run", *flags, stage="oracle template", trouble=trouble)
    assert (run.status, run.cases["tokens.stream/chatml/user"]["outcome"]) == (1, "error")


@pytest.mark.parametrize("trouble", TROUBLES)
@pytest.mark.parametrize(
    "stage", ["stack start", "rehearsal start", "rehearsal compose_command", "rehearsal rehearse", "stack kl"]
)
def test_no_trouble_passes_a_check(troubled, stage, trouble):
    words = ["check", "--backend", "mine.py", "--json", "report.json", "run.sh"]
    run = troubled(*words, stage=stage, trouble=trouble)
    assert run.status == 125, run.out + run.err
    assert troubled(*words).status == 0


def test_a_flipped_sign_that_times_out_on_both_sides_is_no_pass(troubled, tmp_path):
    for side in ("base", "fork"):
        (tmp_path / side / "tiny/__init__.py").write_text(
            BLIND.replace("    return", "    while model_type == 'gemma4': pass\n    return")
        )
    run = troubled("run", *TINY, "--against", "base", "--timeout", 1)
    assert (run.status, "No worse" in run.out) == (1, False)


@pytest.mark.parametrize(("ending", "status"), [("os._exit(3)", 125), ("sys.exit(3)", 1)])
def test_a_reward_file_that_ends_the_interpreter_is_no_pass(cli, tmp_path, ending, status):
    (tmp_path / "reward.py").write_text(f"import os, sys\n{ending}")
    (tmp_path / "run.sh").write_text(
        f"python -m rlref.main_ppo actor_rollout_ref.model.path={ROOT}/fixtures/checkpoints/llama "
        "algorithm.adv_estimator=grpo actor_rollout_ref.rollout.n=2 data.train_files=a data.val_files=a "
        "reward.custom_reward_function.path=reward.py"
    )
    run = cli("check", "--python", REFERENCE_PYTHON, "--json", "report.json", "run.sh")
    assert (run.status, run.report["launches"][0]["checked"]) == (status, status == 1), run.out


def on_a_small_disk(folder, *words, cwd, free="0", **env):
    """With `folder` on a file system that has so many bytes left. What was in it is there, and is copied back."""
    script = f"""
        cp -a {folder} {folder}.before && mount -t tmpfs -o size=8m none {folder} && cp -a {folder}.before/. {folder}
        cat /dev/zero > {folder}/.filler 2> /dev/null; truncate -s -{free} {folder}/.filler
        "$@"; status=$?
        rm {folder}/.filler && cp -a {folder} {folder}.after && exit $status
    """
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", textwrap.dedent(script), "sh"]
    (cwd / folder).mkdir(exist_ok=True)
    return run_cli(*words, cwd=cwd, command=[*command, sys.executable, "-m", "rlconform"], env=env)


@pytest.mark.parametrize(
    ("variable", "ref", "free"),
    [("XDG_CACHE_HOME", "HEAD", 0), ("TMPDIR", "base", "64k")],
)
@pytest.mark.usefixtures("troubled")
def test_a_disk_that_is_really_full_gets_one_line_and_125(tmp_path, variable, ref, free):
    start_repository(tmp_path / "fork")
    env = {"XDG_CACHE_HOME": str(tmp_path / "cache"), variable: str(tmp_path / "disk")}
    run = on_a_small_disk("disk", "run", *TINY, "--against", ref, cwd=tmp_path, free=free, **env)
    assert (run.status, run.err.count("\n")) == (125, 1), run.err


@pytest.mark.usefixtures("troubled")
def test_results_that_cannot_be_kept_cost_no_verdict(tmp_path):
    run = on_a_small_disk(
        "disk", "run", *TINY, "--against", "base", cwd=tmp_path, free=0, XDG_CACHE_HOME=str(tmp_path / "disk")
    )
    assert (run.status, [case["outcome"] for case in run.cases.values()]) == (0, ["passed", "known"])


@pytest.mark.usefixtures("troubled")
def test_a_stack_that_fills_the_disk_and_says_nothing_errs(tmp_path):
    filling = "    __import__('os').system('cat /dev/zero > filler')\n    return"
    (tmp_path / "fork/tiny/__init__.py").write_text(BLIND.replace("    return", filling))
    run = on_a_small_disk("disk", "run", *TINY[:6], cwd=tmp_path, free="7m", TMPDIR=str(tmp_path / "disk"))
    assert [case["outcome"] for case in run.cases.values()] == ["error"]


def test_accept_on_a_full_disk_leaves_the_list_whole(toy, tmp_path):
    toy("wrong", "--json", "run.json")
    (tmp_path / "disk").mkdir()
    (tmp_path / "disk/known.toml").write_text(text := "# A reason that took a day to find.\n" * 300 + "format = 1\n")
    run = on_a_small_disk("disk", "accept", "run.json", "-o", "disk/known.toml", cwd=tmp_path, free="4k")
    assert (run.status, "No space left" in run.err) == (2, True)
    assert {file.name: file.read_text() for file in (tmp_path / "disk.after").iterdir()} == {"known.toml": text}


@pytest.mark.parametrize("mistake", [["--against", "no-such"], ["--against"], ["--rule", "no-such"]])
def test_an_earlier_report_does_not_pass_for_that_of_a_run_with_wrong_usage(toy, tmp_path, mistake):
    outputs = ["--json", "run.json", "--junit", "run.xml", "--html", "run.html"]
    toy("", *outputs)
    assert toy("", *outputs, *mistake).status == 2
    assert json.loads((tmp_path / "run.json").read_text())["complete"] is False
    assert 'errors="1"' in (tmp_path / "run.xml").read_text()
    assert "Incomplete" in (tmp_path / "run.html").read_text()


def test_nor_for_that_of_a_run_that_is_killed(toy, tmp_path):
    toy("", "--json", "run.json")
    command = [sys.executable, "-m", "rlconform", "run", "--backend", ADAPTERS / "toy.py", "--rule=family.upgrade"]
    env = os.environ | {"TROUBLE": "hang", "PID_FILE": str(tmp_path / "pids"), "TMPDIR": str(tmp_path)}
    with subprocess.Popen([*command, "--json", "run.json"], cwd=tmp_path, env=env) as run:
        wait_until((tmp_path / "pids").exists)
        run.kill()
    assert json.loads((tmp_path / "run.json").read_text())["complete"] is False


def test_a_script_does_not_outlive_a_check_that_is_killed(tmp_path):
    (tmp_path / "run.sh").write_text("set -m\nwhile :; do :; done &\nwhile :; do :; done")

    def shells():
        processes = psutil.process_iter(["cmdline"])
        return [each for each in processes if f"{tmp_path}/run.sh" in " ".join(each.info["cmdline"] or ())]

    command = [sys.executable, "-m", "rlconform", "check", "run.sh"]
    with subprocess.Popen(command, cwd=tmp_path, env=os.environ | {"TMPDIR": str(tmp_path)}) as check:
        wait_until(lambda: len(shells()) >= 3)  # With the supervisor.
        check.kill()
    wait_until(lambda: not shells())
