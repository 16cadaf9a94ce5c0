"""Errors that the user can fix. The commands print them without a traceback."""

import logging
import os
import re
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

from rlref.secrets import redacted

# Libraries wrap these in types of their own.
EXHAUSTED = {
    r"No space left on device|Disk quota exceeded|File too large": "the disk is full. Make room, and run it again",
    r"MemoryError|out of memory|can(not|'t) allocate|bad_alloc": "out of memory. Lower the micro-batch or max_num_seqs",
}


class UsageError(ValueError):
    """Bad input. The message names the file, row or key, and the fix."""


class ConfigError(UsageError):
    """A bad value under `key`. Each enclosing section adds its own name on the way out."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(key, problem)
        self.key, self.problem = key, problem

    def __str__(self) -> str:
        return f"{self.key}: {self.problem}"

    def within(self, section: str) -> "ConfigError":
        return ConfigError(f"{section}.{self.key}" if section else self.key, self.problem)


def suggest(wrong: object, valid: Iterable[str], list_all: bool = True) -> str:
    """A sentence that offers the valid name nearest to `wrong`, or all of them if none is near."""
    names = sorted(valid)
    # Among equally good matches, as `k1` to `k3` are for `k4`, the cutoff must still let one through.
    nearest = get_close_matches(str(wrong), names, n=1, cutoff=0.5)
    if nearest:
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {', '.join(names)}." if list_all else "Add --cfg job to list the keys."


def first_line(error: BaseException) -> str:
    """The start of a library's message, for quoting in one of ours."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0]


def printable(text: str) -> str:
    """Without secrets, and with control characters spelled out: a file's text must not drive the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], redacted(text))


def show_logs() -> None:
    logging.basicConfig(format="%(levelname)s: %(message)s")
    logging.getLogger("rlref").setLevel(logging.INFO)


@contextmanager
def plain_errors() -> Iterator[None]:
    """Around a command: what the user can fix ends it with one message."""
    show_logs()
    try:
        yield
    except Exception as error:
        if isinstance(error, UsageError):
            sys.exit(f"error: {printable(str(error))}")
        for pattern, message in EXHAUSTED.items():
            if re.search(pattern, f"{type(error).__name__}: {error}"):
                sys.exit(f"error: {message} ({printable(first_line(error))}). Earlier checkpoints are whole.")
        sys.exit(printable(f"error: {error}" if isinstance(error, OSError) else traceback.format_exc()))
    except KeyboardInterrupt:
        sys.stdout.flush()
        os._exit(130)  # Python would wait for the threads of a tool that hangs.
