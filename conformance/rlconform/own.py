"""A user's own checkpoint, templates and scripts."""

import codecs
import re
from pathlib import Path

from rlconform.errors import Unsupported

MAX_BYTES = 1_000_000  # Of a template, a script or a known-deviations file's line.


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


def decode(data: bytes) -> str:
    """Text as editors save it: in UTF-8 or UTF-16, with or without a byte-order mark, and with any line ending."""
    text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(file: Path) -> str:
    """For a rule. A file that cannot be read makes its cases `unsupported`."""
    try:
        if file.stat().st_size > MAX_BYTES:
            raise Unsupported(f"{file} is larger than the limit of {MAX_BYTES:,} bytes")
        return decode(file.read_bytes())
    except (OSError, UnicodeError) as error:
        raise Unsupported(f"{file} cannot be read as UTF-8 text: {error}") from error
