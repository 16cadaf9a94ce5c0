"""A writable likeness of the file system, in which a script writes its logs and configs as usual.

Near the script and its working directory, folders are real and small files are copies. All else is a link to the
original, which the sandbox keeps read-only.
"""

import os
import re
from collections import deque
from contextlib import suppress
from functools import cached_property
from pathlib import Path

MOST_ENTRIES, LARGEST_COPY = 1000, 100_000  # Below each root, and in bytes.


class Mirror:
    def __init__(self, folder: Path, script: Path, start: Path) -> None:
        self.folder, self.script, self._copies = folder, script.resolve(), dict[Path, int]()
        roots, places = [start.resolve(), self.script.parent], [Path.home().resolve(), Path("/tmp").resolve()]
        names = "|".join(re.escape(str(path)) for path in (roots[0], *places) if path.name)
        self._literal = re.compile(os.fsencode(rf"(?<=[\s=>\"'])(?=(?:{names})(?![\w.-]))"))
        folders = {parent for path in (*roots, *places) for parent in (path, *path.parents) if parent.is_dir()}
        near = {each for root in roots for each in _near(root)}
        for each in folders | near:
            self.path(each).mkdir(parents=True, exist_ok=True)
        text = os.fsdecode(self.script.read_bytes())
        for each in folders | near:
            entries = _entries(each)
            crowded = len(entries) > MOST_ENTRIES and each not in near  # As /tmp may be.
            for entry in (entry for entry in entries if not crowded or f"/{entry.name}" in text):
                with suppress(OSError):
                    self._add(Path(entry.path), copied=each in near)
        if not self.path(self.script).exists():  # Its folder cannot be listed.
            self._add(self.script, copied=True)

    def path(self, real: Path) -> Path:
        return self.folder / real.absolute().relative_to("/")

    def _add(self, real: Path, copied: bool) -> None:
        """An absolute path that a script spells out leads into the mirror too."""
        twin = self.path(real)
        if real.is_symlink():
            twin.symlink_to(self.path(Path(os.path.realpath(real))))
        elif real == self.script or (copied and _may_be_written(real)):
            content = real.read_bytes()
            if real == self.script or real.suffix == ".sh":
                content = self._literal.sub(lambda _: os.fsencode(self.folder), content)
            twin.write_bytes(content)
            twin.chmod(real.stat().st_mode | 0o600)
            self._copies[twin] = twin.stat().st_ctime_ns
        else:
            twin.symlink_to(real)

    @cached_property
    def written(self) -> list[str]:
        """The files that the script has made or changed, once it has ended."""
        files = (Path(folder, name) for folder, _, names in os.walk(self.folder) for name in names)
        return [str(f) for f in files if not f.is_symlink() and self._copies.get(f) != f.stat().st_ctime_ns]

    def outside(self, text: str) -> str:
        """With the real path in the place of each that leads to nothing written."""

        def settled(match: re.Match[str]) -> str:
            return match[0] if any(file.startswith(match[0]) for file in self.written) else match[1] or "/"

        return re.sub(rf"{re.escape(str(self.folder))}([^\s,:'\"\]]*)", settled, text)


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    with suppress(OSError):
        return sorted(os.scandir(folder), key=lambda entry: entry.name)
    return []


def _near(root: Path) -> list[Path]:
    """It and the folders nearest below it."""
    found, waiting, count = [], deque([root]), 0
    while waiting and count < MOST_ENTRIES:
        entries = _entries(folder := waiting.popleft())
        if folder == root or len(entries) < MOST_ENTRIES:
            found.append(folder)
            count += len(entries)
            below = (each for each in entries if each.is_dir(follow_symlinks=False))
            waiting += (Path(each.path) for each in below if not each.name.startswith((".", "rlconform-", "recipe-")))
        if root == root.parent:  # Below it are those of the system.
            break
    return found


def _may_be_written(file: Path) -> bool:
    return file.suffix != ".py" and file.name[0] != "." and file.is_file() and file.stat().st_size < LARGEST_COPY
