"""What the wiring rules share."""

import re
from typing import Any

from rlconform.protocol.startup import Wiring
from rlconform.testing import expect, require
from rlconform.testing.tolerances import SAME_PIXELS

ENTRYPOINTS = ("v0", "v1", "sft", "worker")
UNTRUSTED = r"trust|custom"  # In the refusal of a checkpoint that needs its own code.
ONE_AUTHORITY = "verl PR 7220: the model config is the one authority for the tokenizer and the processor"


def expect_everywhere(wired: Wiring, loaded: dict[str, Any], *aspects: str) -> None:
    """Each part of the entrypoint holds what a direct load gives."""
    require(wired["parts"], "nothing was given a tokenizer", expected="at least one part", observed={})
    parts: dict[str, Any] = wired["parts"]
    for part, held in parts.items():
        for aspect in aspects or loaded:
            expect(f"{aspect} in the {part}", held[aspect], _as_named_by(held[aspect], loaded[aspect]), SAME_PIXELS)


def _as_named_by(held: Any, loaded: Any) -> Any:
    """What transformers calls its stock classes varies by release, and the oracles may run on another one."""
    if not (isinstance(held, dict) and isinstance(loaded, dict)):
        return loaded
    names = {"class", "image_class"} & held.keys() & loaded.keys()
    return loaded | {key: held[key] for key in names if "custom " not in held[key] + loaded[key]}


def custom_code_that_ran(output: str) -> list[str]:
    """The fixtures' custom code announces itself as it is imported."""
    return sorted(set(re.findall(r"\[custom (\w+) ran\]", output)))
