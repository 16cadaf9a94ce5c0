"""Finding checkpoints and users' Python files."""

import getpass
import hashlib
import importlib.util
import shutil
import sys
import tempfile
from pathlib import Path
from types import ModuleType
from typing import Any

from huggingface_hub import snapshot_download

from rlref.errors import ConfigError, UsageError, first_line

SHARED_MEMORY = Path("/dev/shm")


def copy_to_local(src: str, *, use_shm: bool = False) -> str:
    """Return what `from_pretrained` should read for `src`, a folder or a Hub id.

    With `use_shm` that is a copy in shared memory. It outlives the run, so that the next one starts quickly.
    """
    folder = Path(src).expanduser()
    if not folder.is_dir():
        if folder.exists() or src.startswith(("/", ".", "~")) or src.count("/") > 1:
            raise UsageError(f"{src} is not a folder. Give the folder that holds config.json, or a Hub id.")
        if not use_shm:
            return src
        folder = Path(snapshot_download(src))
    return str(_copy_to_shared_memory(folder.resolve()) if use_shm else folder)


def _copy_to_shared_memory(folder: Path) -> Path:
    if not SHARED_MEMORY.is_dir():
        raise UsageError(f"use_shm needs {SHARED_MEMORY}, which this system lacks. Set use_shm=false.")
    # Sizes and times are part of the name, so that a checkpoint that was overwritten is never served stale.
    files = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()]
    cache = SHARED_MEMORY / f"rlref-{getpass.getuser()}"
    copy = cache / hashlib.sha256(repr(sorted(files)).encode()).hexdigest()[:16]
    if not copy.exists():
        cache.mkdir(mode=0o700, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as staging:
            staged = shutil.copytree(folder, Path(staging, "copy"))
            try:
                staged.rename(copy)
            except OSError:
                if not copy.exists():  # Otherwise another rank got there first.
                    raise
    return copy


def load_extern_module(path: str, key: str) -> ModuleType:
    """Import a user's Python file, which the config names under `key`."""
    file = Path(path).expanduser().resolve()
    module_name = f"rlref_extern_{hashlib.sha256(bytes(file)).hexdigest()[:12]}"
    spec = importlib.util.spec_from_file_location(module_name, file)
    if not file.is_file() or spec is None or spec.loader is None:
        raise ConfigError(key, f"{path} is not a Python file. Check the path.")
    module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise ConfigError(key, f"importing {path} raised {type(error).__name__}: {first_line(error)}") from error
    return module


def load_extern_object(path: str, name: str | None, section: str) -> Any:
    """Return `name` from the Python file at `path`. The config has the two under `section`."""
    module = load_extern_module(path, f"{section}.path")
    if name is None or not hasattr(module, name):
        own = [word for word, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        raise ConfigError(f"{section}.name", f"{path} defines no {name!r}. It defines: {', '.join(own) or 'nothing'}.")
    return getattr(module, name)
