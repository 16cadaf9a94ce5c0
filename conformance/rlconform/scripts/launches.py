"""Reading the launch of a Python program off a command line, whatever wraps it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from rlconform.protocol.startup import ComposeCommand

VISIBLE = {"cuda": "CUDA_VISIBLE_DEVICES", "npu": "ASCEND_RT_VISIBLE_DEVICES"}
RUNNER = re.compile(r"python[\d.]*|torchrun|accelerate|deepspeed|uv")
RUNNING_MODULES = ("torch.distributed.", "accelerate.", "debugpy", "cProfile", "pdb", "coverage")
STACKS = ("verl.", "rlref.")  # Their modules are found in the stack that is judged, and under any launcher.
MODULE = re.compile(r"[A-Za-z_][\w.-]*")


@dataclass(frozen=True)
class Launch:
    module: str  # For a file, its path with dots.
    path: str  # Of its file, from one of the `roots`.
    arguments: list[str]
    folder: Path
    environment: dict[str, str]  # What the script has exported.
    processes: int | None  # Over all nodes, if a launcher such as torchrun is told.

    @property
    def roots(self) -> list[Path]:
        """The working directory, and the script's PYTHONPATH."""
        return [
            self.folder,
            *(self.folder / entry for entry in self.environment.get("PYTHONPATH", "").split(":") if entry),
        ]

    @property
    def given(self) -> dict[str, str]:
        """Its overrides, by key."""
        return {word.lstrip("+").partition("=")[0]: word.partition("=")[2] for word in self.arguments if "=" in word}

    @property
    def looks_like_a_job(self) -> bool:
        """Whether it has Hydra's arguments."""
        return any(re.match(r"[+~]*\w+\.[\w.]+=|--config-(name|path|dir)", word) for word in self.arguments)

    def request(self, keys: Sequence[str]) -> ComposeCommand:
        files = (str(root / self.path) for root in self.roots if (root / self.path).is_file())
        file = None if self.module.startswith(STACKS) else next(files, None)
        return ComposeCommand(module=self.module, arguments=self.arguments, keys=tuple(keys), file=file)

    @property
    def visible(self) -> dict[str, str]:
        return {kind: self.environment.get(name, "") for kind, name in VISIBLE.items()}


def launch_in(words: Sequence[str], folder: Path, environment: Mapping[str, str]) -> Launch | None:
    runs = False
    for place, word in enumerate(words):
        before, following = words[:place], "".join(words[place + 1 : place + 2])
        if word == "-c" and runs:
            return None
        if (
            re.fullmatch(r"-[A-Za-z]{0,3}m|--module", word)
            and MODULE.fullmatch(following)
            and (runs or following.startswith(STACKS))
        ):
            if following.startswith(RUNNING_MODULES):
                continue
            module, relative, arguments = following, following.replace(".", "/") + ".py", words[place + 2 :]
        elif word.endswith(".py") and "=" not in word and (runs or place == 0):
            parts = [part for part in Path(word).with_suffix("").parts if part not in ("/", "..")]
            module, relative, arguments = ".".join(parts), word, words[place + 1 :]
        else:
            runs = runs or bool(RUNNER.fullmatch(Path(word).name))
            continue
        if (sent := _flag(before, "working.dir")) and (folder / sent).is_dir():  # Of `ray job submit`.
            folder = folder / sent
        return Launch(module, relative, list(arguments), folder, dict(environment), _processes(before))
    return None


def _flag(words: Sequence[str], name: str) -> str:
    found = re.search(rf"\0--{name}[=\0]([^\0]*)", "\0" + "\0".join(words))
    return found[1] if found else ""


def _processes(words: Sequence[str]) -> int | None:
    each, nodes = _flag(words, "nproc.per.node"), _flag(words, "nnodes") or "1"
    return int(each) * int(nodes) if each.isdecimal() and nodes.isdecimal() else None
