"""The pytest plugin: each selected case becomes a test, and the way that it ends becomes its outcome."""

import functools
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, cast

import pytest
from syrupy.assertion import SnapshotAssertion

from rlconform.catalog import Case
from rlconform.client import Backend, Oracle
from rlconform.errors import BackendError, Deviation, Unsupported
from rlconform.evidence import EVIDENCE, Evidence
from rlconform.golden import Golden
from rlconform.options import Options
from rlconform.workspace import Workspace

CASE = pytest.StashKey[Case]()
PYTEST_OUTCOMES: dict[str, Any] = {"passed": "passed", "unsupported": "skipped", "failed": "failed", "error": "failed"}


class Plugin:
    def __init__(
        self,
        cases: Sequence[Case],
        backend: Backend,
        oracle: Oracle,
        workspace: Workspace,
        record: Callable[[dict[str, Any]], None],
    ) -> None:
        self._cases, self._record = cases, record
        self._backend, self._oracle, self._workspace = backend, oracle, workspace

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
        items: list[pytest.Item] = []
        for case in self._cases if callable(obj) else ():
            if case.rule.check is obj:
                test = functools.partial(case.rule.check, **case.params)
                vars(test).update(__name__=case.rule.check.__name__, __module__=case.rule.check.__module__)
                items.append(pytest.Function.from_parent(collector, name=case.id, callobj=test))
                items[-1].stash[CASE] = case
        return items

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        EVIDENCE.set(Evidence(item.name))

    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> pytest.TestReport:
        ending = _ending(call.excinfo.value) if call.excinfo else {"outcome": "passed"}
        if call.when == "call" or (call.when == "setup" and call.excinfo):
            self._record(self._workspace.portable(_entry(item.stash[CASE], ending, EVIDENCE.get())))
        # In place of pytest's own report, which would spend longer on a traceback than most cases take.
        location = (str(item.path), None, item.name)
        return pytest.TestReport(
            item.nodeid, location, {}, PYTEST_OUTCOMES[ending["outcome"]], None, cast(Any, call.when)
        )


def _ending(error: BaseException) -> dict[str, Any]:
    if isinstance(error, Deviation):
        exhibit = {"exhibit": error.exhibit} if error.exhibit else {}
        shown = {"expected": error.expected, "observed": error.observed, **exhibit}
        return {"outcome": "failed", "reason": error.reason, **shown}
    if isinstance(error, Unsupported):
        return {"outcome": "unsupported", "reason": str(error)}
    if isinstance(error, BackendError):
        return {"outcome": "error", "reason": str(error)}
    frame = traceback.extract_tb(error.__traceback__)[-1]
    problem = f"{type(error).__name__}: {error} ({Path(frame.filename).name}:{frame.lineno})"
    return {"outcome": "error", "reason": f"the rule cannot read the adapter's answer: {problem}"}


def _entry(case: Case, ending: dict[str, Any], evidence: Evidence) -> dict[str, Any]:
    entry = case.entry() | ending
    if ending["outcome"] in ("failed", "error"):
        entry["input"] = evidence.requests
    if evidence.tolerance_used is not None:
        entry["tolerance_used"] = round(evidence.tolerance_used, 4)
    if evidence.devices:
        entry["devices"] = sorted(evidence.devices)
    return entry
