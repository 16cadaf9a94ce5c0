"""Rows from Parquet and JSON Lines files, each knowing where it came from."""

import json
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from rlref.data.nulls import settle_arguments, without_filler
from rlref.errors import UsageError, first_line


@dataclass(frozen=True)
class Row:
    values: dict[str, Any]
    file: Path
    place: str  # "line 3" or "row 3", counted from 1.

    def __str__(self) -> str:
        return f"{self.file}, {self.place}"

    def error(self, problem: str) -> UsageError:
        return UsageError(f"{self}: {problem}")


def read_rows(files: str | Path | Sequence[str | Path]) -> list[Row]:
    """All rows of one file or several, in order. The content decides the format, not the file's name."""
    rows: list[Row] = []
    for name in [files] if isinstance(files, str | Path) else files:
        file = Path(name).expanduser()
        try:
            with file.open("rb") as stream:
                reader = _parquet if stream.read(4) == b"PAR1" else _json_lines
            found = [Row(values, file, place) for place, values in reader(file)]
        except (OSError, pyarrow.ArrowException) as error:
            cause = getattr(error, "strerror", None) or first_line(error)
            raise UsageError(f"{file}: cannot read it ({cause}). Name a whole Parquet or JSON Lines file.") from error
        if not found:
            raise UsageError(f"{file}: it has no rows.")
        for row in found:
            if not isinstance(row.values, dict):
                raise row.error(f"expected an object with named fields, got a {type(row.values).__name__}.")
            if row.values and all(isinstance(column, dict) and "0" in column for column in row.values.values()):
                raise row.error('it holds columns. In pandas, save it with orient="records".')
            rows.append(Row(without_nulls(row.values), file, row.place))
    return rows


def choose_rows(rows: list[Row], max_samples: int | None, shuffle: bool, seed: int | None) -> list[Row]:
    """At most `max_samples` rows (all if it is not positive): the first ones, or with `shuffle` a seeded sample."""
    if max_samples is None or not 0 < max_samples < len(rows):
        return rows
    return random.Random(seed or 0).sample(rows, max_samples) if shuffle else rows[:max_samples]


def _parquet(file: Path) -> Iterator[tuple[str, Any]]:
    """In batches, since Arrow cannot hold more than 2 GiB of one nested column."""
    source = pyarrow.parquet.ParquetFile(file)
    kind = pyarrow.struct(source.schema_arrow)
    rows = [without_filler(values, kind) for batch in source.iter_batches(16) for values in batch.to_pylist()]
    settle_arguments(file, rows)
    return ((f"row {number}", values) for number, values in enumerate(rows, start=1))


def _json_lines(file: Path) -> Iterator[tuple[str, Any]]:
    """One object per line, or, as people also save them, objects spread over lines or gathered in one array."""
    text, decoder = _decode(file), json.JSONDecoder()
    position, line = 0, 1
    while True:
        start = position
        while start < len(text) and (text[start].isspace() or text[start] in "\ufeff\x1a"):
            start += 1
        if start == len(text):
            return
        line += text.count("\n", position, start)
        try:
            value, position = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            problem = f"not JSON ({error}), in {text[start : start + 40]!r}"
            raise UsageError(f"{file}, line {line}: {problem}. Use JSON Lines or Parquet.") from error
        if isinstance(value, list) and line == 1:
            yield from ((f"row {number}", item) for number, item in enumerate(value, start=1))
        else:
            yield f"line {line}", value
        line += text.count("\n", start, position)


def _decode(file: Path) -> str:
    data = file.read_bytes()
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{file}, line {line}: not UTF-8 text. Save it as UTF-8, uncompressed.") from error


def without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    """A field of a row or of a message that is null, or in pandas' way NaN, is absent."""
    return {key: value for key, value in fields.items() if value is not None and value == value}
