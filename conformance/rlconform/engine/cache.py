"""The cache: bases, earlier results, and the stacks' compiled modules. Any entry may be deleted at any time."""

import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from rlconform.errors import NothingJudged
from rlconform.resources import CACHE

MOST_DAYS = 30  # Since an entry was last used.
MOST_ENTRIES = {"bases": 20, "results": 30, "probed": 10_000}
CODE = (".py", ".yaml", ".yml", ".json", ".toml", ".jinja", ".sh", ".safetensors")


def used(entry: Path) -> bool:
    """Whether it is there. Its age counts from now."""
    with suppress(OSError):
        os.utime(entry)
    return os.path.exists(entry)  # noqa: PTH110


def last_use(entry: Path) -> float:
    with suppress(OSError):
        return entry.stat().st_mtime
    return 0


def changed_since(file: Path, moment: float) -> bool:
    with suppress(OSError):
        return file.stat().st_ctime > moment
    return True


def keep_base(fill: Callable[[Path], str]) -> Path:
    """`fill` makes the folder and returns its name. It is there whole or not at all."""
    try:
        (CACHE / "bases").mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE, prefix="partial-") as scratch:
            folder = CACHE / "bases" / fill(staged := Path(scratch, "code"))
            if not used(folder):  # Another run may have been faster.
                staged.rename(folder)
    except OSError as error:
        advice = "Make room there, or set XDG_CACHE_HOME."
        raise NothingJudged(f"cannot keep the base in {CACHE}: {error.strerror or error}. {advice}") from error
    return folder


def prune() -> None:
    with suppress(OSError):
        ages = {entry: entry.lstat().st_mtime for entry in CACHE.iterdir() if entry.name not in MOST_ENTRIES}
        for kind, most in MOST_ENTRIES.items():
            entries = sorted(((entry.lstat().st_mtime, entry) for entry in (CACHE / kind).glob("*")), reverse=True)
            ages |= {entry: used_at if place < most else 0 for place, (used_at, entry) in enumerate(entries)}
        for entry in (entry for entry, used_at in ages.items() if used_at < time.time() - MOST_DAYS * 86400):
            if entry.is_dir():  # Half of a base must not pass for a whole one.
                shutil.rmtree(entry.rename(CACHE / f"partial-{os.getpid()}"), ignore_errors=True)
            else:
                entry.unlink()


def files_of(path: Path, in_a_package: bool = False, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """All of a Python package, and the code around it. Links to code are followed, and those to data are not."""
    if not path.is_dir():
        yield from [path] if path.is_file() and (in_a_package or path.suffix in CODE) else []
        return
    if path.resolve() in above or not os.access(path, os.R_OK | os.X_OK) or (path / "pyvenv.cfg").exists():
        return
    in_a_package = in_a_package or (path / "__init__.py").exists()
    for child in sorted(path.iterdir()):
        leads_to_data = child.is_symlink() and child.is_dir() and not in_a_package and not _has_code(child)
        if not child.name.startswith((".", "__pycache__")) and not leads_to_data:
            yield from files_of(child, in_a_package, (*above, path.resolve()))


def _has_code(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in ("*.py", "*.sh", "*/__init__.py"))


def digest(files: Iterable[Path], root: str = "") -> str:
    """Of their content, and of their names below `root`. Weights count by their date."""
    hashed = hashlib.sha256()
    for file in files:
        hashed.update(os.fsencode(str(file).removeprefix(root)))
        with suppress(OSError):
            hashed.update(hashlib.sha256(file.read_bytes() if file.stat().st_size < 5e6 else _dated(file)).digest())
    return hashed.hexdigest()


def digest_of_dates(files: Iterable[str]) -> str:
    """For the thousands of files that libraries have."""
    return hashlib.sha256(b"".join(map(_dated, files))).hexdigest()


def _dated(file: str | Path) -> bytes:
    with suppress(OSError):
        status = os.stat(file)  # noqa: PTH116
        return f"{status.st_size} {status.st_ctime_ns},".encode()
    return b","
