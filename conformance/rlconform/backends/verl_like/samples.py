"""The first rows of a job's data files, in files of their own."""

import json
import shutil
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import Any

FORMATS = (".parquet", ".jsonl", ".json")
ROWS_PER_FILE = 16
LARGEST_JSON = 100_000_000  # Bytes. An array has to be read whole.


@dataclass
class Sample:
    file: Path
    total: int
    rows: list[dict[str, Any]]
    schema: Any = None

    def write(self, folder: Path, name: str, at_least: int = 0) -> str:
        """In the file's own format, with the rows repeated until there are enough for a batch."""
        import pyarrow.parquet

        target = folder / f"{name}{self.file.suffix}"
        rows = list(islice(cycle(self.rows), max(len(self.rows), at_least)))
        if self.file.suffix == ".parquet":
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows, self.schema), target)
        elif rows:
            target.write_text("".join(f"{json.dumps(row)}\n" for row in rows), encoding="utf-8")
        else:
            shutil.copyfile(self.file, target)
        return str(target)


def can_be_sampled(file: Path) -> bool:
    return file.is_file() and file.suffix in FORMATS and (file.suffix != ".json" or file.stat().st_size < LARGEST_JSON)


def sample_of(file: Path) -> Sample:
    """Raises what the file's parser does."""
    import pyarrow.parquet

    if file.suffix == ".parquet":
        with pyarrow.parquet.ParquetFile(file) as table:
            rows = [row for batch in islice(table.iter_batches(ROWS_PER_FILE), 1) for row in batch.to_pylist()]
            return Sample(file, table.metadata.num_rows, rows, table.schema_arrow)
    with file.open(encoding="utf-8-sig") as stream:
        if stream.read(4096).lstrip().startswith("["):
            stream.seek(0)
            rows = json.load(stream)
            return Sample(file, len(rows), rows[:ROWS_PER_FILE])
        stream.seek(0)
        lines = (line for line in stream if line.strip())
        rows = [json.loads(line) for line in islice(lines, ROWS_PER_FILE)]
        return Sample(file, len(rows) + sum(1 for _ in lines), rows)
