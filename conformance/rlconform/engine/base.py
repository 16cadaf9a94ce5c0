"""The base that `--against` names: where its code lies, and the results that are kept of it."""

import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from rlconform.errors import UsageError
from rlconform.protocol.offers import Description
from rlconform.reports.report import Entry
from rlconform.resources import CACHE, FIXTURES, GOLDEN, PACKAGE
from rlconform.testing.options import Options

REQUIREMENT = re.compile(r"\w[\w.-]*\s*(==|~=|<=?|>=?)\s*\w[\w.*+!,<>=~ ]*")
CODE = (".py", ".yaml", ".yml", ".json", ".jinja", ".sh", ".safetensors")


def cache_folder() -> Path:
    try:
        CACHE.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=CACHE).close()
    except OSError as error:
        raise UsageError(f"--against keeps its base in {CACHE}: {error.strerror}. Set XDG_CACHE_HOME.") from error
    return CACHE


def _git(source: str, *words: str, **variables: str) -> str | None:
    """What it prints, or None if it fails."""
    try:
        done = subprocess.run(
            ["git", "-C", source, *words], capture_output=True, text=True, env=os.environ | variables, check=False
        )
    except FileNotFoundError:
        return None
    return done.stdout.strip() if done.returncode == 0 else None


def _kept(name: str, fill: Callable[[Path], None]) -> Path:
    """A folder of the cache, which is there whole or not at all."""
    folder = cache_folder() / name
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix="partial-") as scratch:
            fill(staged := Path(scratch, "code"))
            if not folder.exists():  # Another run may have been faster.
                staged.rename(folder)
    return folder


def _revision(source: str, ref: str) -> Path | None:
    """Through an index of its own, so that the checkout and its repository stay as they are."""
    commit = _git(source, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{ref}^{{commit}}")
    if not commit:
        return None
    # A fork may keep in a subfolder what upstream's commits have at their root.
    tree = _git(source, "rev-parse", "--verify", "--quiet", f"{commit}:{_git(source, 'rev-parse', '--show-prefix')}")
    tree = tree or commit
    top = _git(source, "rev-parse", "--show-toplevel") or source

    def export(folder: Path) -> None:
        variables = {"GIT_INDEX_FILE": str(folder.with_name("index")), "GIT_LFS_SKIP_SMUDGE": "1"}
        folder.mkdir()
        for words in (("read-tree", tree), ("checkout-index", "--all", f"--prefix={folder}/")):
            if _git(top, *words, **variables) is None:
                raise UsageError(f"--against {ref}: `git {words[0]}` failed. Fetch that commit, or name a folder.")

    return _kept(f"git-{tree}", export)


def _release(requirement: str) -> Path:
    def install(folder: Path) -> None:
        flags = ["--quiet", "--no-deps", "--no-compile", "--ignore-requires-python", "--target", str(folder)]
        command = [sys.executable, "-m", "pip", "install", *flags, requirement]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            said = " ".join(done.stderr.strip().splitlines()[-1:])
            raise UsageError(f"--against {requirement}: pip cannot get it ({said}). Name a release, or a folder.")

    return _kept(re.sub(r"[^\w.]+", "-", requirement), install)


def locate(ref: str, source: str | None) -> Path:
    """The folder with the base's code. A range of releases is resolved once, the first time that it is named."""
    if source and (folder := _revision(source, ref)):
        return folder
    if Path(ref).is_dir():
        return Path(ref).absolute()
    if REQUIREMENT.fullmatch(ref):
        return _release(ref)
    revision = f"no git revision of {source}" if source else "no git revision, since there is no --source"
    raise UsageError(f"--against {ref}: {revision}, no folder, and no requirement such as verl==0.7.0.")


def _file_states(path: Path) -> Iterator[tuple[str, int, int]]:
    files = [path] if path.is_file() else []
    for folder, subfolders, names in os.walk(path):
        subfolders[:] = sorted(name for name in subfolders if not name.startswith((".", "__pycache__")))
        files += [Path(folder, name) for name in sorted(names) if name.endswith(CODE)]
    return ((str(file), file.stat().st_mtime_ns, file.stat().st_size) for file in files if file.exists())


@dataclass
class Results:
    """What the base's worker said of itself, and the entry of each case that was run on it."""

    file: Path
    description: Description | None = None
    cases: dict[str, Entry] = field(default_factory=dict)

    @classmethod
    def kept_for(cls, options: Options, environment: str) -> "Results":
        """Those from earlier runs with the same code, suite, own files, device and installed packages."""
        named = [options.source, options.model, options.templates, *options.recipe, *options.rules]
        named += [options.backend] if options.backend.endswith(".py") else []
        paths = [PACKAGE, FIXTURES, GOLDEN, *(Path(name).absolute() for name in named if name)]
        settings = [options.backend, options.python, options.oracle_python, options.device, options.model, environment]
        key = hashlib.sha256(repr([settings, [list(_file_states(path)) for path in paths]]).encode()).hexdigest()
        file = cache_folder() / f"results-{key[:32]}.json"
        try:
            return cls(file, **json.loads(file.read_bytes()))
        except (OSError, ValueError, TypeError):
            return cls(file)

    def save(self) -> None:
        """An error is not kept: it may have been a busy machine."""
        cases = {case_id: entry for case_id, entry in self.cases.items() if entry["outcome"] != "error"}
        staged = self.file.with_suffix(f".{os.getpid()}")
        staged.write_text(json.dumps({"description": self.description, "cases": cases}))
        staged.replace(self.file)
