"""Where metrics go: always to metrics.jsonl, and to the console, TensorBoard and wandb when they are asked for."""

import dataclasses
import itertools
import json
import logging
import math
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from tqdm import tqdm

from rlref.errors import ConfigError, first_line, printable, suggest
from rlref.training.checkpoint import write_atomically

logger = logging.getLogger(__name__)

LOGGERS = ("console", "file", "tensorboard", "wandb")
VERLS_OTHERS = ("mlflow", "swanlab", "clearml", "trackio", "vemlp_wandb")
ON_CONSOLE = ("critic/score/mean", "response_length/mean", "actor/grad_norm", "train/loss", "val/loss", "val-core/")


class Tracking(ExitStack):
    def __init__(self, config: Any, start: int, total: int) -> None:
        super().__init__()
        trainer = config.trainer
        folder = Path(trainer.default_local_dir).expanduser()
        folder.mkdir(parents=True, exist_ok=True)
        _rewind(folder / "metrics.jsonl", start)
        self.file = self.enter_context((folder / "metrics.jsonl").open("a", encoding="utf-8"))
        self.sinks: list[Callable[[int, dict[str, float]], object]] = []
        self.bar = self.enter_context(tqdm(total=total, initial=start, unit="step", disable=None))
        for name in [trainer.logger] if isinstance(trainer.logger, str) else trainer.logger:
            if name in VERLS_OTHERS:
                logger.warning("The reference does not log to %s. All metrics are in %s.", name, self.file.name)
            elif name not in LOGGERS:
                raise ConfigError("trainer.logger", f"{name!r} is no known logger. {suggest(name, LOGGERS)}")
            elif name != "file":
                try:
                    getattr(self, f"_start_{name}")(config, folder, start)
                except Exception as error:  # Not installed, or not logged in. That is no reason to lose the run.
                    logger.warning(
                        "Cannot log to %s (%s). All metrics are in %s.", name, first_line(error), self.file.name
                    )

    def _start_console(self, config: Any, folder: Path, start: int) -> None:
        def show(step: int, metrics: dict[str, float]) -> None:
            chosen = "  ".join(f"{key} {value:.4g}" for key, value in metrics.items() if key.startswith(ON_CONSOLE))
            self.bar.write(printable(f"step {step}/{self.bar.total}  {chosen}"))

        self.sinks.append(show)

    def _start_tensorboard(self, config: Any, folder: Path, start: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        writer = SummaryWriter(
            os.environ.get("TENSORBOARD_DIR", folder / "tensorboard"), purge_step=start + 1 if start else None
        )
        self.callback(writer.close)

        def write(step: int, metrics: dict[str, float]) -> None:
            for key, value in metrics.items():
                writer.add_scalar(key, value, step)

        self.sinks.append(write)

    def _start_wandb(self, config: Any, folder: Path, start: int) -> None:
        import wandb

        names = {"project": str(config.trainer.project_name), "name": str(config.trainer.experiment_name)}
        wandb.init(**names, config=dataclasses.asdict(config), dir=folder)
        self.callback(wandb.finish)
        self.sinks.append(lambda step, metrics: wandb.log(metrics, step=step))

    def log(self, step: int, metrics: dict[str, float]) -> None:
        data = {key: value if math.isfinite(value) else None for key, value in metrics.items()}  # JSON has no NaN.
        print(json.dumps({"step": step, "data": data}), file=self.file, flush=True)
        self.bar.update(step - self.bar.n)
        for sink in self.sinks:
            sink(step, metrics)


def _rewind(file: Path, step: int) -> None:
    """Keep the lines up to `step`, since the later ones will be run again. An unrelated run's file is set aside."""
    if not file.exists() or not file.stat().st_size:
        return
    if not step:
        names = (file.with_name(f"metrics.{number}.jsonl") for number in itertools.count(1))
        file.rename(next(name for name in names if not name.exists()))
        return
    kept = []
    for line in file.read_text("utf-8-sig", "replace").splitlines():
        with suppress(ValueError, LookupError, TypeError):  # A kill can tear the last line.
            kept += [f"{line}\n"] if json.loads(line)["step"] <= step else []
    write_atomically(file, "".join(kept))
