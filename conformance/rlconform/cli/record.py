"""Run a real job as it is, and keep a record of its first steps for `audit`."""

import argparse
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from rlconform.auditing.faults import deciding_keys
from rlconform.errors import NothingJudged, UsageError
from rlconform.protocol.record import OPTIONS, RECORD, TROUBLE
from rlconform.reports.text import printable
from rlconform.resources import PACKAGE

MOST_STEPS = 100
COPIED = ("__init__.py", "files.py", "protocol/*.py", "recording/*.py")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o", "--output", required=True, metavar="FOLDER", help="a new folder that the driver can reach"
    )
    parser.add_argument("--steps", type=int, default=2, metavar="N", help="how many to keep (default: 2)")
    parser.add_argument("launch", nargs=argparse.REMAINDER, metavar="-- COMMAND...", help="what launches the job")


def main(arguments: argparse.Namespace) -> int:
    folder, words = Path(arguments.output).absolute(), arguments.launch
    if words[:1] != ["--"] or not words[1:]:
        raise UsageError("give the job's command after `--`, as in `rlconform record -o record -- bash run.sh`.")
    if not 1 <= arguments.steps <= MOST_STEPS:
        raise UsageError(f"--steps {arguments.steps}: give a number from 1 to {MOST_STEPS}.")
    if not shutil.which(words[1]):
        raise UsageError(f"{words[1]} is no program. Start a script with its interpreter, and variables with `env`.")
    if os.pathsep in str(folder):
        raise UsageError(f"-o {folder}: PYTHONPATH cannot hold a name with `{os.pathsep}`. Choose another.")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"-o {arguments.output} is there already. Name a new folder, or an empty one.")
    hook = _write_the_hook(folder, arguments.steps)
    _say(f"{folder} will hold your prompts and responses as token ids. Share it as you would your data.")
    status = _run(words[1:], hook)
    if (folder / TROUBLE).exists():
        _say(f"the recorder stopped early. {folder / TROUBLE} says why.")
    if (folder / RECORD).exists():
        _say(f"next: rlconform audit --model CHECKPOINT {shlex.quote(arguments.output)}")
        return status
    why = (
        "nothing is recorded: no trainer came to an update. If the job runs on a Ray cluster that is already up, or "
        f"sets PYTHONPATH itself, put {hook} first on that path. See docs/audit.md."
    )
    if not status:
        raise NothingJudged(why)
    _say(why)
    return status


def _say(message: str) -> None:
    print(f"rlconform: {printable(message)}", file=sys.stderr, flush=True)


def _write_the_hook(folder: Path, steps: int) -> Path:
    """With a copy of the recorder, for a driver on a node that sees this folder and not the suite."""
    hook = (folder / OPTIONS).parent
    for file in (file for glob in COPIED for file in PACKAGE.glob(glob)):
        (copy := hook / "lib/rlconform" / file.relative_to(PACKAGE)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)
    shutil.copyfile(PACKAGE / "recording/hook.py", hook / "sitecustomize.py")
    (folder / OPTIONS).write_text(json.dumps({"steps": steps, "keys": deciding_keys()}))
    return hook


def _run(command: list[str], hook: Path) -> int:
    """The job's own status. It gets our signals, but for the Ctrl-C that a terminal has already sent it."""
    path = os.pathsep.join(filter(None, [str(hook), os.environ.get("PYTHONPATH")]))
    with subprocess.Popen(command, env=os.environ | {"PYTHONPATH": path}, close_fds=False) as job:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, lambda number, _: job.send_signal(number))
        if sys.stdin and sys.stdin.isatty():
            signal.signal(signal.SIGINT, signal.SIG_IGN)
    return job.returncode if job.returncode >= 0 else 128 - job.returncode
