"""Where the code of the base lies that `--against` names."""

import hashlib
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from rlconform.engine.cache import keep_base, used
from rlconform.errors import UsageError
from rlconform.protocol.host import HOST_FAILURE
from rlconform.resources import CACHE
from rlconform.supervisor import run_supervised

REQUIREMENT = re.compile(r"\w[\w.-]*\s*(==|~=|!=|<=?|>=?)\s*\w[\w.*+!,<>=~ ]*")
FETCH = (
    "The clone is shallow. Run `git fetch --unshallow origin '+refs/heads/*:refs/remotes/origin/*'`, "
    "or give actions/checkout `fetch-depth: 0`."
)


class ToolFailed(Exception):
    """With what git or pip said."""


def locate(ref: str, source: str | None) -> Path:
    commit, reason = "", "there is no --source"
    if source:
        try:
            commit = _git(source, "rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}")
        except ToolFailed as failure:
            shallow = _git_if_possible(source, "rev-parse", "--is-shallow-repository") == "true"
            reason = f"git says of {source}: {failure}" + (f". {FETCH}" if shallow else "")
    if source and commit:
        return _revision(source, ref, commit)
    if Path(ref).is_dir():
        return Path(ref).absolute()
    if REQUIREMENT.fullmatch(ref):
        return _release(ref)
    raise UsageError(f"--against {ref}: no folder, no requirement such as verl==0.7.0, and no git revision: {reason}")


def _output_of(*command: str | Path, **variables: str) -> str:
    done = run_supervised(command, os.environ | variables | {"LC_ALL": "C.UTF-8"})
    if full := done.returncode and HOST_FAILURE.search(done.stderr):
        raise OSError(full[0])
    if done.returncode:
        raise ToolFailed(" ".join(" ".join(done.stderr.strip().splitlines()[-4:]).split()))
    return done.stdout.strip()


def _git(repository: str | Path, *words: str, **variables: str) -> str:
    return _output_of("git", "-C", repository, *words, **variables)


def _git_if_possible(repository: str | Path, *words: str) -> str:
    try:
        return _git(repository, *words)
    except ToolFailed:
        return ""


def _revision(source: str, ref: str, commit: str) -> Path:
    """Through an index of its own, so that the checkout and its repository stay as they are."""

    def export(folder: Path) -> str:
        variables = {"GIT_INDEX_FILE": str(folder.with_name("index")), "GIT_LFS_SKIP_SMUDGE": "1"}
        for repository, tree, place in trees:
            (folder / place).mkdir(parents=True, exist_ok=True)
            _git(repository, "-c", "core.sparseCheckout=false", "read-tree", tree, **variables)
            _git(repository, "checkout-index", "--all", f"--prefix={folder / place}/", **variables)
        return name

    try:
        top, prefix = (_git(source, "rev-parse", flag) for flag in ("--show-toplevel", "--show-prefix"))
        # A fork may keep in a subfolder what upstream's commits have at their root.
        root = _git_if_possible(source, "rev-parse", "--verify", f"{commit}:{prefix}") or commit
        trees = [(Path(top), root, Path()), *_submodules(Path(top), root, Path(source), Path())]
        name = "git-" + hashlib.sha256(repr([each[1:] for each in trees]).encode()).hexdigest()[:32]
        return CACHE / "bases" / name if used(CACHE / "bases" / name) else keep_base(export)
    except ToolFailed as failure:
        advice = "Fetch that commit, and those of its submodules, or name a folder."
        raise UsageError(f"--against {ref}: git cannot export it ({failure}). {advice}") from None


def _submodules(repository: Path, tree: str, checkout: Path, place: Path) -> Iterator[tuple[Path, str, Path]]:
    """Each one's repository, its commit in the tree and its place. One that is not checked out is left out."""
    for commit, path in re.findall(r"160000 commit (\w+)\t([^\0]+)", _git(repository, "ls-tree", "-rz", tree)):
        if (checkout / path / ".git").exists():
            yield checkout / path, commit, place / path
            yield from _submodules(checkout / path, commit, checkout / path, place / path)


def _release(requirement: str) -> Path:
    """A release is kept under its own version, so that a range is resolved anew each time."""

    def install(folder: Path) -> str:
        flags = ["--quiet", "--no-deps", "--no-compile", "--ignore-requires-python", "--target", str(folder)]
        _output_of(sys.executable, "-m", "pip", "install", *flags, requirement)
        return next(folder.glob("*.dist-info")).stem

    pinned = CACHE / "bases" / requirement.replace(" ", "").replace("==", "-")
    try:
        return pinned if used(pinned) else keep_base(install)
    except ToolFailed as failure:
        said = str(failure).rpartition("ERROR: ")[2]
        raise UsageError(f"--against {requirement}: pip cannot get it ({said}). Name a release, or a folder.") from None
