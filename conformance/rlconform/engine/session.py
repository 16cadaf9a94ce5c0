"""A run: start the workers, choose the cases, and have pytest run them apart from the caller's own setup."""

import inspect
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import pytest
from hypothesis.configuration import set_hypothesis_home_dir

from rlconform.engine.client import BackendClient, ForkServer, KernelClient, OracleClient
from rlconform.engine.plugin import Plugin, Result
from rlconform.errors import NothingJudged
from rlconform.protocol.host import is_full
from rlconform.reports.schema import Entry
from rlconform.resources import PACKAGE
from rlconform.testing import Backend, Oracle
from rlconform.testing.catalog import Case, Scope
from rlconform.testing.options import Options
from rlconform.testing.workspace import Workspace


@dataclass
class Session:
    client: BackendClient
    oracle_client: OracleClient
    workspace: Workspace
    kernel_client: BackendClient

    @property
    def scope(self) -> Scope:
        return Scope(self.client.options, self.client.describe()["offers"])

    @property
    def backend(self) -> Backend:
        return Backend(self.client, self.client.options, self.kernel_client)

    @property
    def modules(self) -> set[str]:
        return self.client.modules | self.oracle_client.modules | self.kernel_client.modules

    def run(
        self, cases: Sequence[Case], *pytest_flags: str, on_result: Callable[[Result], None] = lambda _: None
    ) -> list[Entry]:
        """`on_result` learns of each case as it ends."""
        entries: list[Entry] = []
        if not cases:
            return entries

        def keep(result: Result) -> None:
            entries.append(result.entry)
            on_result(result)

        ini = ["-c", str(PACKAGE / "engine/pytest.ini"), "--rootdir", str(PACKAGE), "--confcutdir", str(PACKAGE)]
        plugin = Plugin(cases, self.backend, Oracle(self.oracle_client), self.workspace, keep)
        isolated = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": "", "PYTEST_PLUGINS": ""}
        with mock.patch.dict(os.environ, isolated):
            status = pytest.main([*ini, *pytest_flags, inspect.getfile(Plugin)], plugins=[plugin])
        if status == pytest.ExitCode.INTERRUPTED:
            raise KeyboardInterrupt
        if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
            raise NothingJudged(f"pytest {pytest.__version__} could not run the rules (status {int(status)})")
        return entries


@contextmanager
def open_session(
    options: Options,
    start_oracles: bool = True,
    inside: Path | None = None,
    client: Callable[[Options, Path], BackendClient] = BackendClient,
    servers: tuple[ForkServer | None, ForkServer | None] = (None, None),
) -> Iterator[Session]:
    """Without `start_oracles`, they start at their first request. Its scratch folder may be put `inside` another.

    `servers` are those of another session's backend and oracles.
    """
    with tempfile.TemporaryDirectory(prefix="rlconform-", dir=inside, ignore_cleanup_errors=True) as scratch:
        root = Path(scratch).resolve()
        if is_full(root):
            raise NothingJudged(f"the disk under {root.parent} is full. Make room there, or set TMPDIR.")
        set_hypothesis_home_dir(root / "hypothesis")
        with (
            closing(client(options, root / "backend")) as backend,
            closing(OracleClient(options, root / "oracle")) as oracle,
            closing(KernelClient(options, root / "kernels")) as kernels,
        ):
            backend.server, oracle.server = servers
            try:
                if start_oracles:
                    oracle.launch()  # It imports its libraries while the backend does.
                lacking = backend.describe()["offers"]["lacks"]
            except NothingJudged as error:
                raise NothingJudged(f"the {options.backend} backend did not start: {error}") from error
            workspace = Workspace(root, lacking, options.source)
            yield Session(backend, oracle, workspace, backend if options.device in ("cpu", "sim") else kernels)
