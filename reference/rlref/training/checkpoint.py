"""Checkpoints, which are there whole or not at all.

latest_checkpointed_iteration.txt    the step to resume from, written last
global_step_N/trainer.json           the format's version, the step, and the loop's own state
global_step_N/ROLE/state/            weights and optimizer, which any number of ranks can load
global_step_N/SHA256SUMS             of those two
global_step_N/actor/huggingface/     what `from_pretrained` loads
"""

import fcntl
import io
import json
import logging
import pickle
import re
import shutil
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from uuid import uuid4

import torch
import torch.distributed.checkpoint as dcp
from safetensors import SafetensorError

from rlref.config.schema import TrainerConfig
from rlref.device import Ranks
from rlref.errors import ConfigError, UsageError, first_line
from rlref.training.engine import Engine
from rlref.training.export import export
from rlref.training.folder import unused_name, write_atomically
from rlref.training.identity import digest

logger = logging.getLogger(__name__)

FORMAT = 1
LATEST = "latest_checkpointed_iteration.txt"
SUMS = "SHA256SUMS"
# Not the record of an object that is no tensor: torch would unpickle that too.
IN_AN_INDEX = re.compile(
    r"torch\.distributed\.checkpoint\.(metadata:(?!Bytes)[A-Z_]\w+|filesystem:_StorageInfo)"
    r"|torch:Size|torch\.serialization:_get_layout|pathlib(\._local)?:PosixPath"
)

warnings.filterwarnings("ignore", "torch.distributed is disabled, unavailable or uninitialized")


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        is_dtype = module == "torch" and isinstance(getattr(torch, name, None), torch.dtype)
        if not is_dtype and not IN_AN_INDEX.fullmatch(f"{module}:{name}"):
            raise pickle.UnpicklingError(f"its index would run {module}.{name}, which no checkpoint of ours does")
        return super().find_class(module, name)


class _TensorReader(dcp.FileSystemReader):
    def read_metadata(self, *_: Any, **__: Any) -> Any:
        return _IndexUnpickler(io.BytesIO(Path(self.path, ".metadata").read_bytes())).load()


def _checksum(file: Path) -> str:
    if not file.is_file():
        return ""
    with file.open("rb") as stream:
        return digest(iter(lambda: stream.read(2**24), b""))


class Checkpoints:
    def __init__(self, config: TrainerConfig, ranks: Ranks, engines: Mapping[str, Engine]) -> None:
        self.config, self.ranks, self.engines = config, ranks, engines
        self.root = Path(config.default_local_dir).expanduser()
        self.run = uuid4().hex  # A run that resumes by itself takes its checkpoint's. It deletes only those with it.

    @contextmanager
    def lock(self) -> Iterator[None]:
        """The system lets go of it when the process ends, however that happens."""
        self.root.mkdir(parents=True, exist_ok=True)
        with (self.root / ".lock").open("a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                problem = f"another run is using {self.root}. Wait for it, or name another folder."
                raise ConfigError("trainer.default_local_dir", problem) from None
            except OSError:
                logger.warning("%s cannot be locked. Start no second run in it.", self.root)
            yield

    def save(self, step: int, state: dict[str, Any]) -> None:
        staged, final = self.root / ".partial", self.root / f"global_step_{step}"
        if self.ranks.leads:
            shutil.rmtree(staged, ignore_errors=True)
        self.ranks.gather(None)
        try:
            for role, engine in self.engines.items():
                dcp.save(engine.state(), checkpoint_id=staged / role / "state", no_dist=self.ranks.size == 1)
            export(self.engines["actor"], staged / "actor")
        except (dcp.CheckpointException, SafetensorError, OSError) as error:
            shutil.rmtree(staged, ignore_errors=True)
            problem = f"cannot save step {step} in {self.root} ({_cause(error)})"
            raise UsageError(f"{problem}. Earlier checkpoints are whole.") from error
        if self.ranks.leads:
            about = {"format": FORMAT, "step": step, "run": self.run}
            write_atomically(staged / "trainer.json", json.dumps(about | state))
        self.ranks.gather(None)
        names = ["trainer.json", *sorted(str(file.relative_to(staged)) for file in staged.glob("*/state/*"))]
        sums = self._checksums(staged, names)
        if self.ranks.leads:
            (staged / SUMS).write_text("".join(f"{sums[name]}  {name}\n" for name in names))
            if final.exists():  # Another run's, or this one's from before it was wound back.
                (self.root / "replaced").mkdir(exist_ok=True)
                moved = final.rename(unused_name(self.root / "replaced" / final.name))
                logger.warning("Moved the earlier %s to %s.", final, moved)
            staged.rename(final)
            write_atomically(self.root / LATEST, str(step))
            self._prune(step)
        self.ranks.gather(None)

    def _checksums(self, folder: Path, names: list[str]) -> dict[str, str]:
        """Each rank reads its share."""
        own = {name: _checksum(folder / name) for name in names[self.ranks.rank :: self.ranks.size]}
        return {name: value for share in self.ranks.gather(own) for name, value in share.items()}

    def _damaged(self, folder: Path) -> list[str]:
        """A checkpoint of the first release has no sums."""
        lines = (folder / SUMS).read_text(errors="replace").splitlines() if (folder / SUMS).exists() else []
        stored = {name: value for value, _, name in (line.partition("  ") for line in lines)}
        return [name for name, value in self._checksums(folder, list(stored)).items() if value != stored[name]]

    def _folders(self) -> dict[int, Path]:
        """By step, in order."""
        folders = (file.parent for file in self.root.glob("global_step_*/trainer.json"))
        found = {folder.name.removeprefix("global_step_"): folder for folder in folders}
        return dict(sorted((int(number), folder) for number, folder in found.items() if number.isdigit()))

    def _prune(self, step: int) -> None:
        folders, mark = self._folders().items(), f'"run": "{self.run}"'.encode()
        earlier = [old for number, old in folders if number <= step and mark in (old / "trainer.json").read_bytes()]
        for old in earlier[: -self.config.max_ckpt_to_keep] if self.config.max_ckpt_to_keep else ():
            shutil.rmtree(old.rename(self.root / ".partial"))

    def _source(self) -> Path | None:
        mode, named = self.config.resume_mode, Path(self.config.resume_from_path or "").expanduser()
        if mode == "resume_path" and not self.config.resume_from_path:
            raise ConfigError("trainer.resume_from_path", "resume_mode=resume_path needs a global_step_N folder here.")
        # verl's own examples name the folder of all runs there, and mean nothing by it.
        if mode == "auto" and (re.search(r"\d", named.name) or any((named / n).exists() for n in (LATEST, SUMS))):
            fix = f"Set resume_mode=resume_path to resume from a global_step_N, or remove the key for {self.root}"
            raise ConfigError("trainer.resume_from_path", f"resume_mode=auto does not read it. {fix}.")
        if mode == "auto" and (self.root / LATEST).exists():
            return self.root / f"global_step_{(self.root / LATEST).read_text('utf-8-sig', 'replace').strip()}"
        return named if mode == "resume_path" else None

    def check_sources(self, will_save: Callable[[int], bool]) -> None:
        """Each export reads the starting weights again."""
        for step, folder in self._folders().items():
            for config in (engine.model_config for engine in self.engines.values() if will_save(step)):
                if Path(config.path).expanduser().resolve().is_relative_to(folder.resolve()):
                    problem = f"this run starts from {folder}, and would save its own step {step} there."
                    raise ConfigError("trainer.default_local_dir", f"{problem} Name another folder.")

    def restore(
        self,
        check: Callable[[Path, dict[str, Any]], None] = lambda *_: None,
        contents: Mapping[str, Collection[str]] | None = None,
    ) -> dict[str, Any] | None:
        """Load the engines from the checkpoint that the config names, and return the loop's state. None without one.

        `check` gets the folder and that state first, and may refuse them.
        """
        if (folder := self._source()) is None:
            return None
        try:
            damaged = self._damaged(folder)
            state = json.loads((folder / "trainer.json").read_bytes())
            if state["format"] > FORMAT:
                raise ValueError(f"its format is {state['format']}, from a newer release")
            if damaged:
                raise ValueError(f"{folder / damaged[0]} is damaged or missing")
            check(folder, state)
            for role, engine in self.engines.items():
                tensors = engine.state(contents[role]) if contents else engine.state()
                reader = _TensorReader(folder / role / "state")
                reader.read_metadata()  # torch would not say why it fails.
                dcp.load(tensors, storage_reader=reader, no_dist=self.ranks.size == 1)
        except ConfigError:
            raise
        except (Exception, dcp.CheckpointException) as error:  # A damaged file raises many types.
            others = (other for other in reversed(self._folders().values()) if other.name != folder.name)
            sound = next((other for other in others if not self._damaged(other)), None)
            fix = f"For the last sound checkpoint, set {resuming_from(sound)}. Or start" if sound else "Start"
            raise UsageError(
                f"cannot resume from {folder}: {_cause(error)}. {fix} anew in another trainer.default_local_dir."
            ) from error
        if self.config.resume_mode == "auto":
            self.run = state.get("run", self.run)
        return state


def _cause(error: BaseException) -> str:
    return first_line(next(iter(error.failures.values()))[0] if isinstance(error, dcp.CheckpointException) else error)


def resuming_from(folder: Path) -> str:
    return f"trainer.resume_mode=resume_path trainer.resume_from_path={folder}"
