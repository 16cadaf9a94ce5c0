"""From whatever a user has of a run to records of it."""

import json
import os
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlconform.auditing import dumps, logs
from rlconform.errors import UsageError
from rlconform.protocol.record import OPTIONS, RECORD, TROUBLE, JobSettings, Record
from rlconform.protocol.request import Settings
from rlconform.protocol.settings import run_settings
from rlconform.protocol.shapes import Malformed, checked, hints
from rlconform.testing.records import check_record, read_record

READS = (
    "It reads a folder from `rlconform record`, verl's console log or file of metrics, NeMo-RL's "
    "train_data_step*.jsonl, and slime's or miles's train_data."
)
DUMPS = ("train_data_step*.jsonl", "train_data/*.pt", "[0-9]*.pt")


@dataclass
class Source:
    path: Path
    given: Settings  # By `--set`: settings of a record, and keys of verl's config.
    advance: Callable[[float], None] = lambda share: None

    def records(self) -> Iterator[tuple[int, Record]]:
        """Each with the number of its run. A long run comes in several."""
        try:
            found = False
            for run, record in self._read():
                found = True
                own: Any = {key: value for key, value in self.given.items() if "." not in key}
                record["settings"] = record.get("settings", {}) | own
                for number, step in enumerate(record.setdefault("steps", []), start=1):
                    step.setdefault("number", number)
                yield run, record
        except OSError as error:
            raise UsageError(f"cannot read {error.filename or self.path}: {error.strerror}.") from error
        if not found:
            raise UsageError(f"{self.path} has no step of a run. {READS}")

    def _read(self) -> Iterator[tuple[int, Record]]:
        path = self.path
        if (path / OPTIONS).exists() and not (path / RECORD).exists():
            why = f"{path / TROUBLE} says why" if (path / TROUBLE).exists() else "no trainer has come to an update"
            raise UsageError(f"{path} has no record yet: {why}.")
        if path.is_dir():
            if files := next(filter(None, (sorted(path.glob(glob)) for glob in DUMPS)), None):
                yield 1, self._of_dumps(files)
                return
            if not (files := [path / name for name in (RECORD, "metrics.jsonl") if (path / name).exists()]):
                return
            path = files[0]
        if not path.is_file() and path.exists():
            raise UsageError(f"{path} is no plain file. Save it to one.")
        head = next((line for line in self._lines(path) if line.strip()), "").lstrip()
        if path.suffix == ".pt" or ('"token_ids"' in head and head.startswith("{")) or path.match(DUMPS[0]):
            yield 1, self._of_dumps([path])
        elif path.suffix.lower() == ".json" and '"data":' not in head:
            yield 1, read_record(path)
        elif "\0" in head or zipfile.is_zipfile(path):
            raise UsageError(f"{path} is not text. If it is compressed, unpack it. {READS}")
        else:
            yield from logs.records_in(self._lines(path, logs.LINE_LENGTH), self._of_a_config)

    def _lines(self, file: Path, longest: int = 100_000_000) -> Iterator[str]:
        with file.open("rb") as stream:
            encoding, size = json.detect_encoding(stream.read(4)), file.stat().st_size
        with file.open(encoding=encoding, errors="replace") as text:
            for number, line in enumerate(iter(lambda: text.readline(longest), ""), start=1):
                if not number % 2000:
                    self.advance(os.lseek(text.fileno(), 0, os.SEEK_CUR) / size)
                yield line

    def _of_a_config(self, config: Settings) -> Record:
        record: Record = {"settings": {"real_run": True}, "steps": []}
        if config := config | {key: value for key, value in self.given.items() if "." in key}:
            try:
                settings = checked(run_settings(config.get), JobSettings, "config")
            except (Malformed, TypeError, AttributeError) as error:
                raise UsageError(
                    f"{self.path}: a value in its config, or of --set, is not verl's ({error})."
                ) from error
            record |= {"stack": {"name": "verl"}, "config": config, "settings": dict(settings)}  # type: ignore[typeddict-item]
        return record

    def _of_dumps(self, files: list[Path]) -> Record:
        record: Record = {"settings": {"real_run": True, "real_sampler": True}, "steps": []}
        record["stack"] = {"name": "slime or miles" if files[0].suffix == ".pt" else "NeMo-RL"}
        for number, own in dumps.first_steps(files):
            try:
                step = dumps.step_of(number, (row for file in own for row in dumps.rows_in(file, self._lines(file))))
                record["steps"] += check_record({"steps": [step]})["steps"] if step["rows"] else []
            except Exception as error:  # A pickle that is garbled may raise anything.
                what = f"it lacks {error}" if isinstance(error, KeyError) else error
                raise UsageError(f"{own[0]} is no whole dump of a batch ({what}). {READS}") from error
        if not record["steps"]:
            raise UsageError(f"{files[0]} has no row that was trained on.")
        return record


def settings_from(words: list[str]) -> Settings:
    """Of `--set`."""
    given, kinds = {}, hints(JobSettings)
    for key, equals, text in (word.partition("=") for word in words):
        if not equals or not (key in kinds or "." in key):
            raise UsageError(f"--set {key}: give a key of verl's config or one of {', '.join(kinds)}, = and a value.")
        try:
            value = json.loads(text.lower() if text in ("True", "False") else text)
        except ValueError:
            value = text
        try:
            given[key] = checked(value, kinds.get(key, Any), key)
        except Malformed as error:
            raise UsageError(f"--set: {error}.") from error
    return given
