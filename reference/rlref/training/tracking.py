"""Where metrics go: always to metrics.jsonl, and to the console, TensorBoard and wandb when they are asked for."""

import dataclasses
import json
import logging
import math
import os
import re
import shutil
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from tqdm import tqdm

from rlref.errors import ConfigError, first_line, printable, suggest
from rlref.secrets import without_secrets
from rlref.training.folder import unused_name, write_atomically

logger = logging.getLogger(__name__)

LOGGERS = ("console", "file", "tensorboard", "wandb")
VERLS_OTHERS = ("mlflow", "swanlab", "clearml", "trackio", "vemlp_wandb")
ON_CONSOLE = re.compile(
    r"(critic/score|response_length|num_turns|reward_extra/.*)/mean|(actor|train)/(grad_norm|entropy|pg_loss|kl_loss)"
    r"|(train|val)/loss|critic/vf_loss|val-core/.*(?<!/std)|timing_s/step|tools/.*"
)


class Tracking(ExitStack):
    def __init__(self, config: Any, start: int, total: int) -> None:
        super().__init__()
        trainer = config.trainer
        folder = Path(trainer.default_local_dir).expanduser()
        self.val_only = getattr(trainer, "val_only", False)
        _rewind(folder / "metrics.jsonl", math.inf if self.val_only else start)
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
            chosen = "  ".join(f"{key} {value:.4g}" for key, value in metrics.items() if ON_CONSOLE.fullmatch(key))
            self.bar.write(printable(f"step {step}/{self.bar.total}  {chosen}"))

        self.sinks.append(show)

    def _start_tensorboard(self, config: Any, folder: Path, start: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        purged = start + 1 if start and not self.val_only else None
        writer = SummaryWriter(os.environ.get("TENSORBOARD_DIR", folder / "tensorboard"), purge_step=purged)
        self.callback(writer.close)

        def write(step: int, metrics: dict[str, float]) -> None:
            for key, value in metrics.items():
                writer.add_scalar(key, value, step)

        self.sinks.append(write)

    def _start_wandb(self, config: Any, folder: Path, start: int) -> None:
        import wandb

        names = {"project": str(config.trainer.project_name), "name": str(config.trainer.experiment_name)}
        wandb.init(**names, config=without_secrets(dataclasses.asdict(config)), dir=folder)
        self.callback(wandb.finish)
        self.sinks.append(lambda step, metrics: wandb.log(metrics, step=step))

    def log(self, step: int, metrics: dict[str, float]) -> None:
        data = {key: value if math.isfinite(value) else None for key, value in metrics.items()}  # JSON has no NaN.
        print(json.dumps({"step": step, "data": data}), file=self.file, flush=True)
        self.bar.update(step - self.bar.n)
        for sink in self.sinks:
            sink(step, metrics)


def _rewind(file: Path, step: float) -> None:
    """Keep the lines up to `step`, since the later ones will be run again. The file as it was is set aside."""
    text = file.read_text("utf-8-sig", "replace") if file.exists() else ""
    kept = []
    for line in text.splitlines() if step else ():
        with suppress(ValueError, LookupError, TypeError):  # A kill can tear the last line.
            if json.loads(line)["step"] <= step:
                kept.append(f"{line}\n")
    if "".join(kept) != text:
        shutil.copyfile(file, unused_name(file.with_name("metrics"), ".jsonl"))
        write_atomically(file, "".join(kept))
