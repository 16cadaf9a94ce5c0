"""The results of earlier runs, and which of them still hold.

A result holds while the suite, the flags, the libraries and all of the stack but some functions' statements are as they
were, and its case ran none of those functions. It may come from another checkout, as the base's does for a fork.
"""

import gzip
import hashlib
import json
import os
import re
import sys
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any, TypedDict

from rlconform.engine import cache
from rlconform.engine.code import edited_bodies, texts_of
from rlconform.engine.plugin import Result
from rlconform.files import replace_file
from rlconform.protocol.functions import LASTING, READING, UNKNOWN, is_readable
from rlconform.protocol.offers import Description
from rlconform.resources import CACHE, FIXTURES, GOLDEN, PACKAGE
from rlconform.testing.catalog import Case
from rlconform.testing.options import Options

MOST_CHECKOUTS = 4  # Whose results are looked at.
KEPT_ON = ("cpu", "sim")  # An accelerator's driver is in no digest.
REPORT = b'{\n "schema"'  # One that lies in the checkout is no part of the stack.


class Kept(TypedDict):
    """A file of the cache."""

    description: Description
    outline: str  # A digest of all but the texts.
    texts: dict[str, str]
    modules: list[str]  # The files that the workers and the rules imported, besides the stack's.
    dates: str
    names: list[str]  # Of all that ran. Below, each goes by its place here.
    lasting: list[str]
    results: list[Any]


class Memory:
    """Of one checkout. `host` is any description that was given on this machine in this run."""

    def __init__(self, options: Options, host: Description, since: float) -> None:
        """`since` is when its worker was started."""
        self._since = since
        self.options, self.results, self.modules = options, dict[str, Result](), set[str]()
        self.outdated = dict[str, frozenset[str]]()  # By id, what each case ran that an edit has since reached.
        self._lasting, self._is_saved = set[str](), False
        flags = [options.backend, options.python, options.oracle_python, options.device, options.entrypoint]
        flags += [*options.own, *options.set, *options.rules, *options.external_lib]
        facts = [host.get(key) for key in ("environment", "device_name", "network")] + [host["offers"].get("devices")]
        suite = cache.digest(file for folder in (PACKAGE, FIXTURES, GOLDEN) for file in cache.files_of(folder, True))
        self._key, source = _short([flags, facts, suite]), options.source and Path(options.source).absolute()
        self._file, self._root = CACHE / "results" / f"{self._key}-{_short(source)}.json.gz", f"{source}/"
        self._is_off = options.fresh or options.device not in KEPT_ON

    def description(self) -> Description | None:
        """What the checkout said of itself, if it has not changed since."""
        if not self._is_off and (kept := _read(self._file)):
            self._look_at(kept["description"])
            if self.texts == kept["texts"] and self._has_the_outline_of(kept):
                return kept["description"]
        return None

    def recall(self, description: Description) -> None:
        """Only a base is taken to be its source alone, if the adapter does not know the stack's package."""
        self._look_at(description)
        if self._is_off or not (self.texts or self.options.is_base):
            return
        others = sorted(self._file.parent.glob(f"{self._key}-*"), key=cache.last_use, reverse=True)
        for file in list(dict.fromkeys([self._file, *others]))[:MOST_CHECKOUTS]:
            if kept := _read(file):
                self._take_from(kept)
                self._is_saved |= file == self._file and kept["texts"] == self.texts and self._has_the_outline_of(kept)
        self.outdated = {case_id: ran for case_id, ran in self.outdated.items() if case_id not in self.results}

    def _look_at(self, description: Description) -> None:
        self._description, folders = description, description.get("folders", [])
        self.texts, self._folders = texts_of(folders), tuple(folders)
        places = [self.options.source, self.options.backend, *self.options.rules, *self.options.external_lib, *folders]
        found = {f for place in places if place for f in cache.files_of(Path(place).absolute()) if is_readable(f)}
        self._stack_files = {file for file in found if file.suffix == ".py" and self._is_of_the_stack(file)}
        files = sorted(file for file in found - self._stack_files if not _is_a_report(file))
        code = [*self.texts.values(), *(f.read_text("latin-1") for f in files if f.suffix in (".py", ".yaml", ".sh"))]
        offered = json.dumps([description["offers"], description.get("capabilities")]).replace(self._root, "")
        variables = _variables_in("\n".join(code))
        self._outline = _short([list(self.texts), cache.digest(files, self._root), offered, variables])

    def _is_of_the_stack(self, file: str | Path) -> bool:
        return any(f"{file}/".startswith(f"{folder}/") for folder in self._folders)

    def _has_the_outline_of(self, kept: Kept) -> bool:
        return kept["outline"] == self._outline and kept["dates"] == cache.digest_of_dates(kept["modules"])

    def _edits_since(self, kept: Kept) -> set[str] | None:
        """The functions, and the patterns that now find something else. None in any doubt."""
        if not self._has_the_outline_of(kept):
            return None
        edits, patterns = set[str](), [name for name in kept["names"] if name.startswith(READING)]
        for label, old, new in ((label, kept["texts"][label], text) for label, text in self.texts.items()):
            if old != new:
                if (edited := edited_bodies(label, old, new)) is None:
                    return None
                edits |= edited | {p for p in patterns if set(re.findall(p[1:], old)) != set(re.findall(p[1:], new))}
        return edits if edits.isdisjoint(kept["lasting"]) else None

    def _take_from(self, kept: Kept) -> None:
        edits, names = self._edits_since(kept), kept["names"]
        places = [f"{Path(label).name}:" for label, text in self.texts.items() if text != kept["texts"].get(label)]
        for entry, numbers, trainers, stand_ins, marked in kept["results"]:
            ran, marks = (frozenset(map(names.__getitem__, each)) for each in (numbers, marked))
            has_moved = any(
                place in entry.get(key, "") for key in ("reason", "raised_at", "called_from") for place in places
            )
            if edits is None or has_moved or not edits.isdisjoint(ran) or not edits.isdisjoint(marks):
                self.outdated.setdefault(entry["id"], ran)
            else:
                result = Result(entry | {"carried_over": True}, ran, trainers, frozenset(stand_ins), marks)
                self.results.setdefault(entry["id"], result)
        if edits is not None:
            self.modules.update(kept["modules"])
            self._lasting.update(kept["lasting"])

    def of(self, case: Case) -> Result | None:
        """A case that is asked for by its id is to be seen running."""
        is_named = case.id in self.options.case and not self.options.is_base
        return None if is_named or case.own else self.results.get(case.id)

    def keep(self, case: Case, result: Result) -> None:
        """Not what may be otherwise next time: an error, a lack of this host, or a case on the user's own files."""
        lasting = {name for name in result.marked if name.startswith(LASTING)}
        self.note_lasting(lasting)
        self._is_saved, entry = False, result.entry
        self.results.pop(case.id, None)
        lacks_something = entry.get("cause") == "environment" and case.tier != "sweep"  # A sweep must get past it.
        if not (case.own or entry["outcome"] == "error" or UNKNOWN in result.marked or lacks_something):
            self.results[case.id] = result._replace(marked=result.marked - lasting)

    def note_lasting(self, ran: set[str]) -> None:
        self._lasting.update(name[1:] for name in ran if name.startswith(LASTING))

    def save(self, modules: set[str]) -> None:
        """Unless the stack was edited during the run. A cache that cannot be written costs only time."""
        was_edited = any(cache.changed_since(file, self._since) for file in self._stack_files)
        if (self._is_saved and cache.used(self._file)) or was_edited or self.options.device not in KEPT_ON:
            return
        ours = {file for module in [*sys.modules.values()] if (file := vars(module).get("__file__"))}
        files = sorted(file for file in self.modules | modules | ours if not self._is_of_the_stack(file))
        names = sorted(frozenset().union(*(part for each in self.results.values() for part in (each.ran, each.marked))))
        number = {name: place for place, name in enumerate(names)}.__getitem__
        kept = Kept(
            description=self._description,
            outline=self._outline,
            texts=self.texts,
            modules=files,
            dates=cache.digest_of_dates(files),
            names=names,
            lasting=sorted(self._lasting),
            results=[
                [entry, [*map(number, ran)], trainers, [*stand_ins], [*map(number, marked)]]
                for entry, ran, trainers, stand_ins, marked in self.results.values()
            ],
        )
        with suppress(OSError):
            replace_file(self._file, gzip.compress(json.dumps(kept).encode(), 1), durable=False)


def _short(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def _read(file: Path) -> Kept | None:
    with suppress(OSError, EOFError, ValueError, zlib.error):
        return json.loads(gzip.decompress(file.read_bytes()))
    return None


def _is_a_report(file: Path) -> bool:
    with suppress(OSError), file.open("rb") as stream:
        return file.suffix == ".json" and stream.read(len(REPORT)) == REPORT
    return False


def _variables_in(code: str) -> list[tuple[str, str]]:
    """Those of the environment that it mentions."""
    named = (name for name in sorted(os.environ) if len(name) > 2 and name in code)
    return [
        (name, os.environ[name]) for name in named if re.search(rf"{re.escape(name)}\b(?<!\w{re.escape(name)})", code)
    ]
