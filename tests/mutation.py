"""Judging changed copies of the reference, in one worker that stays alive."""

from contextlib import contextmanager

from conftest import ADAPTERS, REFERENCE_PYTHON, ROOT
from rlconform.options import Options
from rlconform.runner import open_session

RLREF = ROOT / "reference" / "rlref"


@contextmanager
def mutable_reference(**options):
    adapter = str(ADAPTERS / "mutable_reference.py")
    with open_session(Options(backend=adapter, python=REFERENCE_PYTHON, source=str(ROOT), **options)) as session:
        yield session


def first_objection(session, sources, cases):
    """The first of `cases` that fails or errs once each file in `sources` has the given text, or None."""
    session.backend.forget()
    session.backend.call("mutate", sources={str(RLREF / file): text for file, text in sources.items()})
    entries = []
    session.run(cases, entries.append, "--exitfirst")
    return next((entry for entry in entries if entry["outcome"] in ("failed", "error")), None)
