"""What RL and SFT share: the order of the data, the schedules, and resuming."""

import logging
import random
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import transformers
import yaml

from rlref.config import PPOConfig, SFTConfig
from rlref.config.schema import CheckpointConfig
from rlref.config.section import defaults
from rlref.device import Ranks
from rlref.errors import ConfigError
from rlref.secrets import without_secrets
from rlref.training.checkpoint import Checkpoints, resuming_from
from rlref.training.engine import Engine
from rlref.training.folder import save_config
from rlref.training.identity import changed_keys, code_digests, identify
from rlref.training.tracking import Tracking

logger = logging.getLogger(__name__)

Metrics = dict[str, float]


class Loop:
    """A step depends only on its number, the engines and `state`. That is why resuming equals not stopping."""

    always_ends_with_checkpoint = False  # And with a validation, whatever the frequencies are.
    validates_first = False

    def __init__(self, config: PPOConfig | SFTConfig, train_set: Any, val_set: Any, seed: int) -> None:
        self.config, self.train_set, self.val_set, self.seed = config, train_set, val_set, seed
        self.ranks = Ranks.current(config.trainer.device)
        self.engines: dict[str, Engine] = {}
        self.contents: dict[str, CheckpointConfig] = {}  # For each of the engines.
        self.timings: Metrics = {}
        size, trainer = config.data.train_batch_size, config.trainer
        self.per_epoch = len(train_set) // size
        if not self.per_epoch:
            problem = f"{size} is more than the {len(train_set)} training rows."
            raise ConfigError("data.train_batch_size", f"{problem} Lower it.")
        self.planned = trainer.total_training_steps or self.per_epoch * trainer.total_epochs
        self.total = min(self.planned, self.per_epoch * trainer.total_epochs)
        if self.total < self.planned:
            logger.warning(
                "trainer.total_epochs ends the run at step %d, before trainer.total_training_steps.", self.total
            )
        self.state: dict[str, Any] = {"data": {"rows": len(train_set), "train_batch_size": size}}
        self._order: tuple[int, list[int]] = (-1, [])
        transformers.utils.logging.disable_progress_bar()

    def train_step(self, step: int, indices: list[int]) -> Metrics:
        raise NotImplementedError

    def validate(self, step: int) -> Metrics:
        raise NotImplementedError

    def _indices(self, step: int, count: int | None = None) -> list[int]:
        """The rows of a step, or `count` after those that it has drawn. Each epoch leaves out an incomplete batch."""
        data = self.config.data
        size = self.per_epoch * data.train_batch_size
        start = (step - 1) * data.train_batch_size + self.state.get("rows_skipped", 0)
        start += data.train_batch_size if count else 0
        places = range(start, start + (count or data.train_batch_size))
        return [self._order_of(place // size)[place % size] for place in places]

    def _order_of(self, epoch: int) -> list[int]:
        data = self.config.data
        if self._order[0] != epoch:
            self._order = epoch, list(range(len(self.train_set)))
            if data.shuffle:
                random.Random(f"{self.seed if data.seed is None else data.seed} {epoch}").shuffle(self._order[1])
        return self._order[1]

    def _is_due(self, frequency: int | str | None, step: int) -> bool:
        every = self.per_epoch if isinstance(frequency, str) else self.total if frequency is None else frequency
        if step == self.total:
            return every > 0 or self.always_ends_with_checkpoint
        return every > 0 and step % every == 0

    @contextmanager
    def timed(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.timings[f"timing_s/{name}"] = time.perf_counter() - start

    def run(self) -> None:
        checkpoints = Checkpoints(self.config.trainer, self.ranks, self.engines)
        with checkpoints.lock() if self.ranks.leads else nullcontext():
            self._run(checkpoints)

    def _run(self, checkpoints: Checkpoints) -> None:
        trainer, resolved = self.config.trainer, yaml.safe_dump(without_secrets(defaults(self.config)), sort_keys=False)
        models = {role: engine.model_config for role, engine in self.engines.items()}
        self.about = {"identity": identify(models, self.train_set), "config": yaml.safe_load(resolved)}
        self.about["code"] = dict(code_digests(self.about["config"]))
        start = self._resume(checkpoints)
        val_only = getattr(trainer, "val_only", False)
        steps = range(0) if val_only else range(start + 1, self.total + 1)
        checkpoints.check_sources(lambda step: step in steps and self._is_due(trainer.save_freq, step))
        if steps and not self._is_due(trainer.save_freq, self.total):
            logger.warning("With trainer.save_freq=%s, the trained weights will not be saved.", trainer.save_freq)
        if self.ranks.leads and steps:
            save_config(checkpoints.root, resolved)
        with Tracking(self.config, start, self.total) if self.ranks.leads else nullcontext() as tracking:
            log = tracking.log if tracking else lambda step, metrics: None
            if self.val_set and (val_only or (self.validates_first and not start)):
                log(start, self.validate(start))
            for step in steps:
                transformers.set_seed((self.seed + step) % 2**32)  # For dropout, and for users' rewards and tools.
                self.timings = {}
                with self.timed("step"):
                    metrics = self.train_step(step, self._indices(step))
                if self.val_set and self._is_due(trainer.test_freq, step):
                    with self.timed("testing"):
                        metrics |= self.validate(step)
                place = {"training/global_step": step, "training/epoch": (step - 1) // self.per_epoch}
                # Before the checkpoint, so that a step that is never run again has its line.
                log(step, metrics | self.timings | place)
                if self._is_due(trainer.save_freq, step):
                    checkpoints.save(step, self.state | self.about)

    def _check_origin(self, folder: Path, stored: dict[str, Any]) -> None:
        """A checkpoint that was found, and not named, must be this run's. Any other change is said."""
        trainer, before = self.config.trainer, stored.get("identity", {})
        changed = [name for name, value in self.about["identity"].items() if before.get(name, value) != value]
        if getattr(trainer, "val_only", False):
            changed = [name for name in changed if "train_files" not in name]
        if changed and trainer.resume_mode == "auto":
            problem = f"{folder} is of another run: {', and '.join(changed)} changed."
            fix = f"Name another folder, or go on from it regardless with {resuming_from(folder)}"
            raise ConfigError("trainer.default_local_dir", f"{problem} {fix}")
        earlier = without_secrets(stored.get("config", {}))  # An earlier release stored them.
        keys = [key for key in changed_keys(earlier, self.about["config"]) if "trainer." not in key]
        keys += [name for name, value in self.about["code"].items() if stored.get("code", {}).get(name, value) != value]
        if changed or keys:
            logger.warning("Changed since %s: %s.", folder, ", ".join([*changed, *keys]))

    def _resume(self, checkpoints: Checkpoints) -> int:
        contents = {role: config.load_contents or config.save_contents for role, config in self.contents.items()}
        if (stored := checkpoints.restore(self._check_origin, contents)) is None:
            return 0
        if stored["data"] != self.state["data"]:
            logger.warning("The checkpoint was trained with %s, so rows may be repeated or skipped.", stored["data"])
        self.state |= {key: stored[key] for key in self.state if key != "data" and key in stored}
        logger.info("Resuming after step %d of %d.", stored["step"], self.total)
        if stored["step"] >= self.total:
            logger.info("No step is left. To train anew, name another trainer.default_local_dir.")
        return stored["step"]
