"""Reading a record's rows, and storing a record as JSON."""

import json
from pathlib import Path
from typing import Any

from rlconform.errors import UsageError
from rlconform.files import replace_file
from rlconform.protocol.record import FORMAT, Record, Row
from rlconform.protocol.shapes import check_lengths, checked, hints
from rlconform.testing.own import read_file

OVER_THE_RESPONSE = {"mask", *(field for field, kind in hints(Row).items() if kind == list[float])}
SEE_CHECK = "a real run's files do not show that. `rlconform check` judges it on the job, shrunk"


def live(row: Any, field: str) -> list[float]:
    """The field's values at the tokens whose mask is 1."""
    return [value for value, bit in zip(row[field], row["mask"], strict=True) if bit]


def is_real(record: Record) -> bool:
    return record.get("settings", {}).get("real_run", False)


def check_record(given: Any) -> Record:
    """Raises ValueError, which names the place."""
    record = checked(given, Record, "record")
    for number, step in enumerate(record.get("steps", [])):
        for place, row in enumerate(step.get("rows", [])):
            for field in [field for field in row if field in OVER_THE_RESPONSE]:
                where = f"steps[{number}].rows[{place}].{field}"
                check_lengths(row[field], ("tokens",), where, {"tokens": len(row["response"])})
    return record


def write_record(record: Record, file: str | Path) -> None:
    replace_file(Path(file), json.dumps(record | {"format": FORMAT}))


def read_record(file: str | Path) -> Record:
    try:
        record = json.loads(read_file(Path(file)))
        if not isinstance(record, dict) or "format" not in record:
            raise ValueError("it has no `format`")
        if checked(record["format"], int, "format") != FORMAT:
            raise UsageError(f"{file} has format {record['format']}. One above {FORMAT} needs a newer rlconform.")
        return check_record(record)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{file} is no record ({error}). `write_record` writes one.") from error
