"""The record of the job that this process trains. It is written after each change, since a job may end anywhere."""

import functools
import importlib.metadata
import json
import sys
import time
import traceback
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from rlconform.files import replace_file
from rlconform.protocol.record import FORMAT, OPTIONS, RECORD, TOKENS, TROUBLE, JobSettings, Record, RecordedStep
from rlconform.protocol.secrets import redacted
from rlconform.recording.rows import BatchRow, groups_of, numbers_in, whole_groups

LIBRARIES = ("torch", "torch-npu", "transformers", "peft", "vllm", "sglang", "megatron-core")


class AlreadyRecorded(Exception):
    """Of several jobs in one script, the first is."""


class Recorder:
    folder: Path  # The hook knows it.

    def __init__(self) -> None:
        self.record: Record = {"format": FORMAT, "steps": []}
        self.began, self.has_stopped, self.tokens = time.time(), False, 0

    @functools.cached_property
    def options(self) -> dict[str, Any]:
        return json.loads((self.folder / OPTIONS).read_bytes())

    @property
    def steps(self) -> list[RecordedStep]:
        return self.record["steps"]

    def wants_a_step(self) -> bool:
        return not self.has_stopped and len(self.steps) < self.options["steps"] and self.tokens < 2 * TOKENS

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """Around all that the recorder does. After a fault of its own it does no more, and the job goes on."""
        try:
            yield
        except AlreadyRecorded:
            self.has_stopped = True
        except Exception as error:
            self.has_stopped = True
            with suppress(OSError):
                print(redacted(f"rlconform: the recorder has stopped, and the job goes on: {error!r}"), file=sys.stderr)
                (self.folder / TROUBLE).write_text(redacted(traceback.format_exc()), encoding="utf-8")

    def begin(
        self, package: str, device: str, model: str, settings: JobSettings, value_of: Callable[[str], Any] | None = None
    ) -> None:
        """Of its config, only the keys that decide a known fault are kept."""
        if (self.folder / RECORD).exists():
            raise AlreadyRecorded
        libraries = {name: version for name in LIBRARIES if (version := _version(name))}
        version = str(getattr(sys.modules[package], "__version__", "")).strip() or _version(package)
        config = {key: value_of(key) for key in self.options["keys"]} if value_of else {}
        about: Any = {
            "stack": {"name": package, "version": version, "device": device, "libraries": libraries},
            "model": str(Path(model).expanduser().absolute()) if Path(model).expanduser().exists() else model,
            "config": {key: value for key, value in config.items() if value is not None},
        }
        self.record |= redacted(json.loads(json.dumps(about, default=str)))
        self.record["settings"] = settings

    def add_step(
        self,
        number: int,
        rows: Sequence[BatchRow],
        labels: Sequence[Hashable] | None,
        weights: str | Path | None,
        partial: bool = False,
    ) -> None:
        """`weights` is where those with which the step began are, if the job saved them."""
        groups = groups_of(rows, labels, self.record["settings"].get("group_size", 1))
        kept = whole_groups(rows, groups, TOKENS // self.options["steps"])
        step: RecordedStep = {"number": number, "rows": kept, "partial": partial or len(kept) < len(rows)}
        if weights == self.record["model"] or (weights and self._were_just_saved(Path(weights))):
            step["weights"] = str(weights if weights == self.record["model"] else Path(weights).absolute())
        for other in (other for other in self.steps if other["number"] == number):  # They share their metrics.
            other["partial"] = step["partial"] = True
        self.tokens += sum(len(row["prompt"]) + len(row["response"]) for row in kept)
        self.steps.append(step)
        self.write()
        print(f"rlconform: recorded {len(self.steps)} of {self.options['steps']} steps", file=sys.stderr, flush=True)

    def _were_just_saved(self, folder: Path) -> bool:
        """An earlier run may have left a checkpoint under that name. The first step resumes from one."""
        times = [file.stat().st_mtime for file in folder.glob("model*.safetensors")]
        return bool(times) and (min(times) > self.began or not self.steps)

    def add_metrics(self, number: int, metrics: Mapping[str, Any]) -> None:
        for step in (step for step in self.steps if step["number"] == number and not self.has_stopped):
            step["metrics"] = step.get("metrics", {}) | numbers_in(metrics)
            self.write()

    def write(self) -> None:
        if not self.has_stopped:
            replace_file(self.folder / RECORD, json.dumps(self.record, separators=(",", ":")), durable=False)


def _version(distribution: str) -> str:
    with suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(distribution)
    return ""


RECORDER = Recorder()
