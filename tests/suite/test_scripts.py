"""Launch scripts run among stand-ins."""

import functools
import os
import select
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from helpers import ADAPTERS, forbidding, run_cli

from rlconform.protocol import Unsupported
from rlconform.scripts import capture as scripts


def capture(tmp_path, text, branch="default"):
    (script := tmp_path / "run.sh").write_text(text)
    return scripts.capture(script, ["last=1"], scripts.variables_of(script, branch), tmp_path, tmp_path)


@pytest.fixture(params=["namespaces", "landlock"], ids="no {}".format)
def host(request, monkeypatch):
    """One that forbids either guard, as a default container does the first."""
    sandboxed = scripts.sandboxed
    monkeypatch.setattr(scripts, "sandboxed", lambda *given: forbidding(request.param, command=sandboxed(*given)))


def launched(result):
    return [(launch.module, *launch.arguments) for launch in result.launches]


@pytest.mark.parametrize(
    "line",
    [
        "python3 LAUNCH | tee log",
        "python3.11 -u LAUNCH",
        "exec python3.12 LAUNCH",
        "uv run python LAUNCH",
        "torchrun --nproc_per_node=2 LAUNCH",
        "python -m torch.distributed.run LAUNCH",
        "accelerate launch --num_processes 8 LAUNCH",
        "srun --nodes=2 python LAUNCH",
        "nohup python LAUNCH > log 2>&1 &",
        "(sleep 5; python LAUNCH) &",
        "timeout 3h python LAUNCH",
        "env A=1 /opt/conda/bin/python LAUNCH",
        "conda run -n verl python LAUNCH",
        "a-sites-own-wrapper python LAUNCH",
        "ray job submit -- python3 LAUNCH",
        "ray job submit --no-wait -- bash -c \"python3 -m a.main 'x=b c' $1\"",
        "sbatch --wrap=\"python3 -m a.main 'x=b c' $1\"",
        "srun sh -c \"exec python -m a.main 'x=b c' $1\"",
        ".venv/bin/python LAUNCH",
        'P=(/no/such/python -u); A="b c" "${P[@]}" LAUNCH',
        "exec $HOME/env/bin/python LAUNCH",
        f"{sys.executable} LAUNCH",
        f"export PATH={Path(sys.executable).parent}:$PATH; python LAUNCH",
        '"$(which python3)" LAUNCH',
        'main() { .venv/bin/python LAUNCH; }; main "$@"',
        '"$PWD/my env/bin/python" LAUNCH',
        'A=1 "$PWD/my env/bin/python" LAUNCH 2>&1 | tee log',
        'exec "$PWD/my env/bin/python" LAUNCH',
        "python3 -um a.main 'x=b c' $1",
        "sbatch <<EOF\n#!/bin/bash\n#SBATCH -N 2\nsrun python -m a.main 'x=b c' $1\nEOF",
        "ssh host <<EOF\npython -m a.main 'x=b c' $1\nEOF",
        "while [ ! -f /no/such ]; do sleep 5; done; python LAUNCH",
        "until ray status | grep -q GPU; do sleep 5; done; python LAUNCH",
        "while true; do\nif [[ $(ray status) = up ]]; then\npython LAUNCH\nbreak\nfi\nsleep 5\ndone",
        "python a/main.py 'x=b c' \"$@\"",
    ],
)
def test_a_launch_is_seen_behind_whatever_wraps_it(tmp_path, line):
    (tmp_path / "my env/bin").mkdir(parents=True)
    (tmp_path / "my env/bin/python").symlink_to("/bin/false")
    line = line.replace("LAUNCH", "-m a.main 'x=b c' \"$@\"")
    result = capture(tmp_path, f"set -xeuo pipefail\nexport CUDA_VISIBLE_DEVICES=4,5\n{line}")
    assert (result.status, launched(result)) == (0, [("a.main", "x=b c", "last=1")]), result.errors
    assert result.launches[0].visible["cuda"] == "4,5"


@pytest.mark.parametrize(
    "call", ["bash inner.sh", "./inner.sh", "srun inner.sh", "sbatch -N 2 ./inner.sh", ". inner.sh"]
)
def test_a_script_that_another_starts_is_followed(tmp_path, call):
    (tmp_path / "inner.sh").write_text('#!/bin/sh\npython3 -m a "$@"')
    assert launched(capture(tmp_path, f"chmod +x inner.sh\ncp $0 copy.sh\n{call} x=1")) == [("a", "x=1")]


def test_every_launch_is_kept_in_its_order_and_nothing_else_is_one(tmp_path):
    others = 'pkill -f "python -m a"\npython -c "print(1)" -m a\ngit commit -m a.b\ncp a.py b.py'
    result = capture(tmp_path, f"{others}\nfor n in 1 2 3; do python3 -m a n=$n; done")
    assert launched(result) == [("a", "n=1"), ("a", "n=2"), ("a", "n=3")]


def test_the_shells_own_state_is_left_as_it_was(tmp_path):
    text = "[[ ab =~ (a)(b) ]]; x=${BASH_REMATCH[2]}\nfalse | true\ny=${PIPESTATUS[0]}\nfalse\npython3 -m a $x $y $?"
    assert launched(capture(tmp_path, text)) == [("a", "b", "1", "1")]


def test_a_path_with_spaces_in_an_array_or_a_substitution_is_no_program(tmp_path):
    text = 'A=(\n"x=/b c"\ny=$PWD\n)\nB=$(basename "/d e" f)\npython3 -m a "${A[0]}" "$B"'
    assert launched(capture(tmp_path, text)) == [("a", "x=/b c", "d e")]


def test_a_log_that_cannot_be_written_here_does_not_hide_the_launch(tmp_path):
    text = "mkdir -p /no/logs\npython3 -m a > /no/logs/a 2>&1\npython3 -m b | tee /no/logs/b"
    assert launched(capture(tmp_path, text)) == [("a",), ("b",)]


def test_clean_up_commands_do_nothing(tmp_path):
    (precious := tmp_path / "precious").touch()
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as bystander:
        launch = capture(
            tmp_path,
            f"set -e\nray stop\nrm {precious}\nkill -9 {bystander.pid}\n/bin/kill {bystander.pid}\n"
            "echo x > ~/file\npython3 -m a",
        )
        assert (launched(launch), precious.exists(), bystander.poll()) == ([("a",)], True, None)
        bystander.communicate(b"\n")


def contents(folder):
    return {path: (path.read_bytes(), path.stat().st_mode) for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "line",
    [
        "python3 -m a | tee train.log",
        "python3 -m a > train.log 2>&1",
        "sed -i s/loss/gain/ train.log; grep gain train.log; python3 -m a",
        "mkdir -p ../logs; python3 -m a >> ../logs/new.log",
        "/bin/chmod 600 train.log; /bin/rm train.log; python3 -m a",
        "echo x > link; python3 -m a",
        "echo x > FOLDER/train.log; echo x > ~/log; echo x > /tmp/log; python3 -m a",
    ],
)
def test_a_script_writes_as_usual_and_leaves_the_users_files_as_they_were(tmp_path, line, host):
    (folder := tmp_path / "my, fork" / "examples").mkdir(parents=True)
    line = line.replace("FOLDER", f"'{folder}'")
    (folder / "train.log").write_text("a week's loss")
    (folder / "link").symlink_to(folder / "train.log")
    (folder / "run.sh").write_text(f'set -eo pipefail\ncd "$(dirname "$0")"\n{line}')
    before = contents(folder.parent)
    launch = scripts.capture(folder / "run.sh", [], {}, tmp_path, folder.parent)
    assert (launch.status, launched(launch)) == (0, [("a",)])
    assert contents(folder.parent) == before


def test_a_script_that_must_write_elsewhere_cannot_and_is_not_blamed(tmp_path, host):
    with tempfile.TemporaryDirectory(dir="/var/tmp") as elsewhere:
        with pytest.raises(Unsupported, match="may not write outside"):
            capture(tmp_path, f"set -e\necho x > {elsewhere}/log\npython3 -m a")
        assert not list(Path(elsewhere).iterdir())


@pytest.mark.parametrize(
    "code",
    [
        "open(file, 'w')",
        "os.truncate(file, 0)",
        "os.remove(file)",
        "os.rename(file, 'away')",
        "os.chmod(file, 0)",
        "os.utime(file, (0, 0))",
        "os.link(file, 'twin'); open('twin', 'w')",
        "socket.create_connection(('127.0.0.1', port))",
        "socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', ('127.0.0.1', port))",
    ],
)
def test_python_code_changes_no_file_and_reaches_no_server(tmp_path, host, code):
    (file := tmp_path / "precious").write_text("a week's loss")
    (own := tmp_path / "own").mkdir()
    with socket.create_server(("127.0.0.1", 0)) as server, socket.socket(type=socket.SOCK_DGRAM) as listener:
        listener.bind(server.getsockname())
        given = f"import os, socket; file, port = {str(file)!r}, {server.getsockname()[1]}; open('ran', 'w')"
        before = contents(tmp_path), file.stat().st_mtime_ns
        subprocess.run(scripts.sandboxed([sys.executable, "-c", f"{given}; {code}"], own, [own]), cwd=own, check=False)
        (own / "ran").unlink()
        assert (contents(tmp_path), file.stat().st_mtime_ns) == before
        assert select.select([server, listener], [], [], 0)[0] == []


@pytest.mark.skipif(os.getuid() != 0, reason="only root can give a folder away")
@pytest.mark.parametrize(("user", "mode"), [(0, 0o750), (1235, 0o770)], ids=["root", "a teammate"])
def test_a_script_reads_and_writes_in_a_folder_of_another_user(monkeypatch, user, mode):
    monkeypatch.setattr(subprocess, "Popen", functools.partial(subprocess.Popen, user=user, group=1234))
    if user:  # The guard needs only the standard library, and a user's interpreter may lie in root's home.
        monkeypatch.setattr(sys, "executable", "/usr/bin/python3")
    if subprocess.call(["sh", "-c", f"{sys.executable} -I -S -c pass && test -r {scripts.__file__}"]):
        pytest.skip("only root can run this interpreter")
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name, "theirs")).mkdir()
        (folder / "run.sh").write_text("set -e\necho x > log\npython3 -m a $(cat log)")
        for path in (Path(name), folder, folder / "run.sh"):
            os.chown(path, 1234, 1234)
            path.chmod(mode)
        os.setegid(1234)
        os.seteuid(user)
        try:
            monkeypatch.setattr(Path, "home", lambda: folder)
            assert launched(scripts.capture(folder / "run.sh", [], {}, Path(name), folder)) == [("a", "x")]
        finally:
            os.seteuid(0)
            os.setegid(0)
        assert not (folder / "log").exists()


@pytest.mark.parametrize("rules", [[], ["--rule=recipe.composes"], ["--rule=recipe", "--rule=family.upgrade"]])
def test_without_any_guard_a_script_is_refused_unless_the_user_insists(tmp_path, rules):
    with tempfile.TemporaryDirectory(dir="/var/tmp") as elsewhere:
        (tmp_path / "run.sh").write_text(f"echo x > {elsewhere}/ran\npython3 -m a")
        command = forbidding("namespaces", "landlock", command=[sys.executable, "-m", "rlconform"])
        words = ["run", "--backend", ADAPTERS / "toy.py", "--recipe", "run.sh", *rules]
        run = run_cli(*words, cwd=tmp_path, command=command)
        assert (run.status, "pass --no-sandbox" in run.out, Path(elsewhere, "ran").exists()) == (125, True, False)
        run_cli(*words, "--no-sandbox", cwd=tmp_path, command=command)
        assert Path(elsewhere, "ran").exists()


def test_a_script_that_never_ends_is_stopped(tmp_path, monkeypatch):
    monkeypatch.setattr(scripts, "TIME_LIMIT", 0.3)
    assert capture(tmp_path, "while :; do :; done").status is None


def test_a_file_that_only_the_real_host_has_is_not_sourced(tmp_path):
    (tmp_path / "common.sh").write_text("size=4")
    absent = 'source /no/such/set_env.sh\nsource "$(conda info --base)/etc/profile.d/conda.sh"\ncd /no/such'
    usual = "conda activate a\nulimit -n 999999999\n. ./common.sh"
    result = capture(tmp_path, f"set -e\n{absent}\n{usual}\npython3 -m a $size")
    assert (result.status, launched(result)) == (0, [("a", "4")])
    assert result.absent == ["/no/such/set_env.sh", "/etc/profile.d/conda.sh", "/no/such"]


def test_a_broken_line_continuation_is_noticed(tmp_path):
    assert capture(tmp_path, "python3 -m a \\ \n  b.c=1").strays == ["b.c=1"]


def test_a_script_that_detects_its_device_has_both_branches(tmp_path):
    text = "DEVICE=${DEVICE:-$(python3 -c 'import torch_npu' && echo npu || echo gpu)}\npython3 -m a $DEVICE"
    seen = [capture(tmp_path, text, branch).launches[0].arguments for branch in ("default", "cuda", "npu")]
    assert (scripts.branches(tmp_path / "run.sh"), seen) == (["default", "cuda", "npu"], [["gpu"], ["gpu"], ["npu"]])
