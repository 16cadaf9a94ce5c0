"""Where the code of the base lies that `--against` names."""

import hashlib
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from rlconform.engine.cache import keep_base, used
from rlconform.engine.git import ToolFailed, git, git_if_possible, output_of
from rlconform.engine.upstream import base_of, clone_of
from rlconform.errors import UsageError
from rlconform.resources import CACHE
from rlconform.stacks import STACKS

REQUIREMENT = re.compile(r"\w[\w.-]*\s*(==|~=|!=|<=?|>=?)\s*\w[\w.*+!,<>=~ ]*")
FETCH = (
    "The clone is shallow. Run `git fetch --unshallow origin '+refs/heads/*:refs/remotes/origin/*'`, "
    "or give actions/checkout `fetch-depth: 0`."
)


@dataclass(frozen=True)
class Base:
    folder: Path
    name: str  # For a verdict.
    commit: str | None = None
    found_as: str | None = None  # How `auto` came to it.

    def counterparts_of(self, folders: Iterable[str]) -> Iterator[str]:
        """Its packages of the same names, as far as one can tell without starting it."""
        for name in (Path(folder).name for folder in folders):
            found = (path for depth in ("", "*/", "*/*/") for path in sorted(self.folder.glob(depth + name)))
            yield from map(
                str, islice((path for path in found if path.is_file() or (path / "__init__.py").exists()), 1)
            )


def find(package: str | None, upstream: str | None) -> Base:
    """For `--against auto`, from the folder of the stack's package."""
    stack = STACKS.get(Path(package or "").name)
    if not package or not (address := upstream or (stack and stack.repository)):
        raise UsageError("--against auto: this stack has no public repository. Name one with --upstream.")
    commit, found_as = base_of(Path(package), clone := clone_of(address))
    return Base(_revision(str(clone), "auto", commit), commit[:9], commit, found_as)


def locate(ref: str, source: str | None) -> Base:
    commit, reason = "", "there is no --source"
    if source:
        try:
            commit = git(source, "rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}")
        except ToolFailed as failure:
            shallow = git_if_possible(source, "rev-parse", "--is-shallow-repository") == "true"
            reason = f"git says of {source}: {failure}" + (f". {FETCH}" if shallow else "")
    if source and commit:
        return Base(_revision(source, ref, commit), ref, commit)
    if Path(ref).is_dir():
        return Base(Path(ref).absolute(), ref)
    if REQUIREMENT.fullmatch(ref):
        return Base(_release(ref), ref)
    raise UsageError(f"--against {ref}: no folder, no requirement such as verl==0.7.0, and no git revision: {reason}")


def _revision(source: str, ref: str, commit: str) -> Path:
    """Through an index of its own, so that the checkout and its repository stay as they are."""

    def export(folder: Path) -> str:
        variables = {"GIT_INDEX_FILE": str(folder.with_name("index")), "GIT_LFS_SKIP_SMUDGE": "1"}
        for repository, tree, place in trees:
            (folder / place).mkdir(parents=True, exist_ok=True)
            git(repository, "-c", "core.sparseCheckout=false", "read-tree", tree, **variables)
            git(repository, f"--work-tree={folder / place}", "checkout-index", "--all", **variables)
        return name

    try:
        top = git_if_possible(source, "rev-parse", "--show-toplevel") or source  # A bare clone has none.
        prefix = git(source, "rev-parse", "--show-prefix")
        # A fork may keep in a subfolder what upstream's commits have at their root.
        root = git_if_possible(source, "rev-parse", "--verify", f"{commit}:{prefix}") or commit
        trees = [(Path(top), root, Path()), *_submodules(Path(top), root, Path(source), Path())]
        name = "git-" + hashlib.sha256(repr([each[1:] for each in trees]).encode()).hexdigest()[:32]
        return CACHE / "bases" / name if used(CACHE / "bases" / name) else keep_base(export)
    except ToolFailed as failure:
        advice = "Fetch that commit, and those of its submodules, or name a folder."
        raise UsageError(f"--against {ref}: git cannot export it ({failure}). {advice}") from None


def _submodules(repository: Path, tree: str, checkout: Path, place: Path) -> Iterator[tuple[Path, str, Path]]:
    """Each one's repository, its commit in the tree and its place. One that is not checked out is left out."""
    for commit, path in re.findall(r"160000 commit (\w+)\t([^\0]+)", git(repository, "ls-tree", "-rz", tree)):
        if (checkout / path / ".git").exists():
            yield checkout / path, commit, place / path
            yield from _submodules(checkout / path, commit, checkout / path, place / path)


def _release(requirement: str) -> Path:
    """A release is kept under its own version, so that a range is resolved anew each time."""

    def install(folder: Path) -> str:
        flags = ["--quiet", "--no-deps", "--no-compile", "--ignore-requires-python", "--target", str(folder)]
        output_of(sys.executable, "-m", "pip", "install", *flags, requirement)
        return next(folder.glob("*.dist-info")).stem

    pinned = CACHE / "bases" / requirement.replace(" ", "").replace("==", "-")
    try:
        return pinned if used(pinned) else keep_base(install)
    except ToolFailed as failure:
        said = str(failure).rpartition("ERROR: ")[2]
        raise UsageError(f"--against {requirement}: pip cannot get it ({said}). Name a release, or a folder.") from None
