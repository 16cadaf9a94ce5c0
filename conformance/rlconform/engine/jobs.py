"""`--jobs`: several processes for one run, each with workers of its own.

The cases of one module of rules share many requests, and stay together, but for those that need the oracles. Each such
share is a file in a folder, and belongs to the process that manages to delete it.
"""

import inspect
import json
import multiprocessing
import os
import signal
import tempfile
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path

import psutil

from rlconform.engine.selection import all_cases, load_rule_files
from rlconform.engine.session import Session, open_session
from rlconform.errors import NothingJudged, UsageError
from rlconform.reports.report import Entry
from rlconform.testing.catalog import Case
from rlconform.testing.options import Options

MEMORY_PER_JOB = 2.5e9
MOST_JOBS = 8  # Past that, a run waits for its largest share anyway.


def job_count(options: Options) -> int:
    """By default an accelerator is not shared, and a narrow run does not pay for a second start."""
    if options.jobs:
        return options.jobs
    if not options.selects_all or options.device not in ("cpu", "sim"):
        return 1
    cores, memory = len(os.sched_getaffinity(0)), psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # A container may have less than its host.
        memory = min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return max(1, min(cores, int(memory / MEMORY_PER_JOB), MOST_JOBS))


def _asks_an_oracle(case: Case) -> bool:
    return "oracle" in inspect.signature(case.rule.check).parameters


def _shares(cases: Sequence[Case]) -> list[list[Case]]:
    shares = defaultdict(list)
    for case in cases:
        shares[case.rule.check.__module__, _asks_an_oracle(case)].append(case)
    return list(shares.values())


def _name_of(number: int, share: list[Case]) -> str:
    """Shares that need the oracles come first. Helpers begin at the other end, and so may never have to start them."""
    if share[0].rule.area == "update":  # These take longest by far, and must not be left for the end.
        return f"0-{9999 - len(share)}-{number}"
    return f"1-{9999 - number}" if _asks_an_oracle(share[0]) else f"2-{number:04}"  # The later areas take longer.


def _claimed(folder: Path, helper: bool) -> Iterator[list[str]]:
    for file in sorted(folder.iterdir(), reverse=helper):
        try:
            ids = json.loads(file.read_bytes())
            file.unlink()
        except FileNotFoundError:
            continue
        yield ids


class Jobs:
    def __init__(self, helpers: list[Connection], folder: Path) -> None:
        self.helpers, self.folder = helpers, folder

    def run(self, session: Session, cases: Sequence[Case], record: Callable[[Entry], None]) -> None:
        """Run `cases` here and in the helpers. Whatever a helper takes and does not deliver is run here in the end."""
        waiting = {case.id: case for case in cases}

        def collect(timeout: float | None) -> None:
            while waiting and self.helpers and (ready := wait(self.helpers, timeout)):
                for helper in [helper for helper in self.helpers if helper in ready]:
                    try:
                        entry, modules = helper.recv()
                    except (EOFError, OSError):
                        self.helpers.remove(helper)
                    else:
                        session.client.modules |= modules
                        del waiting[entry["id"]]
                        record(entry)

        def record_own(entry: Entry) -> None:
            del waiting[entry["id"]]
            record(entry)
            collect(0)

        if self.helpers:
            for number, share in enumerate(_shares(cases)):
                (self.folder / _name_of(number, share)).write_text(json.dumps([case.id for case in share]))
            for helper in self.helpers:
                with suppress(OSError):
                    helper.send("start")
            for ids in _claimed(self.folder, helper=False):
                session.run([waiting[case_id] for case_id in ids], record_own)
            collect(None)
        session.run(list(waiting.values()), record)


@contextmanager
def start_jobs(options: Options) -> Iterator[Jobs]:
    """The helpers start their workers while the caller starts its own."""
    context, processes, connections = multiprocessing.get_context("spawn"), [], []
    with tempfile.TemporaryDirectory(prefix="rlconform-") as folder:
        try:
            for _ in range(job_count(options) - 1):
                ours, theirs = context.Pipe()
                processes.append(context.Process(target=_help, args=(options, Path(folder), theirs), daemon=True))
                processes[-1].start()
                theirs.close()
                connections.append(ours)
            yield Jobs(connections, Path(folder))
        finally:
            for process in processes:
                process.terminate()
            for process in processes:
                process.join(10)
                process.kill()


def _help(options: Options, folder: Path, connection: Connection) -> None:
    os.setsid()  # Ctrl-C reaches only the first process, which then ends this one.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    parent = multiprocessing.parent_process()
    assert parent

    def follow_parent() -> None:
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)

    sent: set[str] = set()

    def send(entry: Entry) -> None:
        try:
            connection.send((entry, modules := session.modules - sent))
            sent.update(modules)
        except OSError:
            raise KeyboardInterrupt from None

    threading.Thread(target=follow_parent, daemon=True).start()
    with suppress(KeyboardInterrupt, NothingJudged, UsageError, EOFError, OSError):
        load_rule_files(options.rules)
        with open_session(options, start_oracles=False) as session:
            try:
                cases = {case.id: case for case in all_cases(session.scope)}
                connection.recv()
                for ids in _claimed(folder, helper=True):
                    session.run([cases[case_id] for case_id in ids], send)
            finally:
                signal.signal(signal.SIGTERM, signal.SIG_IGN)  # So that its scratch folder is removed.
