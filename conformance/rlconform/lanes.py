"""Two cores for one run."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any

from rlconform.catalog import Case, all_cases, select_cases
from rlconform.errors import NothingJudged, UsageError
from rlconform.options import Options
from rlconform.runner import Session, open_session

SECOND_LANE = ("config", "wiring", "family", "run", "recipe")  # About half of either tier's time.


class Lane:
    """A second process with workers of its own, which takes `SECOND_LANE` when a run has other areas too."""

    def __init__(self, connection: Connection | None, ids: frozenset[str] | None = None) -> None:
        self.connection, self.ids = connection, ids

    def run_beside(self, session: Session, cases: Sequence[Case], record: Callable[[dict[str, Any]], None]) -> None:
        """Run `cases`, sharing them with the other lane. Whatever that does not deliver is run here."""
        theirs = {case.id: case for case in cases if self.connection and _takes(case, self.ids)}

        def collect(timeout: float | None) -> None:
            with suppress(EOFError, OSError):
                while theirs and self.connection and self.connection.poll(timeout):
                    entry = self.connection.recv()
                    theirs.pop(entry["id"])
                    record(entry)

        def record_both(entry: dict[str, Any]) -> None:
            record(entry)
            collect(0)

        session.run([case for case in cases if case.id not in theirs], record_both)
        collect(None)
        session.run(list(theirs.values()), record)


def _takes(case: Case, ids: frozenset[str] | None) -> bool:
    return case.rule.area in SECOND_LANE and (ids is None or case.id in ids)


def _run_second_lane(options: Options, ids: frozenset[str] | None, connection: Connection) -> None:
    with suppress(KeyboardInterrupt, NothingJudged, UsageError, BrokenPipeError), open_session(options) as session:

        def send(entry: dict[str, Any]) -> None:
            try:
                connection.send(entry)
            except OSError:  # The first lane is gone.
                raise KeyboardInterrupt from None

        cases = select_cases(session.scope) if ids is None else all_cases(session.scope)
        session.run([case for case in cases if _takes(case, ids)], send)


@contextmanager
def second_lane(options: Options, ids: frozenset[str] | None = None) -> Iterator[Lane]:
    """For the cases that `options` select, or those with `ids`.

    One accelerator is not shared, and a narrow run would spend more on a second start than it saves.
    """
    if not options.selects_all or options.device not in ("cpu", "sim") or (os.cpu_count() or 1) < 2:
        yield Lane(None)
        return
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_second_lane_main, args=(options, ids, sender))
    process.start()
    sender.close()
    try:
        yield Lane(receiver, ids)
    finally:
        receiver.close()
        process.join(2)
        process.terminate()
        process.join()


def _second_lane_main(options: Options, ids: frozenset[str] | None, connection: Connection) -> None:
    os.setsid()  # Ctrl-C reaches only the first lane, which then ends this one once.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    parent = multiprocessing.parent_process()
    assert parent

    def follow_parent() -> None:
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=follow_parent, daemon=True).start()
    _run_second_lane(options, ids, connection)
