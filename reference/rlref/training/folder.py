"""Writing in a run's folder, where a user or another run may have files too."""

import hashlib
import itertools
import logging
import os
from pathlib import Path

logger = logging.getLogger(__name__)


def write_atomically(file: Path, text: str) -> None:
    staged = file.with_name(f".{file.name}.partial")
    with staged.open("w", encoding="utf-8") as stream:
        stream.write(text)
        stream.flush()
        os.fsync(stream.fileno())
    staged.replace(file)


def unused_name(stem: Path, suffix: str = "") -> Path:
    names = (stem.with_name(f"{stem.name}.{number}{suffix}") for number in itertools.count(1))
    return next(name for name in names if not name.exists())


def set_aside(file: Path) -> None:
    if file.exists():
        file.rename(unused_name(file.with_suffix(""), file.suffix))


def save_config(folder: Path, text: str) -> None:
    """As config.yaml, and an earlier run's is set aside. One that somebody wrote or edited keeps that name."""

    def signed(body: str) -> str:
        return f"# The resolved config of a run, {hashlib.sha256(body.encode()).hexdigest()[:16]}.\n{body}"

    file = folder / "config.yaml"
    earlier = file.read_text("utf-8", "replace") if file.exists() else signed("")
    if earlier != signed(earlier.partition("\n")[2]):
        file = unused_name(folder / "config", ".yaml")
        logger.info("config.yaml is kept as it is. The resolved config is %s.", file)
    elif earlier != signed(text):
        set_aside(file)
    write_atomically(file, signed(text))
