"""One pass over a data file: the kind and the size of every row, and a sample that has each kind."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

FIRST_ROWS, MOST_KINDS, SPREAD, MOST_ROWS = 16, 32, 64, 5_000_000
PLACEHOLDER = re.compile("<(?:image|video|audio)>")


class Kind(NamedTuple):
    source: str | None
    has_truth: bool
    has_text: bool
    has_holes: bool  # A message whose content is null.


@dataclass(eq=False)
class Row:
    file: Path
    index: int
    values: Any

    def __str__(self) -> str:
        return f"{self.file}, row {self.index + 1:,}"

    @property
    def source(self) -> Any:
        return self.values.get("data_source")

    @property
    def truth(self) -> Any:
        about = self.values.get("reward_model")
        return about.get("ground_truth") if isinstance(about, dict) else None

    def question(self, key: str) -> str:
        """The longest stretch of plain text in its last message from a user."""
        messages = self.values.get("raw_prompt", self.values.get(key))
        asked = [text for role, text in _texts(messages) if role == "user"]
        pieces = PLACEHOLDER.split(asked[-1]) if asked else [""]
        return unicodedata.normalize("NFC", max(pieces, key=len).strip())


def _texts(messages: Any) -> Iterator[tuple[Any, str]]:
    for message in messages if hasattr(messages, "__iter__") and not isinstance(messages, str | dict) else ():
        content = message.get("content") if isinstance(message, dict) else None
        for part in content if isinstance(content, list) else [content]:
            if isinstance(text := part.get("text") if isinstance(part, dict) else part, str):
                yield message.get("role"), text


@dataclass
class Survey:
    file: Path
    total: int
    schema: Any = None  # Of a Parquet file.
    counts: Counter[Kind] = field(default_factory=Counter)
    firsts: dict[Kind, int] = field(default_factory=dict)
    letters: list[Any] = field(default_factory=list)  # Of each row's messages, in arrays.
    spread: dict[int, Any] = field(default_factory=dict)  # The messages of evenly spaced rows, and of the longest.
    rows: list[Row] = field(default_factory=list)  # The first ones, and the first of each kind.

    def read(self, batches: Iterable[Any], key: str) -> list[int]:
        """Each is an Arrow batch or a list of rows. Returns the places of the sample."""
        start, stride = 0, -(-self.total // SPREAD)
        for batch in batches:
            kinds, letters = _outline(batch, key)
            kinds = kinds.append_column("place", [list(range(len(batch)))])
            for each in kinds.group_by(Kind._fields).aggregate([("place", "min"), ("place", "count")]).to_pylist():
                self.counts[kind := Kind(*map(each.get, Kind._fields))] += each["place_count"]
                self.firsts.setdefault(kind, start + each["place_min"])
            for place in {*range(-start % stride, len(batch), stride), int(letters.argmax())}:
                row = batch[place] if isinstance(batch, list) else batch.slice(place, 1).to_pylist()[0]
                self.spread[start + place] = row.get(key)
            self.letters.append(letters)
            if (start := start + len(batch)) >= MOST_ROWS:
                break
        return sorted({*range(min(FIRST_ROWS, self.total)), *sorted(self.firsts.values())[:MOST_KINDS]})

    def write(self, target: Path, rows: Sequence[Row], at_least: int = 0) -> str:
        """In the file's own format, with the rows repeated until there are enough for a batch."""
        import pyarrow.parquet

        target = target.with_name(target.name + self.file.suffix)
        values = [row.values for row in islice(cycle(rows), max(len(rows), at_least))]
        if self.file.suffix == ".parquet":
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(values, self.schema), target)
        else:
            target.write_text("".join(f"{json.dumps(row, default=str)}\n" for row in values), encoding="utf-8")
        return str(target)


def _outline(batch: Any, key: str) -> tuple[Any, Any]:
    """A table of the rows' kinds, and their counts of letters."""
    import numpy
    import pyarrow

    if not isinstance(batch, list):
        try:
            return _outline_of_columns(batch, key)
        except (pyarrow.ArrowException, KeyError):  # They have other types than usual.
            batch = batch.to_pylist()
    rows = [Row(Path(), 0, values) for values in batch]
    letters = numpy.array([sum(len(text) for _, text in _texts(values.get(key))) for values in batch])
    sources = pyarrow.array([row.source and str(row.source) for row in rows], pyarrow.string())
    columns = [sources, [row.truth not in (None, "") for row in rows], letters > 0, [False] * len(rows)]
    return pyarrow.table(columns, Kind._fields), letters


def _outline_of_columns(batch: Any, key: str) -> tuple[Any, Any]:
    import numpy
    import pyarrow
    from pyarrow import compute

    lengths = compute.utf8_length(compute.struct_field(compute.list_flatten(batch[key]), "content"))
    owners, names = numpy.asarray(compute.list_parent_indices(batch[key])), batch.schema.names
    letters, holes = (numpy.bincount(owners, each, len(batch)) for each in (lengths.fill_null(0), lengths.is_null()))
    sources = truths = pyarrow.nulls(len(batch), pyarrow.string())
    if "data_source" in names:
        sources = batch["data_source"].cast(pyarrow.string())
    if "reward_model" in names:
        truths = compute.struct_field(batch["reward_model"], "ground_truth")
    has_truth = (
        compute.not_equal(truths, "").fill_null(False) if "string" in str(truths.type)[:12] else truths.is_valid()
    )
    return pyarrow.table([sources, has_truth, letters > 0, holes > 0], Kind._fields), letters


def of_parquet(file: Path, key: str) -> Survey:
    """The pass reads only three columns."""
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False) as table:
        survey, start = Survey(file, table.metadata.num_rows, table.schema_arrow), 0
        columns = [name for name in (key, "data_source", "reward_model") if name in survey.schema.names]
        wanted = survey.read(table.iter_batches(16384, columns=columns or None), key) if survey.total else []
        for group in range(table.num_row_groups):
            end = start + table.metadata.row_group(group).num_rows
            batches = table.iter_batches(1024, [group])
            while wanted and wanted[0] < end:
                batch = next(batches)
                while wanted and wanted[0] < start + len(batch):
                    survey.rows.append(Row(file, wanted[0], batch.slice(wanted.pop(0) - start, 1).to_pylist()[0]))
                start += len(batch)
            start = end
    return survey


def of_rows(file: Path, rows: Any, key: str) -> Survey:
    """`rows` are as the stack has read them: a list, or a dataset of Hugging Face's."""
    survey = Survey(file, len(rows))
    if rows:
        wanted = survey.read([rows] if isinstance(rows, list) else rows.data.table.to_batches(16384), key)
        survey.rows = [Row(file, index, rows[index]) for index in wanted]
    return survey
