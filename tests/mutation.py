"""Judging changed copies of the reference, in one worker that stays alive."""

import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

from helpers import ADAPTERS, REFERENCE_PYTHON, ROOT

from rlconform.engine.session import open_session
from rlconform.errors import BackendError, Deviation
from rlconform.protocol import Request, Unsupported
from rlconform.testing.options import Options

RLREF = ROOT / "reference" / "rlref"


class Reimport(Request[None]):
    """An operation that only the tests' adapter has."""


@contextmanager
def mutable_reference(**options):
    """A session on a copy of the reference."""
    with tempfile.TemporaryDirectory() as folder:
        for part in ("rlref", "recipes"):
            shutil.copytree(RLREF.parent / part, Path(folder, part), ignore=shutil.ignore_patterns("__pycache__"))
        adapter = str(ADAPTERS / "mutable_reference.py")
        with open_session(Options(backend=adapter, python=REFERENCE_PYTHON, source=folder, **options)) as session:
            yield session


def first_objection(session, sources, cases):
    """The first of `cases` that fails or errs once each file in `sources` has the given text, or None."""
    copy, entries = Path(session.backend.options.source, "rlref"), []
    try:
        for file, text in sources.items():
            (copy / file).write_text(text, encoding="utf-8")
        shutil.rmtree(session.workspace.folder(""), ignore_errors=True)
        session.client.forget()
        session.oracle_client.forget()  # An export has the same path as before.
        session.backend.call(Reimport())
        entries = session.run(cases, "--exitfirst")
    except (BackendError, Deviation, Unsupported) as error:  # It does not even import.
        return {"id": "", "outcome": "error", "reason": str(error)}
    finally:
        for file in sources:
            shutil.copyfile(RLREF / file, copy / file)
    return next((entry for entry in entries if entry["outcome"] in ("failed", "error")), None)
