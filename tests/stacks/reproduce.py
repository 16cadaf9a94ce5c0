"""`python reproduce.py NAME...`, in an environment that has the stack, prints the named faults that are present."""

import contextlib
import json
import sys

from faults import FAULTS

with contextlib.redirect_stdout(sys.stderr):
    present = [name for name in sys.argv[1:] if FAULTS[name].is_present()]
print(json.dumps(present))
