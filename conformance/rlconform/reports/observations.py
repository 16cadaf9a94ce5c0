"""Whether two failures of a case are the same one."""

import json
import math
import re
from typing import Any

from rlconform.reports.schema import Entry
from rlconform.reports.text import printable
from rlconform.testing.compare import SHOWN_CHARACTERS

NUMBER = re.compile(r"(-?\d+\.\d+(?:e[-+]?\d+)?|-?\d+e[-+]?\d+)")
STOCK_IMAGE_PROCESSOR = re.compile(r"\w+ImageProcessor\w*")
RAISED = re.compile(r"(?P<type>raised \w+)(?: in (?P<function>.+))?")


def observation(case: Entry) -> str:
    """A failure as a list records it."""
    value = case["observed"]
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    if "raised_in" in case:
        text += f" in {case['raised_in'] or 'a library'}"
    return NUMBER.sub(lambda match: repr(float(f"{float(match[0]):.5g}")), printable(text))


def same_observation(recorded: str, seen: str) -> bool:
    if (old := RAISED.fullmatch(recorded)) and (new := RAISED.fullmatch(seen)):
        # Reports and lists of 0.1.0 have only the type.
        return old[0] == new[0] or (old["type"] == new["type"] and None in (old["function"], new["function"]))
    shorter, longer = map(_parsed, sorted((recorded, seen), key=len))
    return any(_agree(shorter, value) for value in [longer, *_parts(longer)])


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def _parts(value: Any) -> list[Any]:
    """A long value is cut to the part that differs first, and whether it is long depends on its last digits."""
    if not isinstance(value, list | dict) or len(json.dumps(value)) < SHOWN_CHARACTERS / 2:
        return []
    return [item for item in (value.values() if isinstance(value, dict) else value) if isinstance(item, list | dict)]


def _agree(old: Any, new: Any, key: str = "") -> bool:
    """Numbers may differ by the rounding of another machine, and stock classes by another release of transformers."""
    if isinstance(old, dict) and isinstance(new, dict):
        return old.keys() == new.keys() and all(_agree(old[name], new[name], name) for name in old)
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and all(map(_agree, old, new))
    if isinstance(old, str) and isinstance(new, str):
        if all(_is_a_stock_class(key, text) for text in (old, new)):
            return True
        first, second = NUMBER.split(old), NUMBER.split(new)
        return first[::2] == second[::2] and _agree([*map(float, first[1::2])], [*map(float, second[1::2])])
    if {type(old), type(new)} in ({float}, {float, int}):
        return math.isclose(old, new, rel_tol=5e-3, abs_tol=1e-4) or (math.isnan(old) and math.isnan(new))
    return type(old) is type(new) and old == new


def _is_a_stock_class(key: str, text: str) -> bool:
    """The name of a checkpoint's own class starts with `custom `."""
    return text.isidentifier() if key.endswith("class") else bool(STOCK_IMAGE_PROCESSOR.fullmatch(text))
