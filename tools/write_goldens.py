"""Runs the quick tier and its spare cases on the reference, and writes each golden that a case reaches.

The installed command never does.
"""

import sys
from typing import Any

from rlconform.catalog import Scope, select_cases
from rlconform.options import Options
from rlconform.runner import open_session

with open_session(Options()) as session:
    entries: list[dict[str, Any]] = []
    scope = Scope(session.scope.options, {**session.scope.offers, "lacks": ["v1", "qwen3_5"]})
    session.run(select_cases(scope), entries.append, "--snapshot-update")
sys.exit("\n".join(f"{entry['id']}: {entry['reason']}" for entry in entries if entry["outcome"] != "passed") or None)
