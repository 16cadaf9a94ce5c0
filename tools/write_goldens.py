"""Runs the cases on the reference, and writes each golden that a case reaches.

The installed command never does.
"""

import sys

from rlconform.engine.selection import select_cases
from rlconform.engine.session import open_session
from rlconform.testing.options import Options

with open_session(Options(tier="full", skip=("run",))) as session:
    entries = session.run(select_cases(session.scope), "--snapshot-update")
sys.exit("\n".join(f"{entry['id']}: {entry['reason']}" for entry in entries if entry["outcome"] != "passed") or None)
