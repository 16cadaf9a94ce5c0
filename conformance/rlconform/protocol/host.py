"""What both sides know of the host: its failures, which say nothing of a stack, and where a fork server listens."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# By their text, since libraries wrap them in types of their own. A case that fills the disk says `(simulated)`.
HOST_FAILURE = re.compile(
    r"No space left on device(?! \(simulated\))|Disk quota exceeded|File too large|Not enough disk space"
    r"|Out of diskspace|Input/output error|Stale file handle|PytorchStreamWriter failed|Too many open files"
    r"|can't start new thread|Cannot allocate memory|can't allocate memory|\w*MemoryError"
    r"|(CUDA|NPU)( error:)? out of memory|uncorrectable ECC error"
)
LEAST_FREE_BYTES = 4_000_000  # A case may write this much, and a failed write may have been cleaned up.


def is_full(folder: Path) -> bool:
    """Some file systems give no size."""
    usage = shutil.disk_usage(folder)
    return usage.total > 0 and usage.free < LEAST_FREE_BYTES


@contextmanager
def fork_address(folder: Path) -> Iterator[str]:
    """Of the socket in that folder, whose own path may be longer than an address can be."""
    descriptor = os.open(folder, os.O_PATH)
    try:
        yield f"/proc/self/fd/{descriptor}/forks"
    finally:
        os.close(descriptor)
