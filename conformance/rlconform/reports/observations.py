"""Whether two failures of a case are the same one."""

import json
import math
import re

from rlconform.reports.report import Entry
from rlconform.reports.text import printable
from rlconform.testing.compare import SHOWN_CHARACTERS

NUMBER = re.compile(r"(-?\d+\.\d+(?:e[-+]?\d+)?|-?\d+e[-+]?\d+)")
STOCK_CLASS = re.compile(r'(?<=class": ")(?!custom )\w+(?=")|^\w+ImageProcessor\w*$')


def observation(case: Entry) -> str:
    value = case["observed"]
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return NUMBER.sub(lambda match: repr(float(f"{float(match[0]):.5g}")), printable(text))


def same_observation(recorded: str, seen: str) -> bool:
    """A long value is cut to the part that differs first, and whether it is long depends on its last digits."""
    shorter, longer = sorted((recorded, seen), key=len)
    return any(_agree(shorter, text) for text in [longer, *_parts(longer)])


def _parts(text: str) -> list[str]:
    try:
        value = json.loads(text)
    except ValueError:
        return []
    if not isinstance(value, list | dict) or len(text) < SHOWN_CHARACTERS / 2:
        return []
    items = value.values() if isinstance(value, dict) else value
    return [json.dumps(item, ensure_ascii=False) for item in items if isinstance(item, list | dict)]


def _agree(recorded: str, seen: str) -> bool:
    """Numbers may differ by the rounding of another machine, and stock classes by another release of transformers."""
    old, new = (NUMBER.split(STOCK_CLASS.sub("", text)) for text in (recorded, seen))
    numbers = zip(map(float, old[1::2]), map(float, new[1::2]), strict=False)
    return old[::2] == new[::2] and all(math.isclose(a, b, rel_tol=5e-3, abs_tol=1e-4) for a, b in numbers)
