"""Runs a launch script with stand-ins for the programs that it would start, and reads off what it launches.

`sandbox` keeps the script from changing any file. That guards against accidents, and is no security boundary.
"""

import functools
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from rlconform import sandbox
from rlconform.protocol import Unsupported, WrongEnvironment
from rlconform.protocol.host import is_full
from rlconform.protocol.secrets import redacted, remember, secrets_in
from rlconform.resources import RECIPES
from rlconform.scripts.launches import Launch, launch_in
from rlconform.scripts.mirror import Mirror
from rlconform.supervisor import supervised
from rlconform.testing.own import read_text

TIME_LIMIT, BACKGROUND_LIMIT = 20, 2
HARMLESS = (
    "awk basename bash bc cat cut date dirname echo env expr false find grep head hostname id ls mkdir mktemp nproc "
    "printf pwd readlink realpath sed seq sort tail tee tr true uname wc which whoami xargs"
)
# These run the rest of their command line.
WRAPPERS = (
    "apptainer conda docker env micromamba mpiexec mpirun nice nohup nsys numactl ray salloc sbatch setsid sh "
    "singularity srun ssh stdbuf sudo taskset time timeout tmux uv"
)
# Any other program is recorded too. These are also found by `which`, `command -v` and `xargs`.
ON_THE_PATH = ("python", "python3", "torchrun", "uv", "ray", "sh")
DEVICE_WORDS = {"cuda": "cuda|gpu", "npu": "npu", "cpu": "cpu"}
SELECTOR = re.compile(r"\$\{(device_name|DEVICE_NAME|DEVICE|device):?[-=]")
SET_BY_BASH = ("_", "PWD", "OLDPWD", "SHLVL")


@dataclass
class Capture:
    status: int | None  # None if the script ran out of time.
    errors: str
    mirror: str = ""  # What the paths in the script's own file system begin with.
    launches: list[Launch] = field(default_factory=list)
    strays: list[str] = field(default_factory=list)  # Overrides that ran as commands, as after a broken continuation.
    absent: list[str] = field(default_factory=list)  # What it wanted to source or to change into.
    unanswered: list[str] = field(default_factory=list)  # Programs that did not run, and whose output it read.

    @property
    def ending(self) -> str:
        return f"ran for over {TIME_LIMIT} s" if self.status is None else f"exited with status {self.status}"


def branches(script: Path) -> list[str]:
    """`default`, and each device that a variable of the script can choose."""
    return _branches(script, script.stat().st_ctime_ns if script.exists() else 0)


@functools.cache
def _branches(script: Path, version: int) -> list[str]:
    with suppress(Unsupported):
        if SELECTOR.search(code := code_of(script)):
            return ["default", *(name for name, words in DEVICE_WORDS.items() if re.search(rf"\b({words})\b", code))]
    return ["default"]


def code_of(script: Path) -> str:
    return re.sub(r"(?m)^\s*#.*", "", read_text(script))


def selector(script: Path) -> str | None:
    return next(iter(SELECTOR.findall(read_text(script))), None)


def variables_of(script: Path, branch: str) -> dict[str, str]:
    """Under which the script takes that branch."""
    if branch == "default" or not (variable := selector(script)):
        return {}
    says_cuda = re.search(r"""[-=\s"']cuda\b["')}\s]""", read_text(script))
    return {variable: "gpu" if branch == "cuda" and not says_cuda else branch}


def capture(
    script: Path,
    arguments: Sequence[str],
    variables: Mapping[str, str],
    scratch: Path,
    folder: Path | None = None,
    confined: bool = True,
) -> Capture:
    """It starts in `folder`, or in the current one, and has no variables but its own and those given."""
    if not (bash := shutil.which("bash")):
        raise WrongEnvironment("there is no bash to run the script with")
    private = Path(tempfile.mkdtemp(prefix="recipe-", dir=scratch)).resolve()
    mirror = Mirror(private / "shared/root", script, folder := folder or Path.cwd())
    inside = mirror.path(script.absolute().parent.resolve() / script.name)
    (calls := private / "shared/calls").mkdir(parents=True)
    programs = _programs(private / "shared/bin", bash)
    environment = {
        "PATH": str(programs),
        "HOME": str(mirror.path(Path.home().resolve())),
        "TMPDIR": str(mirror.path(Path("/tmp").resolve())),
        "USER": os.environ.get("USER", "user"),
        "LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", ""),  # Some interpreters need it to start.
        "BASH_ENV": str(Path(__file__).with_name("prelude.sh")),
        "RLCONFORM_PATH": str(programs),
        "RLCONFORM_CALLS": str(calls),
        "RLCONFORM_FOLDER": str(inside.parent),
        "RLCONFORM_HARMLESS": HARMLESS,
        "RLCONFORM_WRAPPERS": WRAPPERS,
        "RLCONFORM_NO_NPU": str(int("npu" not in variables.values())),
    }
    command = [bash, str(inside), *arguments]
    if confined and not script.resolve().is_relative_to(RECIPES.resolve()):  # Ours must run on any system.
        command = sandboxed(command, private, [private / "shared"])
    status, output = _run(
        command, environment | dict(variables), mirror.path(folder.resolve()), private / "shared/errors"
    )
    require_sandbox(private)
    if is_full(private):  # A launch may not have been recorded.
        raise OSError(f"the disk under {scratch.parent} is full")
    recorded = list(_calls(calls))
    remember(secrets_in([read_text(script), arguments, dict(variables), recorded, _unexported(calls)]))
    result = Capture(status, _last_lines(output.replace(str(mirror.folder), "")), str(mirror.folder))
    if result.status and not recorded and re.search("Read-only file system|Permission denied", result.errors):
        raise WrongEnvironment(
            f"the script stops because it may not write outside its own tree and /tmp: {result.errors}"
        )

    for kind, place, words, exported in recorded:
        own = {
            name: mirror.outside(text) for name, text in exported.items() if name not in (*environment, *SET_BY_BASH)
        }
        words = list(map(mirror.outside, words))
        if kind == "absent":
            result.absent += words
        elif "=" in words[0]:
            result.strays.append(words[0])
        elif launch := launch_in(words, place, own):
            result.launches.append(launch)
        elif kind == "read":
            result.unanswered.append(Path(words[0]).name)
    return result


def sandboxed(command: Sequence[str], private: Path, writable: Sequence[Path]) -> list[str]:
    return [sys.executable, "-I", "-S", sandbox.__file__, str(private / "refusal"), *map(str, writable), "--", *command]


def require_sandbox(private: Path) -> None:
    if (private / "refusal").exists():
        raise WrongEnvironment(
            "scripts are not run, because this system cannot keep them from changing your files "
            f"({read_text(private / 'refusal')}). That takes Linux 5.13 with Landlock, or 5.12 with user namespaces. "
            "To run your script and your code without that guard, pass --no-sandbox"
        )


def _programs(folder: Path, bash: str) -> Path:
    folder.mkdir()
    for name in HARMLESS.split():
        if found := shutil.which(name):
            (folder / name).symlink_to(found)
    for name in ON_THE_PATH:
        (folder / name).write_text(f'#!{bash}\n_rlconform_stand_in {name} "$@"\n')
        (folder / name).chmod(0o755)
    return folder


def _run(command: list[str], environment: dict[str, str], folder: Path, log: Path) -> tuple[int | None, str]:
    """Its status and its output. What it has left in the background gets a moment to finish."""
    with log.open("a+b") as errors:
        process = subprocess.Popen(
            supervised(command, linger=BACKGROUND_LIMIT),
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=errors,
            stderr=errors,
            start_new_session=True,
        )
        try:
            status = process.wait(TIME_LIMIT + BACKGROUND_LIMIT)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            process.terminate()
            process.wait()
        errors.seek(max(errors.seek(0, os.SEEK_END) - 100_000, 0))
        return status, errors.read().decode(errors="replace")


def _last_lines(output: str) -> str:
    return " | ".join([line for line in redacted(output)[-2000:].split("\n") if line][-2:])


def _unexported(calls: Path) -> list[dict[str, str]]:
    """The script's variables that may be secrets, as `prelude.sh` notes them."""
    file = calls.with_name("variables")
    pairs = (entry.partition("=") for entry in os.fsdecode(file.read_bytes() if file.exists() else b"").split("\0"))
    return [{name: value} for name, _, value in pairs]


def _calls(folder: Path) -> Iterator[tuple[str, Path, list[str], dict[str, str]]]:
    """In their order, as `prelude.sh` records them."""
    for file in sorted(folder.iterdir(), key=lambda file: (file.stat().st_mtime_ns, file.name)):
        exported, _, call = os.fsdecode(file.read_bytes()).partition("\0\0")
        if len(fields := call.split("\0")[:-1]) > 2:  # A script that ran out of time may have left half a record.
            pairs = (entry.partition("=") for entry in exported.split("\0"))
            own = {name: value for name, _, value in pairs if not name.startswith("RLCONFORM_")}
            yield fields[0], Path(fields[1]), fields[2:], own
