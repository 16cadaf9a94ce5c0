"""Whose fault an exception is."""

import sys
import traceback
from pathlib import Path
from types import FrameType
from typing import Any

from rlconform.backends.adapter import Adapter, StackRaised
from rlconform.protocol import Unsupported

OTHER_VERSIONS = "install the versions of its libraries that the stack was written for"


def _frames(error: BaseException) -> list[tuple[FrameType, int]]:
    """A module with `PASSES_BLAME` stands in for hardware or for Python itself, and raises on behalf of its caller."""
    entries = traceback.walk_tb(error.__traceback__)
    return [(frame, line) for frame, line in entries if not frame.f_globals.get("PASSES_BLAME")]


def _package_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "").partition(".")[0]


def _innermost(error: BaseException, adapter: Adapter | None) -> tuple[FrameType, int]:
    """Of the stack's frames and the adapter's."""
    owners = {"rlconform", type(adapter).__module__, adapter.package if adapter else ""}
    frames = _frames(error)
    return next((entry for entry in reversed(frames) if _package_of(entry[0]) in owners), frames[0])


def stack_raised(error: BaseException, adapter: Adapter | None) -> bool:
    """Whether it is the stack's answer to a request. A module that does not import has given none."""
    if isinstance(error, StackRaised):
        return True
    if adapter is None or isinstance(error, Unsupported | ImportError | SyntaxError):
        return False
    frame, _ = _innermost(error, adapter)
    return _package_of(frame) == adapter.package and frame.f_code.co_name != "<module>"


def located(error: BaseException, adapter: Adapter | None) -> str:
    """Its type, its message and its place."""
    if isinstance(error, StackRaised):
        error = error.__cause__ or error
    text = f"{type(error).__name__}: {str(error)[:2000]}"
    if not _frames(error):  # It comes from another rank.
        return text
    frame, line = _innermost(error, adapter)
    return f"{text} ({Path(frame.f_code.co_filename).name}:{line})"


def _raising_line(error: BaseException) -> str:
    """A bare `assert` says what is wrong only there."""
    while error.__cause__:
        error = error.__cause__
    frames = traceback.extract_tb(error.__traceback__)
    return frames[-1].line or "" if frames and not str(error) else ""


def place_in_the_stack(error: BaseException, adapter: Adapter | None) -> str:
    for frame, line in reversed(_frames(error)):
        if adapter and _package_of(frame) == adapter.package:
            depth = frame.f_globals["__name__"].count(".") + 1 + ("__path__" in frame.f_globals)
            return f"{'/'.join(Path(frame.f_code.co_filename).parts[-depth:])}:{line}"
    return ""


def blame(error: BaseException, adapter: Adapter | None) -> dict[str, Any]:
    """The answer to a request that ended in `error`."""
    if isinstance(error, Unsupported):
        return {"unsupported": str(error), "cause": error.cause}
    cause = (error.__cause__ or error) if isinstance(error, StackRaised) else error
    traceback.print_exception(cause)
    if stack_raised(error, adapter):
        where = {"line": _raising_line(cause), "place": place_in_the_stack(cause, adapter)}
        return {"raised": {"type": type(cause).__name__, "message": str(cause)[:2000], **where}}
    if isinstance(error, ModuleNotFoundError):
        advice = "install it there, or name another interpreter with --python"
        return {"unsupported": f"{error} in {sys.executable}; {advice}", "cause": "environment"}
    if isinstance(error, ImportError):
        return {"unsupported": f"{OTHER_VERSIONS}: {located(error, adapter)}", "cause": "environment"}
    return {"error": located(error, adapter)}
