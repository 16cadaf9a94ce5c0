"""Writing a file whole or not at all."""

import os
import shutil
from pathlib import Path


def replace_file(file: Path, content: str | bytes, durable: bool = True) -> None:
    """A link stays a link, and a file keeps its mode. A device or a pipe, such as /dev/stdout, is written to."""
    data = content.encode() if isinstance(content, str) else content
    if is_a_stream(file):
        file.write_bytes(data)
        return
    file = file.resolve()
    file.parent.mkdir(parents=True, exist_ok=True)
    staged = file.with_name(f".rlconform-{os.urandom(6).hex()}")
    try:
        with staged.open("xb") as stream:
            if file.exists():
                shutil.copymode(file, staged)
            stream.write(data)
            stream.flush()
            if durable:
                os.fsync(stream.fileno())
        staged.replace(file)
    finally:
        staged.unlink(missing_ok=True)


def is_a_stream(file: Path) -> bool:
    """/dev/stdout is one even where it leads to a file."""
    named = file.absolute().parent in (Path("/dev"), Path("/dev/fd"), Path("/proc/self/fd"))
    return file.exists() and (named or not file.is_file())
