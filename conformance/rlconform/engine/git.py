"""git, and any other tool whose failure a user is told in its own words."""

import os
from pathlib import Path

from rlconform.protocol.host import HOST_FAILURE
from rlconform.supervisor import run_supervised


class ToolFailed(Exception):
    """With what the tool said."""


def output_of(*command: str | Path, **variables: str) -> str:
    done = run_supervised(command, os.environ | variables | {"LC_ALL": "C.UTF-8"})
    if full := done.returncode and HOST_FAILURE.search(done.stderr):
        raise OSError(full[0])
    if done.returncode:
        raise ToolFailed(" ".join(" ".join(done.stderr.strip().splitlines()[-4:]).split()))
    return done.stdout.strip()


def git(repository: str | Path, *words: str, **variables: str) -> str:
    return output_of("git", "-C", repository, *words, **variables)


def git_if_possible(repository: str | Path, *words: str) -> str:
    try:
        return git(repository, *words)
    except ToolFailed:
        return ""
