"""A run: start the workers, choose the cases, and have pytest run them apart from the caller's own setup."""

import inspect
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import pytest
from hypothesis.configuration import set_hypothesis_home_dir

from rlconform.catalog import Case, Scope
from rlconform.client import Backend, Oracle
from rlconform.errors import NothingJudged
from rlconform.options import Options
from rlconform.plugin import Plugin
from rlconform.resources import PACKAGE
from rlconform.workspace import Workspace


@dataclass
class Session:
    backend: Backend
    oracle: Oracle
    workspace: Workspace

    @property
    def scope(self) -> Scope:
        return Scope(self.backend.options, self.backend.describe().get("offers", {}))

    def run(self, cases: Sequence[Case], record: Callable[[dict[str, Any]], None], *pytest_flags: str) -> None:
        """Call `record` with each case's entry for the report."""
        files = dict.fromkeys(inspect.getfile(case.rule.check) for case in cases)
        ini = ["-c", str(PACKAGE / "pytest.ini"), "--rootdir", str(PACKAGE), "--confcutdir", str(PACKAGE)]
        plugin = Plugin(cases, self.backend, self.oracle, self.workspace, record)
        isolated = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": "", "PYTEST_PLUGINS": ""}
        with mock.patch.dict(os.environ, isolated):
            status = pytest.main([*ini, *pytest_flags, *files], plugins=[plugin]) if cases else pytest.ExitCode.OK
        if status == pytest.ExitCode.INTERRUPTED:
            raise KeyboardInterrupt
        if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
            raise NothingJudged(f"pytest {pytest.__version__} could not run the rules (status {int(status)})")


@contextmanager
def open_session(options: Options) -> Iterator[Session]:
    with tempfile.TemporaryDirectory(prefix="rlconform-", ignore_cleanup_errors=True) as scratch:
        root = Path(scratch).resolve()
        set_hypothesis_home_dir(root / "hypothesis")
        with (
            closing(Backend(options, root / "backend")) as backend,
            closing(Oracle(options, root / "oracle")) as oracle,
        ):
            try:
                oracle.launch()  # It imports its libraries while the backend does.
                lacking = backend.describe()["offers"]["lacks"]
            except (NothingJudged, OSError) as error:
                raise NothingJudged(f"the {options.backend} backend did not start: {error}") from error
            yield Session(backend, oracle, Workspace(root, lacking, options.source))
