"""`--jobs`: several processes for one run, each with workers of its own.

The cases of one module of rules share many requests, and stay together. Such shares wait in a queue, from which this
process takes its own, and a thread for each helper takes that helper's.
"""

import multiprocessing
import os
import signal
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

import psutil

from rlconform.engine.plugin import Result
from rlconform.engine.selection import all_cases, load_rule_files
from rlconform.engine.session import Session, open_session
from rlconform.errors import NothingJudged, UsageError
from rlconform.testing.catalog import Case
from rlconform.testing.laws import LAWS
from rlconform.testing.options import Options

MEMORY_PER_JOB = 3e9  # With a real engine.
MOST_JOBS = 8  # Past that, a run waits for its largest share anyway.


def job_count(options: Options) -> int:
    """By default an accelerator is not shared, and a narrow run does not pay for a second start."""
    if options.jobs:
        return options.jobs
    if not (options.selects_all or options.engine) or options.device not in ("cpu", "sim"):
        return 1
    cores, memory = len(os.sched_getaffinity(0)), psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # A container may have less than its host.
        memory = min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return max(1, min(cores, int(memory / MEMORY_PER_JOB), MOST_JOBS))


def _shares(cases: Sequence[Case]) -> list[list[Case]]:
    """Those that take longest come first: the updates, and then the later areas."""
    shares: dict[str, list[Case]] = defaultdict(list)
    for case in reversed(cases):
        shares["law" if case.rule.id in LAWS else case.rule.check.__module__].insert(0, case)
    return sorted(shares.values(), key=lambda share: share[0].rule.area != "update")


def _taken_from(shares: SimpleQueue[list[Case]]) -> Iterator[list[Case]]:
    with suppress(Empty):
        while True:
            yield shares.get_nowait()


def _feed(helper: Connection, shares: SimpleQueue[list[Case]], results: SimpleQueue[Any]) -> None:
    """Until the shares run out or the helper is lost, which a result of None says."""
    with suppress(EOFError, OSError):
        helper.recv()  # It is ready.
        for share in _taken_from(shares):
            helper.send([case.id for case in share])
            for _ in share:
                results.put(helper.recv())
    results.put(None)


def run_shared(
    session: Session, cases: Sequence[Case], helpers: Sequence[Connection], on_result: Callable[[Result], None]
) -> None:
    """Run `cases` here and in the helpers. Whatever a helper takes and does not deliver is run here in the end."""
    waiting, working = {case.id: case for case in cases}, len(helpers)
    shares, results = SimpleQueue[list[Case]](), SimpleQueue[Any]()

    def deliver(result: Result) -> None:
        del waiting[result.entry["id"]]
        on_result(result)

    def collect(wait: bool) -> None:
        nonlocal working
        while waiting and working and (wait or not results.empty()):
            if message := results.get():
                session.client.modules |= message[1]
                deliver(message[0])
            else:
                working -= 1

    def deliver_and_collect(result: Result) -> None:
        deliver(result)
        collect(wait=False)

    for share in _shares(cases) if helpers else ():
        shares.put(share)
    for helper in helpers:
        threading.Thread(target=_feed, args=(helper, shares, results), daemon=True).start()
    for share in _taken_from(shares):
        session.run(share, on_result=deliver_and_collect)
    collect(wait=True)
    session.run(list(waiting.values()), on_result=on_result)


@contextmanager
def start_helpers(options: Options) -> Iterator[list[Connection]]:
    """They start their workers while the caller starts its own."""
    context, processes, connections = multiprocessing.get_context("spawn"), [], []
    try:
        for _ in range(job_count(options) - 1):
            ours, theirs = context.Pipe()
            processes.append(context.Process(target=_help, args=(options, theirs), daemon=True))
            processes[-1].start()
            theirs.close()
            connections.append(ours)
        yield connections
    finally:
        for process in processes:
            process.terminate()
        for process in processes:
            process.join(10)
            process.kill()


def _help(options: Options, connection: Connection) -> None:
    os.setsid()  # Ctrl-C reaches only the first process, which then ends this one.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    parent = multiprocessing.parent_process()
    assert parent

    def follow_parent() -> None:
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)

    sent: set[str] = set()

    def send(result: Result) -> None:
        try:
            connection.send((result, modules := session.modules - sent))
            sent.update(modules)
        except OSError:
            raise KeyboardInterrupt from None

    threading.Thread(target=follow_parent, daemon=True).start()
    with suppress(KeyboardInterrupt, NothingJudged, UsageError, EOFError, OSError):
        load_rule_files(options.rules)
        with open_session(options, start_oracles=False) as session:
            try:
                cases = {case.id: case for case in all_cases(session.scope)}
                connection.send("ready")
                while True:
                    session.run([cases[case_id] for case_id in connection.recv()], on_result=send)
            finally:
                signal.signal(signal.SIGTERM, signal.SIG_IGN)  # So that its scratch folder is removed.
