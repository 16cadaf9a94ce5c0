"""Checkpoints, which are there whole or not at all.

latest_checkpointed_iteration.txt    the step to resume from, written last
global_step_N/trainer.json           the format's version, the step, and the loop's own state
global_step_N/ROLE/state/            weights and optimizer, which any number of ranks can load
global_step_N/actor/huggingface/     what `from_pretrained` loads
"""

import json
import os
import shutil
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp

from rlref.config.schema import TrainerConfig
from rlref.device import Ranks
from rlref.errors import ConfigError, UsageError, first_line
from rlref.training.engine import Engine, whole

FORMAT = 1
LATEST = "latest_checkpointed_iteration.txt"

warnings.filterwarnings("ignore", "torch.distributed is disabled, unavailable or uninitialized")


def write_atomically(file: Path, text: str) -> None:
    staged = file.with_name(f".{file.name}.partial")
    with staged.open("w", encoding="utf-8") as stream:
        stream.write(text)
        stream.flush()
        os.fsync(stream.fileno())
    staged.replace(file)


class Checkpoints:
    def __init__(self, config: TrainerConfig, ranks: Ranks, engines: Mapping[str, Engine]) -> None:
        self.config, self.ranks, self.engines = config, ranks, engines
        self.root = Path(config.default_local_dir).expanduser()

    def save(self, step: int, state: dict[str, Any]) -> None:
        staged, final = self.root / ".partial", self.root / f"global_step_{step}"
        if self.ranks.leads:
            shutil.rmtree(staged, ignore_errors=True)
        self.ranks.gather(None)
        try:
            for role, engine in self.engines.items():
                dcp.save(engine.state(), checkpoint_id=staged / role / "state", no_dist=self.ranks.size == 1)
        except dcp.CheckpointException as error:
            cause = first_line(next(iter(error.failures.values()))[0])
            raise UsageError(
                f"cannot save step {step} in {self.root} ({cause}). Earlier checkpoints are whole."
            ) from error
        self._export(self.engines["actor"], staged / "actor" / "huggingface")
        if self.ranks.leads:
            write_atomically(staged / "trainer.json", json.dumps({"format": FORMAT, "step": step, **state}))
            if final.exists():
                final.rename(staged / "replaced")
            staged.rename(final)
            write_atomically(self.root / LATEST, str(step))
            shutil.rmtree(final / "replaced", ignore_errors=True)
            self._prune(step)
        self.ranks.gather(None)

    def _export(self, engine: Engine, folder: Path) -> None:
        model, weights = engine.scorer.model, None
        if self.ranks.size > 1:  # Every rank takes part in gathering, and only the first keeps the result.
            gathered = ((name, whole(tensor)) for name, tensor in model.state_dict().items())
            weights = {name: tensor.cpu() for name, tensor in gathered if self.ranks.leads}
        if self.ranks.leads:
            model.save_pretrained(folder, state_dict=weights)
            engine.model_config.get_processor().save_pretrained(folder)
            # FSDP renames the class, and transformers would record that name.
            config = json.loads((folder / "config.json").read_bytes())
            config["architectures"] = [type(model).__name__.removeprefix("FSDP")]
            (folder / "config.json").write_text(json.dumps(config, indent=2))

    def _prune(self, step: int) -> None:
        found = (
            folder.parent.name.removeprefix("global_step_") for folder in self.root.glob("global_step_*/trainer.json")
        )
        steps = sorted(int(number) for number in found if number.isdigit() and int(number) <= step)
        for old in steps[: -self.config.max_ckpt_to_keep] if self.config.max_ckpt_to_keep else ():
            shutil.rmtree((self.root / f"global_step_{old}").rename(self.root / ".partial"))

    def _source(self) -> Path | None:
        if self.config.resume_mode == "resume_path":
            if not self.config.resume_from_path:
                raise ConfigError(
                    "trainer.resume_from_path", "resume_mode=resume_path needs a global_step_N folder here."
                )
            return Path(self.config.resume_from_path).expanduser()
        if self.config.resume_mode == "auto" and (self.root / LATEST).exists():
            return self.root / f"global_step_{(self.root / LATEST).read_text('utf-8-sig', 'replace').strip()}"
        return None

    def restore(self) -> dict[str, Any] | None:
        """Load the engines from the checkpoint that the config names, and return the loop's state.

        None if there is none.
        """
        if (folder := self._source()) is None:
            return None
        try:
            state = json.loads((folder / "trainer.json").read_bytes())
            if state["format"] > FORMAT:
                raise ValueError(f"its format is {state['format']}, from a newer release")
            for role, engine in self.engines.items():
                dcp.load(engine.state(), checkpoint_id=folder / role / "state", no_dist=self.ranks.size == 1)
        except (OSError, ValueError, LookupError, TypeError, dcp.CheckpointException) as error:
            cause = next(iter(error.failures.values()))[0] if isinstance(error, dcp.CheckpointException) else error
            fixes = "Name another in trainer.resume_from_path, or start anew in another trainer.default_local_dir."
            raise UsageError(f"cannot resume from {folder}: {first_line(cause)}. {fixes}") from error
        return state
