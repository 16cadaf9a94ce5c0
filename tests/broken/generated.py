"""Faults that no written case has the input for. Each names the generated job that does."""

from broken.fault import Fault

FAULTS = [
    Fault(
        "sweep.job",
        "a JSON array is taken for one row",
        *("data/files.py", "if isinstance(value, list) and line == 1:", "if value[0] and value['prompt']:"),
        cases="v1/files=json",
        raises=True,
    ),
]
