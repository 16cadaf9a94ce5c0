"""What a rule or a law is written with, ours or a user's own."""

from rlconform.protocol import Unsupported
from rlconform.testing.backend import Backend, Oracle
from rlconform.testing.catalog import Scope, cases, rule
from rlconform.testing.compare import Tolerance, agrees, expect, require
from rlconform.testing.laws import law, verdicts
from rlconform.testing.properties import for_all
from rlconform.testing.records import live, read_record, write_record
from rlconform.testing.workspace import Workspace

__all__ = [
    "Backend",
    "Oracle",
    "Scope",
    "Tolerance",
    "Unsupported",
    "Workspace",
    "agrees",
    "cases",
    "expect",
    "for_all",
    "law",
    "live",
    "read_record",
    "require",
    "rule",
    "verdicts",
    "write_record",
]
