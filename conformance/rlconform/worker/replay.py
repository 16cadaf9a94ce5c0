"""`replay.py REQUESTS.json`: perform a case's requests in the foreground, stopping in pdb as each enters the stack."""

import json
import sys
import traceback
from pathlib import Path
from typing import Any


def debugged(dispatcher: Any, request: dict[str, Any]) -> Any:
    import pdb

    debugger = pdb.Pdb()

    def watch(frame: Any, event: str, argument: Any) -> Any:
        inside = frame.f_globals.get("__name__", "").partition(".")[0] in dispatcher.adapter.packages
        importing = any(entry.name == "<module>" for entry in traceback.extract_stack(frame)[1:]) if inside else True
        if not importing:
            debugger.set_trace(frame)
            return debugger.trace_dispatch
        return None

    if not dispatcher.adapter.package:
        return debugger.runcall(dispatcher.perform, request["op"], request["args"])
    sys.settrace(watch)
    try:
        return dispatcher.perform(request["op"], request["args"])
    finally:
        sys.settrace(None)


def main() -> None:
    from main import import_own_package  # type: ignore[import-not-found]

    import_own_package()
    import bdb
    import pdb

    from rlconform.worker.dispatch import Dispatcher

    start, *requests = json.loads(Path(sys.argv[1]).read_bytes())
    dispatcher = Dispatcher()
    dispatcher.perform(start["op"], start["args"])
    for request in requests:
        print(f"request: {json.dumps(request)[:2000]}\n`b FILE:LINE` sets a breakpoint, `c` goes on, and `q` quits.")
        try:
            print(f"result: {ascii(debugged(dispatcher, request))[:4000]}")
        except bdb.BdbQuit:
            return
        except Exception:
            traceback.print_exc()
            pdb.post_mortem()


if __name__ == "__main__":
    main()
