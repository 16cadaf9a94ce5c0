"""`--against auto`: the commit of upstream from which a copy of its package was taken."""

import hashlib
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from rlconform.engine import cache
from rlconform.engine.git import ToolFailed, git, git_if_possible
from rlconform.errors import UsageError
from rlconform.resources import CACHE

FETCHED_EVERY = 86400  # Seconds.
CHANGE = re.compile(r"^:\d+ \d+ (\w+) (\w+) \w+\t(.*)$", re.MULTILINE)
NO_PROMPT = {"GIT_TERMINAL_PROMPT": "0"}


def clone_of(upstream: str) -> Path:
    """A folder as it is, or the cache's clone of an address. One that cannot be brought up to date still serves."""
    if Path(upstream).is_dir():
        return Path(upstream).absolute()
    name = f"upstream-{hashlib.sha256(upstream.encode()).hexdigest()[:32]}"

    def clone(folder: Path) -> str:
        git(".", "clone", "--quiet", "--bare", "--", upstream, str(folder), **NO_PROMPT)
        git(folder, "config", "--remove-section", "remote.origin")  # The address may hold a password.
        (folder / "fetched").touch()
        return name

    if not cache.used(folder := CACHE / "bases" / name):
        try:
            return cache.keep_base(clone)
        except ToolFailed as failure:
            advice = "Name a clone of the stack's repository with --upstream FOLDER."
            raise UsageError(f"--against auto: git cannot clone {upstream} ({failure}). {advice}") from None
    with suppress(ToolFailed, OSError):
        if (folder / "fetched").stat().st_mtime < time.time() - FETCHED_EVERY:
            (folder / "fetched").touch()
            refs = ["--tags", "--no-write-fetch-head", "--", upstream, "+refs/heads/*:refs/heads/*"]
            git(folder, "-c", "http.lowSpeedLimit=1000", "-c", "http.lowSpeedTime=10", "fetch", *refs, **NO_PROMPT)
    return folder


def files_of(package: Path) -> dict[str, str]:
    """By its path from above the package, git's id of each file with Unix line endings."""
    ids = {}
    for file in (file for file in cache.files_of(package, in_a_package=True) if file.suffix in cache.CODE):
        content = file.read_bytes().replace(b"\r\n", b"\n")
        blob = hashlib.sha1(b"blob %d\0%b" % (len(content), content), usedforsecurity=False)
        ids[file.relative_to(package.parent).as_posix()] = blob.hexdigest()
    return ids


def merge_base(package: Path, upstream: Path) -> str:
    """The newest commit of the package's own history that upstream has, if git tracks the package.

    A pull request's commits are not upstream's, though a mirror has them.
    """
    if not git_if_possible(package, "ls-files", "__init__.py"):
        return ""
    public = set(git(upstream, "rev-list", "HEAD", "--tags", "--branches", "--remotes=origin").split())
    return next(filter(public.__contains__, git_if_possible(package, "rev-list", "--topo-order", "HEAD").split()), "")


def _distances(package: Path, upstream: Path) -> Iterator[tuple[int, str]]:
    """How many files only a commit or only `package` has, for each on the main line or that of a release."""
    files, distances = files_of(package), dict[str, int]()
    flags = [
        "HEAD",
        "--tags",
        "--first-parent",
        "-m",
        "--topo-order",
        "--reverse",
        "--parents",
        "--raw",
        "--no-renames",
    ]
    log = git(upstream, "log", *flags, "--root", "--no-abbrev", "--format=%x00%H %P", "--", package.name)
    for entry in log.split("\0")[1:]:
        commit, *parents = entry.partition("\n")[0].split()
        distance = distances[parents[0]] if parents else len(files)
        for before, after, path in CHANGE.findall(entry):
            for blob, step in ((before, -1), (after, 1)):
                if blob.strip("0") and Path(path).suffix in cache.CODE:
                    distance += -step if files.get(path) == blob else step
        distances[commit] = distance
        yield distance, commit


def base_of(package: Path, upstream: Path) -> tuple[str, str]:
    """Its commit, and how that was found."""
    try:
        if commit := merge_base(package, upstream):
            return commit, "the merge base"
        distances = list(_distances(package, upstream))
        main_line = set(git(upstream, "rev-list", "--first-parent", "HEAD").split())
    except ToolFailed as failure:
        raise UsageError(f"--upstream {upstream}: git cannot read it ({failure}). Name a clone.") from None
    if not distances:
        raise UsageError(f"--against auto: no commit of {upstream} has a `{package.name}` at its root. See --upstream.")
    _, commit = min(reversed(distances), key=lambda pair: (pair[0], pair[1] not in main_line))  # Of equals, the newest.
    return commit, "the nearest upstream commit"
