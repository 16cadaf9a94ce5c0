"""What RL and SFT share: the order of the data, the schedules, and resuming."""

import logging
import random
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import transformers

from rlref.config import PPOConfig, SFTConfig
from rlref.device import Ranks
from rlref.errors import ConfigError
from rlref.training.checkpoint import Checkpoints
from rlref.training.engine import Engine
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
        self.timings: Metrics = {}
        size, trainer = config.data.train_batch_size, config.trainer
        self.per_epoch = len(train_set) // size
        if not self.per_epoch:
            raise ConfigError(
                "data.train_batch_size", f"{size} is more than the {len(train_set)} training rows. Lower it."
            )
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

    def _indices(self, step: int) -> list[int]:
        """The rows of a step. Each epoch leaves out those that do not fill a batch."""
        data = self.config.data
        epoch, place = divmod(step - 1, self.per_epoch)
        if self._order[0] != epoch:
            self._order = epoch, list(range(len(self.train_set)))
            if data.shuffle:
                random.Random(f"{self.seed if data.seed is None else data.seed} {epoch}").shuffle(self._order[1])
        return self._order[1][place * data.train_batch_size : (place + 1) * data.train_batch_size]

    def _is_due(self, frequency: int | str, step: int) -> bool:
        every = self.per_epoch if isinstance(frequency, str) else frequency
        if step == self.total:
            return every > 0 or self.always_ends_with_checkpoint
        return every > 0 and step % every == 0

    @contextmanager
    def timed(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.timings[f"timing_s/{name}"] = time.perf_counter() - start

    def run(self) -> None:
        trainer = self.config.trainer
        checkpoints = Checkpoints(self.config.trainer, self.ranks, self.engines)
        start = self._resume(checkpoints)
        val_only = getattr(trainer, "val_only", False)
        if not self._is_due(trainer.save_freq, self.total) and not val_only:
            logger.warning("trainer.save_freq is not set, so the trained weights will not be saved.")
        with Tracking(self.config, start, self.total) if self.ranks.leads else nullcontext() as tracking:
            log = tracking.log if tracking else lambda step, metrics: None
            if self.val_set and (val_only or (self.validates_first and not start)):
                log(start, self.validate(start))
            for step in () if val_only else range(start + 1, self.total + 1):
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
                    checkpoints.save(step, self.state)

    def _resume(self, checkpoints: Checkpoints) -> int:
        if (stored := checkpoints.restore()) is None:
            return 0
        if stored["data"] != self.state["data"]:
            logger.warning("The checkpoint was trained with %s, so rows may be repeated or skipped.", stored["data"])
        self.state |= {key: stored[key] for key in self.state if key != "data" and key in stored}
        logger.info("Resuming after step %d of %d.", stored["step"], self.total)
        return stored["step"]
