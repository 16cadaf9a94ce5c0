"""A user's own checkpoint, templates and scripts."""

import json
import re
from pathlib import Path

from rlconform.errors import UsageError
from rlconform.protocol import WrongEnvironment

MAX_BYTES = 100_000_000  # Of any file that a flag names.


def is_hub_id(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name)) and not Path(name.partition("/")[0]).exists()


def model_location(name: str) -> str:
    """As a worker, which has another working directory, must be given it."""
    return name if is_hub_id(name) else str(Path(name).absolute())


def template_files(folder: str) -> dict[str, Path]:
    """By name. A `_training` variant only adds markers for a loss mask to its twin."""
    files = sorted(file for file in Path(folder).glob("*.jinja") if file.is_file() and not file.name.startswith("."))
    stems = {file.stem for file in files}
    return {
        file.stem: file
        for file in files
        if "_training" not in file.stem or file.stem.partition("_training")[0] not in stems
    }


def read_file(file: Path) -> str:
    """Text as editors save it: in UTF-8 or UTF-16, with or without a byte-order mark, with any line ending."""
    try:
        with file.open("rb") as stream:
            data = stream.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise UsageError(f"{file} is larger than the limit of {MAX_BYTES:,} bytes.")
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise UsageError(f"cannot read {file}: {error.strerror}.") from error
    except UnicodeError as error:
        raise UsageError(f"{file} is not UTF-8 text. Save it as UTF-8.") from error
    return re.sub(r"\r*\n|\r", "\n", text).removesuffix("\x1a")


def read_text(file: Path) -> str:
    """For a rule. A file that cannot be read makes its cases `unsupported`."""
    try:
        return read_file(file)
    except UsageError as error:
        raise WrongEnvironment(str(error)) from error
