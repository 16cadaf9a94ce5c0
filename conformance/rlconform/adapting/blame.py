"""Whose fault an exception is."""

import ast
import functools
import linecache
import logging
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any

from rlconform.adapting.adapter import Adapter, StackRaised
from rlconform.protocol import Unsupported
from rlconform.protocol.functions import functions_in
from rlconform.protocol.host import HOST_FAILURE
from rlconform.protocol.secrets import redacted
from rlconform.protocol.unsupported import Obstructed, WrongUsage
from rlconform.standins import tap

OTHER_VERSIONS = "install the versions of its libraries that the stack was written for"
REFUSES = re.compile(r"\s*(raise|assert)\b")
NO_KERNEL = re.compile(
    r"Could not run '(aten::[\w.]+)' with arguments from the '(CPU|CUDA|NPU|PrivateUse1)' backend", re.I
)


class RankRaised(Exception):
    """What the stack raised in another process, as `raised` gives it."""


def _frames(error: BaseException) -> list[tuple[FrameType, int]]:
    """A module with `PASSES_BLAME` stands in for hardware or for Python itself, and raises on behalf of its caller."""
    entries = traceback.walk_tb(error.__traceback__)
    return [(frame, line) for frame, line in entries if not frame.f_globals.get("PASSES_BLAME")]


def _chain(error: BaseException | None, handled: bool = False) -> Iterator[BaseException]:
    """It and its causes, and perhaps what was being `handled` when each was raised."""
    seen = set()
    while error and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or (error.__context__ if handled else None)


def _package_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "").partition(".")[0]


def _innermost(error: BaseException, adapter: Adapter | None) -> tuple[FrameType, int]:
    """Of the stack's frames and the adapter's."""
    owners = {"rlconform", type(adapter).__module__, *(adapter.packages if adapter else ())}
    frames = _frames(error)
    return next((entry for entry in reversed(frames) if _package_of(entry[0]) in owners), frames[0])


def host_failure(error: BaseException) -> str:
    """Such as a full disk, however the stack has wrapped it. Empty if there was none."""
    texts = (f"{type(each).__name__}: {each}" for each in _chain(error, handled=True))
    return next((found[0] for found in map(HOST_FAILURE.search, texts) if found), "")


def _unwrapped(error: BaseException) -> BaseException:
    """What a stand-in declines is still its answer when the stack, or Hydra, has raised another error from it."""
    return next((each for each in _chain(error) if isinstance(each, Unsupported)), error)


def stack_raised(error: BaseException, adapter: Adapter | None) -> bool:
    """Whether it is the stack's answer to a request. A module that does not import has given none."""
    error = _unwrapped(error)
    if host_failure(error) or NO_KERNEL.search(str(error.__cause__ or error)):
        return False
    if isinstance(error, StackRaised):
        return True
    if adapter is None or isinstance(error, Unsupported | ImportError | SyntaxError):
        return False
    frame, _ = _innermost(error, adapter)
    return _package_of(frame) in adapter.packages and frame.f_code.co_name != "<module>"


def message_of(error: BaseException) -> str:
    return redacted(str(error)[:100_000])[:2000]


def located(error: BaseException, adapter: Adapter | None) -> str:
    """Its type, its message and its place."""
    if isinstance(error, StackRaised):
        error = error.__cause__ or error
    if isinstance(error, RankRaised):
        return "{type}: {message}".format(**error.args[0])
    text = f"{type(error).__name__}: {message_of(error)}"
    if not _frames(error):
        return text
    frame, line = _innermost(error, adapter)
    return f"{text} ({Path(frame.f_code.co_filename).name}:{line})"


@functools.cache
def _functions(file: str) -> list[tuple[str, range]]:
    """From the source, so that every release of Python gives the same names."""
    functions = functions_in(ast.parse("".join(linecache.getlines(file))))
    return [(name, range(function.lineno, (function.end_lineno or 0) + 1)) for name, function in functions]


def _place(frame: FrameType, line: int) -> str:
    depth = frame.f_globals["__name__"].count(".") + 1 + ("__path__" in frame.f_globals)
    return f"{'/'.join(Path(frame.f_code.co_filename).parts[-depth:])}:{line}"


def origin(error: BaseException, adapter: Adapter | None) -> dict[str, str]:
    """The `place` and the `function` where the stack first raised it, before any of its wrappers did.

    Of a project, also the `caller` from which it got there, or the `statement` with which it refused.
    """
    for each in reversed(list(_chain(error))):
        frames = [entry for entry in reversed(_frames(each)) if adapter and _package_of(entry[0]) in adapter.packages]
        if not (frames and adapter):
            continue
        (frame, line), own = frames[0], [entry for entry in frames if _package_of(entry[0]) != adapter.package]
        file, name = frame.f_code.co_filename, frame.f_code.co_name
        function = next((defined for defined, lines in _functions(file) if line in lines), name)
        found = {"place": _place(frame, line), "function": function}
        if own and own[0] != frames[0]:
            found["caller"] = _place(*own[0])
        elif own and (statement := REFUSES.match(linecache.getline(file, line))) and frames[0] == _frames(each)[-1]:
            found["statement"] = statement[1]
        return found
    return {"place": "", "function": ""}


def _is_deliberate(error: BaseException, line: str, adapter: Adapter | None) -> bool:
    """A library raises a `KeyError` and its like on purpose too, and for its caller that is a crash."""
    if not (statement := REFUSES.match(line)) or statement[1] == "assert":
        return bool(statement) and isinstance(error, AssertionError)
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    is_the_stacks = adapter is not None and _package_of(frame) in adapter.packages
    return is_the_stacks or not isinstance(error, LookupError | AttributeError | TypeError)


def raised(error: BaseException, adapter: Adapter | None) -> dict[str, Any]:
    """The stack's exception, for an answer. A bare `assert` says what is wrong only in its `line`."""
    error = (error.__cause__ or error) if isinstance(error, StackRaised) else error
    if isinstance(error, RankRaised):
        return error.args[0]
    *_, first = _chain(error)
    frames = traceback.extract_tb(first.__traceback__)
    line = frames[-1].line or "" if frames else ""
    about = {"line": "" if str(first) else line, "is_deliberate": _is_deliberate(first, line, adapter)}
    return {"type": type(error).__name__, "message": message_of(error), **about, **origin(error, adapter)}


@contextmanager
def raising_what_was_logged() -> Iterator[None]:
    """A stack may log each sample's exception, and later stop for want of samples. The first says more."""
    logged, handle = list[BaseException](), logging.Logger.handle

    def note(logger: logging.Logger, record: logging.LogRecord) -> None:
        if record.levelno >= logging.ERROR and record.exc_info and record.exc_info[1]:
            logged.append(record.exc_info[1])
        handle(logger, record)

    try:
        with tap(logging.Logger, handle=note):
            yield
    except Exception as error:
        if logged and raised(error, None)["is_deliberate"]:
            raise logged[0] from logged[0].__cause__
        raise


def blame(error: BaseException, adapter: Adapter | None) -> dict[str, Any]:
    """The answer to a request that ended in `error`."""
    if failure := host_failure(error):
        return {"error": f"the host failed, and not the stack: {failure}", "replace": True}
    if isinstance(error, WrongUsage):
        return {"error": str(error), "usage": True}
    if isinstance(error := _unwrapped(error), Unsupported):
        obstacle = {"obstacle": [error.raised, error.advice]} if isinstance(error, Obstructed) else {}
        return {"unsupported": str(error), "cause": error.cause, **obstacle}
    traceback.print_exception((error.__cause__ or error) if isinstance(error, StackRaised) else error)
    if stack_raised(error, adapter):
        return {"raised": raised(error, adapter)}
    if lacking := NO_KERNEL.search(str(error.__cause__ or error)):
        return {"unsupported": f"this torch has no {lacking[1]} for this device: update it", "cause": "environment"}
    if isinstance(error, ModuleNotFoundError):
        advice = "install it there, or name another interpreter with --python"
        return {"unsupported": f"{error} in {sys.executable}; {advice}", "cause": "environment"}
    if isinstance(error, ImportError):
        return {"unsupported": f"{OTHER_VERSIONS}: {located(error, adapter)}", "cause": "environment"}
    return {"error": located(error, adapter)}
