"""Launch scripts run among stand-ins."""

import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from helpers import ADAPTERS, run_cli

from rlconform.protocol import Unsupported
from rlconform.scripts import capture as scripts


def capture(tmp_path, text, branch="default"):
    (script := tmp_path / "run.sh").write_text(text)
    return scripts.capture(script, branch, ["last=1"], tmp_path)


@pytest.mark.parametrize(
    "launcher",
    [
        "python3",
        "uv run python",
        "torchrun --nproc_per_node=2",
        "python -m torch.distributed.run",
        "ray job submit -- python3",
    ],
)
def test_the_final_command_is_captured(tmp_path, launcher):
    launch = capture(
        tmp_path, f"python3 -m prepare\nexport CUDA_VISIBLE_DEVICES=4,5\n{launcher} -m a.main 'x=b c' \"$@\" | tee log"
    )
    assert (launch.status, launch.module, launch.arguments, launch.visible["cuda"]) == (
        0,
        "a.main",
        ["x=b c", "last=1"],
        "4,5",
    )


def test_clean_up_commands_do_nothing(tmp_path):
    (precious := tmp_path / "precious").touch()
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as bystander:
        launch = capture(
            tmp_path, f"set -e\nray stop\nrm {precious}\nkill -9 {bystander.pid}\necho x > ~/file\npython3 -m a"
        )
        assert (launch.module, precious.exists(), bystander.poll()) == ("a", True, None)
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
    ],
)
def test_a_script_writes_as_usual_and_leaves_the_users_files_as_they_were(tmp_path, line):
    (folder := tmp_path / "my, fork" / "examples").mkdir(parents=True)
    (folder / "train.log").write_text("a week's loss")
    (folder / "link").symlink_to(folder / "train.log")
    (folder / "run.sh").write_text(f'set -eo pipefail\ncd "$(dirname "$0")"\n{line}')
    before = contents(folder.parent)
    launch = scripts.capture(folder / "run.sh", "default", [], tmp_path)
    assert (launch.status, launch.module) == (0, "a")
    assert contents(folder.parent) == before


def test_a_script_that_must_write_elsewhere_cannot_and_is_not_blamed(tmp_path):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as elsewhere:
        with pytest.raises(Unsupported, match="may not write outside"):
            capture(tmp_path, f"set -e\necho x > {elsewhere}/log\npython3 -m a")
        assert not list(Path(elsewhere).iterdir())


def test_without_namespaces_a_script_is_refused(tmp_path):
    (tmp_path / "run.sh").write_text(f"echo x > {tmp_path}/ran\npython3 -m a")
    forbid = 'echo 0 > /proc/sys/user/max_user_namespaces && exec "$@"'  # Within the namespace that it runs in.
    command = ["unshare", "--map-root-user", "sh", "-c", forbid, "sh", sys.executable, "-m", "rlconform"]
    run = run_cli("run", "--backend", ADAPTERS / "toy.py", "--recipe", "run.sh", cwd=tmp_path, command=command)
    assert (run.status, (tmp_path / "ran").exists()) == (125, False)
    assert "cannot keep them from changing your files" in run.out


def test_a_script_that_never_ends_is_stopped(tmp_path, monkeypatch):
    monkeypatch.setattr(scripts, "TIME_LIMIT", 0.3)
    assert capture(tmp_path, "while true; do sleep 1; done").status is None


def test_a_file_that_only_the_real_host_has_is_not_sourced(tmp_path):
    (tmp_path / "common.sh").write_text("size=4")
    text = f"set -e\nsource /no/such/set_env.sh\n. {tmp_path}/common.sh\npython3 -m a $size"
    assert capture(tmp_path, text).arguments == ["4"]


def test_a_broken_line_continuation_is_noticed(tmp_path):
    assert capture(tmp_path, "python3 -m a \\ \n  b.c=1").strays == ["b.c=1"]


def test_a_script_that_detects_its_device_has_both_branches(tmp_path):
    text = "DEVICE=${DEVICE:-$(python3 -c 'import torch_npu' && echo npu || echo gpu)}\npython3 -m a $DEVICE"
    seen = [capture(tmp_path, text, branch).arguments for branch in ("default", "cuda", "npu")]
    assert (scripts.branches(tmp_path / "run.sh"), seen) == (["default", "cuda", "npu"], [["gpu"], ["gpu"], ["npu"]])
