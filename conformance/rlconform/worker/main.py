"""The worker: JSON lines on standard input and output, under the backend's interpreter, with no other requirement."""

import importlib.util
import json
import os
import sys
from pathlib import Path
from typing import IO


def import_own_package() -> None:
    """Make `rlconform` importable, and nothing else that is installed beside it."""
    here = Path(__file__).parent
    # As a script, this folder comes first on the path, and its modules could hide the stack's.
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != here.resolve()]
    spec = importlib.util.spec_from_file_location("rlconform", here.parent / "__init__.py")
    assert spec
    assert spec.loader
    sys.modules["rlconform"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["rlconform"])


def claim_streams() -> tuple[IO[bytes], IO[bytes]]:
    """Keep descriptors 0 and 1 for the protocol. Prints, native ones too, go to the log, and a prompt reads nothing."""
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    return requests, answers


def serve() -> None:
    requests, answers = claim_streams()
    import_own_package()
    from rlconform.worker.dispatch import Dispatcher

    dispatcher = Dispatcher()
    while line := requests.readline():
        answer = dispatcher.answer(json.loads(line))
        for stream in (sys.__stdout__, sys.__stderr__):
            if stream and not stream.closed:
                stream.flush()
        answers.write(b"\n" + answer.encode() + b"\n")
        answers.flush()
        if dispatcher.fork_server and dispatcher.fork_server.serve():
            requests, answers = claim_streams()
    os._exit(0)  # Whatever threads the stack has left.


if __name__ == "__main__":
    serve()
