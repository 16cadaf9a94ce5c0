"""`--against`: judge the base as the fork was judged, and keep its results for the next run."""

import hashlib
import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from rlconform.engine import cache
from rlconform.engine.base import Base
from rlconform.engine.baseline import Baseline, baseline_of
from rlconform.engine.jobs import run_shared, start_helpers
from rlconform.engine.plugin import Result
from rlconform.engine.selection import all_cases, select_cases
from rlconform.engine.session import open_session
from rlconform.engine.upstream import files_of
from rlconform.errors import NothingJudged
from rlconform.files import replace_file
from rlconform.protocol.offers import Description, Offers
from rlconform.reports.schema import Entry, Report, entry_of
from rlconform.reports.terminal import Terminal
from rlconform.resources import CACHE, FIXTURES, GOLDEN, PACKAGE
from rlconform.testing.catalog import Case, Scope
from rlconform.testing.options import Options


@dataclass
class Results:
    """What the base's worker said of itself, and the entry of each case that was run on it."""

    name: str
    description: Description | None = None
    cases: dict[str, Entry] = field(default_factory=dict)
    modules: list[str] = field(default_factory=list)  # The files that its workers and the rules imported.

    @classmethod
    def kept_for(cls, options: Options, fork: Description) -> "Results":
        """Those of earlier runs on the same code, suite, adapter, libraries and device."""
        stack = [*cache.files_of(Path(str(options.source))), *cache.files_of(Path(options.backend).absolute())]
        suite = [file for folder in (PACKAGE, FIXTURES, GOLDEN) for file in cache.files_of(folder, True)]
        settings = [options.backend, options.python, options.oracle_python, options.device]
        settings += [options.entrypoint, *options.own, *options.set, *options.rules, *options.external_lib]
        host = [fork.get(key) for key in ("environment", "device_name", "network")] + [fork["offers"].get("devices")]
        key = repr([settings, host, cache.digest(stack, with_variables=True), cache.digest(suite)])
        name = f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"
        try:
            kept = json.loads((CACHE / "results" / name).read_bytes())
            if kept.pop("digest") == cache.digest(map(Path, kept["modules"])) and cache.used(CACHE / "results" / name):
                return cls(name, **kept)
        except (OSError, ValueError, TypeError, LookupError):
            pass
        return cls(name)

    def save(self, cases: Sequence[Case]) -> None:
        """Not what may be otherwise next time: an error, a lack of this host, or a case on the user's own files."""
        transient = {case.id for case in cases if case.own} | {
            case_id
            for case_id, entry in self.cases.items()
            if entry["outcome"] == "error" or entry.get("cause") == "environment"
        }
        lasting = {case_id: entry for case_id, entry in self.cases.items() if case_id not in transient}
        kept = {"description": self.description, "cases": lasting, "modules": self.modules}
        with cache.writing("results") as folder:
            replace_file(folder / self.name, json.dumps(kept | {"digest": cache.digest(map(Path, self.modules))}))


def _have_one_trainer(fork: Scope, base: Offers) -> bool:
    """Otherwise the base is verl without the project."""
    return ("entrypoint" in fork.offers) == ("entrypoint" in base)


def _counterparts(fork: Scope, selected: Sequence[Case], base: Scope) -> list[Case]:
    """The base's cases for the fork's selection, and those for names that the fork has dropped."""
    defined, ids = {case.id for case in all_cases(fork)}, {case.id for case in selected}
    dropped = [] if base.options.case or not _have_one_trainer(fork, base.offers) else select_cases(base)
    dropped = [case for case in dropped if case.id not in defined and case.rule.area != "recipe"]
    return [case for case in all_cases(base) if case.id in ids] + dropped


def _judge_base(
    results: Results, name: str, options: Options, fork: Scope, selected: Sequence[Case], terminal: Terminal
) -> list[Case]:
    if results.description:
        counterparts = _counterparts(fork, selected, Scope(options, results.description["offers"]))
        if all(case.id in results.cases for case in counterparts):
            return counterparts
    terminal.line(f"Judging the base, {name}. Its results are kept for the next run.")
    with start_helpers(options) as helpers, open_session(options) as session:
        results.description = session.client.describe()
        counterparts = _counterparts(fork, selected, session.scope)
        cases = [case for case in counterparts if case.id not in results.cases]
        with terminal.progress(cases) as advance:

            def keep(result: Result) -> None:
                results.cases[result.entry["id"]] = result.entry
                advance(result.entry)

            try:
                run_shared(session, cases, helpers, keep)
            finally:
                ours = {file for module in [*sys.modules.values()] if (file := vars(module).get("__file__"))}
                results.modules = sorted({*results.modules, *session.modules, *ours})
                results.save(counterparts)
    return counterparts


def judge_base(
    report: Report, fork: Scope, description: Description, selected: Sequence[Case], base: Base, terminal: Terminal
) -> Baseline:
    """The report is told of the base, and gets an entry for each case that only the base has."""
    ref = base.name
    options = replace(fork.options, source=str(base.folder), against=None, known=None, is_base=True)
    results = Results.kept_for(options, description)
    try:
        counterparts = _judge_base(results, ref, options, fork, selected, terminal)
    except NothingJudged as error:
        raise NothingJudged(f"--against {ref}: {error}") from error
    assert results.description
    judged = [results.cases[case.id] for case in counterparts]
    told = ("version", "path", "folders", "trainers")
    report["against"] = {"ref": ref, **{key: results.description.get(key) for key in told}}
    report["against"] |= {"commit": base.commit, "found_as": base.found_as}
    if "path" in description and "path" in results.description:
        own, theirs = (files_of(Path(each["path"])) for each in (description, results.description))
        names = own.keys() | theirs.keys()
        report["against"]["files"] = {"differ": sum(own.get(n) != theirs.get(n) for n in names), "all": len(names)}
    if errors := {entry["id"]: entry["reason"] for entry in judged if entry["outcome"] == "error"}:
        report["against"]["errors"] = errors
    baseline = baseline_of(judged, ref)

    entries = {entry["id"]: entry for entry in report["cases"]}
    if not _have_one_trainer(fork, results.description["offers"]):  # It only tells which faults are upstream's.
        report["against"]["has_the_project"] = False
        failing = [entry for entry in entries.values() if entry["outcome"] == "failed"]
        seen = {entry["id"]: baseline[entry["id"]] for entry in failing if entry["id"] in baseline}
        return {key: each for key, each in seen.items() if each.outcome == "failed" and each.matches(entries[key])}
    if not results.description["offers"].get("recipes"):  # A release on PyPI has no scripts to compare with.
        for case in selected:
            if case.rule.area == "recipe" and not case.own and entries[case.id]["outcome"] != "error":
                entries[case.id] = _unsupported(case, f"{ref} has no scripts: check the checkout's without --against")
    for case in counterparts:
        if case.id not in entries and case.id in baseline:
            entries[case.id] = _unsupported(case, "the stack no longer offers a name that its base has")
    order = {rule: place for place, rule in enumerate(dict.fromkeys(entry["rule"] for entry in entries.values()))}
    report["cases"] = sorted(entries.values(), key=lambda entry: order[entry["rule"]])
    return baseline


def _unsupported(case: Case, reason: str) -> Entry:
    return entry_of(case) | {"outcome": "unsupported", "reason": reason, "cause": "not-applicable"}
