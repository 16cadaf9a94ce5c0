"""The pytest plugin: each selected case becomes a test, and the way that it ends becomes its outcome."""

import functools
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import pytest
from syrupy.assertion import SnapshotAssertion

from rlconform.engine.methods import allowing_for_a_method
from rlconform.errors import BackendError, Deviation, Excused
from rlconform.protocol import Unsupported
from rlconform.protocol.functions import functions_among
from rlconform.protocol.host import is_full
from rlconform.protocol.secrets import redacted
from rlconform.reports.schema import Entry, entry_of
from rlconform.testing import Backend, Oracle
from rlconform.testing.catalog import Case
from rlconform.testing.evidence import EVIDENCE, Evidence
from rlconform.testing.golden import Golden
from rlconform.testing.laws import explain_by_a_law, hold_to_every_law
from rlconform.testing.options import Options
from rlconform.testing.workspace import Workspace

CASE = pytest.StashKey[Case]()
STEPS = ("update", "train", "run_job")  # The operations that take one.
PYTEST_OUTCOMES: dict[str, Any] = {"passed": "passed", "unsupported": "skipped", "failed": "failed", "error": "failed"}


class Result(NamedTuple):
    """A case's entry, and what the run as a whole takes from it."""

    entry: Entry
    ran: frozenset[str]  # The stack's functions.
    trainers: dict[str, bool]  # The entrypoints that it asked, and whether for a step.
    stand_ins: frozenset[str]
    marked: frozenset[str]  # What else it depends on, as `rlconform.protocol.functions` marks it.


class Plugin:
    def __init__(
        self,
        cases: Sequence[Case],
        backend: Backend,
        oracle: Oracle,
        workspace: Workspace,
        on_result: Callable[[Result], None],
    ) -> None:
        self._cases, self._on_result = cases, on_result
        self._backend, self._oracle, self._workspace = backend, oracle, workspace
        self._offers = backend.offers  # Asking later would start a worker that was lost.

    @pytest.fixture
    def backend(self) -> Backend:
        return self._backend

    @pytest.fixture
    def oracle(self) -> Oracle:
        return self._oracle

    @pytest.fixture
    def files(self) -> Workspace:
        return self._workspace

    @pytest.fixture
    def options(self) -> Options:
        return self._backend.options

    @pytest.fixture
    def golden(self, snapshot: SnapshotAssertion) -> Golden:
        return Golden(snapshot)

    def pytest_pycollect_makeitem(self, collector: pytest.Collector, obj: object) -> list[pytest.Item]:
        """pytest collects this file alone, and is given the cases in place of this class."""
        if obj is not Plugin:
            return []
        items: list[pytest.Item] = []
        for case in self._cases:
            test = functools.partial(case.rule.check, **case.params)
            vars(test).update(__name__=case.rule.check.__name__, __module__=case.rule.check.__module__)
            items.append(pytest.Function.from_parent(collector, name=case.id, callobj=test))
            items[-1].stash[CASE] = case
        return items

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        EVIDENCE.set(Evidence(item.name))

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_call(self) -> None:
        """Once the rule itself has passed."""
        for record in (evidence := EVIDENCE.get()).records:
            evidence.laws.update(hold_to_every_law(record(), self._oracle))

    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> pytest.TestReport:
        if call.excinfo and isinstance(call.excinfo.value, Deviation):
            explain_by_a_law(call.excinfo.value, EVIDENCE.get().records, self._oracle)
        ending: Entry = redacted(_ending(call.excinfo.value)) if call.excinfo else {"outcome": "passed"}
        if call.excinfo and is_full(self._workspace.root):  # The stack may have swallowed the error.
            ending = {"outcome": "error", "reason": f"the disk under {self._workspace.root.parent} is full"}
        if call.when == "call" or (call.when == "setup" and call.excinfo):
            evidence = EVIDENCE.get()
            entry = allowing_for_a_method(_entry(item.stash[CASE], ending, evidence), self._offers)
            entry = self._workspace.portable(entry)
            ran, stand_ins = functions_among(evidence.ran), frozenset(evidence.stand_ins)
            self._on_result(Result(entry, ran, _trainers(evidence), stand_ins, frozenset(evidence.ran - ran)))
        # In place of pytest's own report, which would spend longer on a traceback than most cases take.
        location = (str(item.path), None, item.name)
        return pytest.TestReport(
            item.nodeid, location, {}, PYTEST_OUTCOMES[ending["outcome"]], None, cast(Any, call.when)
        )


def _ending(error: BaseException) -> Entry:
    if isinstance(error, Deviation):
        entry = Entry(outcome="failed", reason=error.reason, expected=error.expected, observed=error.observed)
        entry |= cast(Entry, error.details)
        return {"outcome": "passed", "excused": dict(entry)} if isinstance(error, Excused) else entry
    if isinstance(error, Unsupported):
        return {"outcome": "unsupported", "reason": str(error), "cause": error.cause}
    if isinstance(error, BackendError):
        return {"outcome": "error", "reason": str(error)}
    if isinstance(error, pytest.FixtureLookupError):
        reason = f"the rule takes a `{error.argname}`, which is neither a fixture nor a parameter of its cases"
        return {"outcome": "error", "reason": reason}
    frame = traceback.extract_tb(error.__traceback__)[-1]
    problem = f"{type(error).__name__}: {error} ({Path(frame.filename).name}:{frame.lineno})"
    return {"outcome": "error", "reason": f"the rule itself broke: {problem}"}


def _trainers(evidence: Evidence) -> dict[str, bool]:
    asked: dict[str, bool] = {}
    for request in evidence.requests:
        if isinstance(name := request["args"].get("entrypoint") or request["args"].get("route"), str):
            asked[name] = asked.get(name, False) or request["op"] in STEPS
    return asked


def _entry(case: Case, ending: Entry, evidence: Evidence) -> Entry:
    entry = entry_of(case) | ending
    methods = entry.pop("methods", case.rule.methods)
    if methods and ending["outcome"] == "failed" and "raised_at" not in ending:
        entry["methods"] = list(methods)
    if ending["outcome"] in ("failed", "error"):
        entry["input"] = redacted(evidence.requests)
    if evidence.numbers:
        entry["numbers"] = evidence.numbers
    if evidence.laws:
        entry["laws"] = sorted(evidence.laws)
    if evidence.stand_ins and ending["outcome"] != "unsupported":
        entry["stand_ins"] = sorted(text.partition(": ")[0] for text in evidence.stand_ins)
    if evidence.tolerance_used is not None:
        entry["tolerance_used"] = round(evidence.tolerance_used, 4)
    if evidence.devices:
        entry["devices"] = sorted(evidence.devices)
        if evidence.precision:
            entry["precision"] = evidence.precision
    return entry
