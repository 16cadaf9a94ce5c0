"""Stand-ins for the packages that a stack imports without a fallback: those for GPUs, and those that are not installed.

An import inside a `try` fails as on a host without the package, so that the stack takes its own fallback.
"""

import ast
import builtins
import functools
import importlib.util
import sys
import types
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from rlconform.protocol import WrongEnvironment
from rlconform.standins import StandIn
from rlconform.standins.isolation import HIDDEN, hide_packages

PASSES_BLAME = True

# Importing these takes a device and many seconds. Only a worker that runs an engine sees it, and its port to the NPU.
PORTS = {"vllm_ascend": "vllm", "mindspeed": "megatron"}
ENGINES = ("cupy", "flag_gems", "megatron", "mindspeed", "sglang", "tensorrt_llm", "vllm", "vllm_ascend")
MODULES: dict[str, Any] = {}  # What the stack gets for a package, such as an engine that records what is asked of it.
INERT_MODULES = StandIn("inert modules", "for imports of packages that are absent or hidden")
PADDING = StandIn("padding helpers", "plain torch in place of flash_attn's")


class Absent(type):
    """A name from a package that is not there. It can be imported, subclassed and registered, and not used."""

    def __getattr__(cls, name: str) -> "Absent":
        if name.startswith("__"):
            raise AttributeError(name)
        return Absent(name, (), {"__module__": cls.__module__})

    def __call__(cls, *args: Any, **kwargs: Any) -> "Absent":
        if sys._getframe(1).f_code.co_name == "<module>":
            return cls
        package = next(base.__module__ for base in reversed(cls.__mro__) if isinstance(base, Absent))
        if package in HIDDEN:
            raise WrongEnvironment(f"the stack calls {package}, which needs an accelerator or an inference engine")
        raise WrongEnvironment(f"the stack calls {package}: install it in {sys.executable}")


def padding_helpers() -> Any:
    """`flash_attn.bert_padding`, which only moves tokens between a padded and a packed layout."""
    import einops
    import torch

    def unpad_input(hidden_states: Any, attention_mask: Any) -> tuple[Any, ...]:
        lengths, indices = attention_mask.sum(-1), attention_mask.flatten().nonzero()[:, 0]
        bounds = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)]).int()
        return hidden_states.flatten(0, 1)[indices], indices, bounds, int(lengths.max()), lengths.int()

    def pad_input(hidden_states: Any, indices: Any, batch: int, seqlen: int) -> Any:
        padded = hidden_states.new_zeros(batch * seqlen, *hidden_states.shape[1:])
        return padded.index_copy(0, indices, hidden_states).unflatten(0, (batch, seqlen))

    return types.SimpleNamespace(
        unpad_input=unpad_input,
        pad_input=pad_input,
        index_first_axis=lambda tensor, indices: tensor[indices],
        rearrange=einops.rearrange,
    )


@functools.cache
def _guarded_lines(file: str) -> set[int]:
    """Those in the body of a `try`."""
    source = Path(file).read_bytes()
    tries = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Try)] if b"try:" in source else []
    return {
        line for node in tries for line in range(node.lineno, node.handlers[0].lineno if node.handlers else node.lineno)
    }


def _is_guarded(frame: Any) -> bool:
    return frame.f_lineno in _guarded_lines(frame.f_code.co_filename)


def _importers(frame: Any, packages: Collection[str]) -> Iterator[Any]:
    """The stack's frame that runs an import statement, and those whose imports led there."""
    while frame:
        if _package_of(frame.f_globals) in packages:
            yield frame
            if frame.f_code.co_name != "<module>":
                return
        frame = frame.f_back


def _package_of(names: Any) -> str:
    return (names or {}).get("__name__", "").partition(".")[0]


def _is_installed(name: str) -> bool:
    return name in sys.modules or importlib.util.find_spec(name) is not None


def stand_in_for_packages(package: str, packages: Collection[str], engines: Collection[str] = ()) -> None:
    """For the imports of `packages`, which has the stack's own `package`."""
    hide_packages(name for name in ENGINES if PORTS.get(name, name) not in engines)
    original, prefixes = builtins.__import__, tuple(packages)

    def import_(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        if level or not globals or not globals.get("__name__", "").startswith(prefixes):  # Libraries ask very often.
            return original(name, globals, locals, fromlist, level)
        # Older generations wrap vLLM in a package of their own.
        top = (
            "vllm"
            if name.startswith(f"{package}.third_party.vllm") and "vllm" not in MODULES and "vllm" in HIDDEN
            else name.partition(".")[0]
        )
        if _package_of(globals) not in packages or (top not in HIDDEN and _is_installed(top)):
            return original(name, globals, locals, fromlist, level)
        if top in MODULES:
            return MODULES[top]
        importers = list(_importers(sys._getframe(1), packages))
        if name == "flash_attn.bert_padding" and fromlist and not _is_guarded(importers[0]):
            PADDING.use()
            return padding_helpers()
        # What the package itself cannot be imported without has to be there.
        essential = top not in HIDDEN and any(frame.f_globals["__name__"] == package for frame in importers)
        if essential or any(map(_is_guarded, importers)):
            return original(name, globals, locals, fromlist, level)
        INERT_MODULES.use()
        return Absent(top, (), {"__module__": top})

    builtins.__import__ = import_
