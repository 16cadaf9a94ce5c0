"""Runs a launch script with stand-ins for the programs that it would start, and reads off its final command.

`sandbox` keeps the script from changing any file. That guards against accidents, and is no security boundary.
"""

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from rlconform.protocol import Unsupported, WrongEnvironment
from rlconform.resources import RECIPES
from rlconform.scripts import sandbox
from rlconform.testing.own import read_text

TIME_LIMIT = 20
LAUNCHERS = ("python", "python3", "torchrun", "uv", "ray")
HARMLESS = (
    "awk basename bash cat cut date dirname echo env expr grep head hostname id ls mkdir nproc printf pwd readlink "
    "realpath sed seq sh sort tail tee tr uname wc which"
)
VISIBLE = {"cuda": "CUDA_VISIBLE_DEVICES", "npu": "ASCEND_RT_VISIBLE_DEVICES"}
DEVICE_WORDS = {"cuda": "cuda|gpu", "npu": "npu", "cpu": "cpu"}
SELECTOR = re.compile(r"\$\{(device_name|DEVICE_NAME|DEVICE|device):?[-=]")

LAUNCHER = """#!/bin/sh
case "$*" in *"import torch_npu"*) exit "$NO_NPU" ;; esac
{ printf '%s\\0' "${CUDA_VISIBLE_DEVICES-}" "${ASCEND_RT_VISIBLE_DEVICES-}" "$@"; printf '\\1'; } >> "$CALLS"
"""
# Any other program, such as rm or pkill, does nothing.
PRELUDE = 'enable -n kill\ncommand_not_found_handle() { case $1 in *=*) echo "$1" >> "$CALLS.strays" ;; esac; }\n'
# For a script that sources a file which only its real host has, such as CANN's set_env.sh.
SKIP_ABSENT = 'source() { [[ $1 == /* && ! -e $1 ]] || builtin source "$@"; }\n.() { source "$@"; }\n'


@dataclass(frozen=True)
class Launch:
    status: int | None  # None if the script ran out of time.
    errors: str
    strays: list[str]  # Overrides that ran as commands, as after a broken line continuation.
    module: str
    arguments: list[str]
    visible: dict[str, str]


def branches(script: Path) -> list[str]:
    """`default`, and each device that a variable of the script can choose."""
    with suppress(Unsupported):
        code = re.sub(r"(?m)^\s*#.*", "", read_text(script))
        if SELECTOR.search(code):
            return ["default", *(name for name, words in DEVICE_WORDS.items() if re.search(rf"\b({words})\b", code))]
    return ["default"]


def selector(script: Path) -> str | None:
    return next(iter(SELECTOR.findall(read_text(script))), None)


def capture(script: Path, branch: str, arguments: Sequence[str], scratch: Path) -> Launch:
    if not (bash := shutil.which("bash")):
        raise WrongEnvironment("there is no bash to run the script with")
    private, variable = Path(tempfile.mkdtemp(prefix="recipe-", dir=scratch)).resolve(), selector(script)
    (root := private / "shared").mkdir()
    (programs := root / "bin").mkdir()
    (home := root / "home").mkdir()
    for name in HARMLESS.split():
        if found := shutil.which(name):
            (programs / name).symlink_to(found)
    for name in LAUNCHERS:
        (programs / name).write_text(LAUNCHER)
        (programs / name).chmod(0o755)
    sourced = re.findall(r"""(?:^|[\s;])(?:source|\.)\s+["']?(/[^\s"';]+)""", read_text(script))
    prelude = PRELUDE if all(Path(file).exists() for file in sourced) else PRELUDE + SKIP_ABSENT
    (root / "prelude").write_text(prelude)
    (calls := root / "calls").touch()
    environment = {
        "PATH": programs,
        "HOME": home,
        "TMPDIR": home,
        "BASH_ENV": root / "prelude",
        "CALLS": calls,
        "USER": "user",
    }
    chosen = "gpu" if branch == "cuda" and not re.search(r"""[-=\s"']cuda\b["')}\s]""", read_text(script)) else branch
    settings = {"NO_NPU": str(int(branch != "npu")), **({variable: chosen} if variable and branch != "default" else {})}

    command = [bash, str(script.absolute()), *arguments]
    if not script.resolve().is_relative_to(RECIPES.resolve()):  # Ours write nothing, and must run on any system.
        command = [sys.executable, "-I", "-S", sandbox.__file__, str(private), str(script.parent.resolve()), *command]
        environment["LD_LIBRARY_PATH"] = os.environ.get("LD_LIBRARY_PATH", "")  # Some interpreters need it to start.

    with (root / "errors").open("w+b") as errors:
        process = subprocess.Popen(
            command,
            cwd=home,
            env={name: str(value) for name, value in environment.items()} | settings,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=errors,
            start_new_session=True,
        )
        try:
            status = process.wait(TIME_LIMIT)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        errors.seek(max(errors.seek(0, os.SEEK_END) - 2000, 0))
        said = " | ".join(
            [line for line in errors.read().decode(errors="replace").split("\n") if line and line[0] != "+"][-2:]
        )

    if (private / sandbox.REFUSAL).exists() and (cause := read_text(private / sandbox.REFUSAL)):
        raise WrongEnvironment(
            f"scripts are not run, because this system cannot keep them from changing your files ({cause}). "
            "That takes Linux 5.12 and user namespaces, which Docker allows with `--security-opt seccomp=unconfined`"
        )
    if status and "Read-only file system" in said:
        raise WrongEnvironment(f"the script stops because it may not write outside its own tree and /tmp: {said}")

    strays = read_text(root / "calls.strays").split() if (root / "calls.strays").exists() else []
    for call in reversed(calls.read_bytes().decode(errors="replace").split("\1")):
        words = call.split("\0")[:-1]
        places = [
            place + 1
            for place, word in enumerate(words[:-1])
            if word == "-m" and not words[place + 1].startswith(("torch.", "pip"))
        ]
        if places:
            return Launch(
                status,
                said,
                strays,
                words[places[-1]],
                words[places[-1] + 1 :],
                dict(zip(VISIBLE, words, strict=False)),
            )
    return Launch(status, said, strays, "", [], {})
