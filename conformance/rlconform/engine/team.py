"""`--jobs`: several processes for one run, each with workers of its own that are forks of the first's.

The cases of one module of rules share many requests, and stay together. This process takes such shares, and so does a
thread for each helper. A case whose earlier result still holds is not run.
"""

import multiprocessing
import os
import signal
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from rlconform.engine.memory import Memory
from rlconform.engine.plugin import Result
from rlconform.engine.selection import all_cases, generated_case, load_rule_files
from rlconform.engine.session import Session, open_session
from rlconform.errors import NothingJudged, UsageError
from rlconform.testing.catalog import Case
from rlconform.testing.laws import LAWS
from rlconform.testing.options import Options

MEMORY_PER_JOB = 3e9  # With a real engine.
MOST_JOBS = 8  # Past that, a run waits for its largest share anyway.


def job_count(options: Options) -> int:
    """By default an accelerator is not shared, and a narrow run does not pay for a second process."""
    if options.jobs:
        return options.jobs
    if not (options.selects_all or options.engine or options.sweeps) or options.device not in ("cpu", "sim"):
        return 1
    cores, memory = len(os.sched_getaffinity(0)), psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # A container may have less than its host.
        memory = min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return max(1, min(cores, int(memory / MEMORY_PER_JOB), MOST_JOBS))


def _shares(cases: Sequence[Case]) -> list[list[Case]]:
    """Those that take longest come first: the updates, and then the later areas."""
    shares: dict[str, list[Case]] = defaultdict(list)
    for case in reversed(cases):
        module = "law" if case.rule.id in LAWS else case.rule.check.__module__
        shares[case.id if case.tier == "sweep" else module].insert(0, case)
    return sorted(shares.values(), key=lambda share: share[0].rule.area != "update")


def _results_from(helper: Connection, share: list[Case]) -> Iterator[tuple[Result, set[str]]]:
    """With the modules that each imported. They end early if the helper is lost."""
    with suppress(OSError, EOFError):
        helper.send([case.id for case in share])
        yield from (helper.recv() for _ in share)


class Team:
    def __init__(self, session: Session, helpers: Sequence[Connection] = (), memory: Memory | None = None) -> None:
        self.session, self.memory, self._helpers = session, memory, list(helpers)
        self._called = False

    def run(self, cases: Sequence[Case], on_result: Callable[[Result], None]) -> None:
        kept = {case.id: result for case in cases if self.memory and (result := self.memory.of(case))}
        for result in kept.values():
            on_result(result)
        if left := [case for case in cases if case.id not in kept]:
            shares = _shares(left) if self._helpers else [left]
            self.work(lambda: shares.pop(0) if shares else [], on_result)

    def work(self, take: Callable[[], list[Case]], on_result: Callable[[Result], object]) -> None:
        """Until `take` has no case, and none is running. The two are never called at the same time."""
        turn, running, dropped, is_over = threading.Condition(), dict[str, Case](), list[Case](), False
        errors = list[Exception]()  # Of `take` or `on_result`, on another thread.

        def shares(is_ours: bool) -> Iterator[list[Case]]:
            while True:
                with turn:
                    share = [dropped.pop() for _ in dropped[:]] if is_ours else []
                    if is_over or not ((share := share or take()) or running):
                        return
                    running.update({case.id: case for case in share})
                    if not share:
                        turn.wait()
                yield from [share] if share else []

        def deliver(result: Result) -> None:
            with turn:
                case = running.pop(result.entry["id"])
                if not is_over:
                    if self.memory:
                        self.memory.keep(case, result)
                    on_result(result)
                turn.notify_all()

        def feed(helper: Connection) -> None:
            """Whatever a helper takes and does not deliver is run here."""
            try:
                for share in shares(is_ours=False):
                    for result, modules in _results_from(helper, share):
                        with turn:
                            self.session.client.modules |= modules
                        deliver(result)
                    with turn:
                        if left := [running.pop(case.id) for case in reversed(share) if case.id in running]:
                            self._helpers.remove(helper)
                            dropped.extend(left)
                            turn.notify_all()
                            return
            except Exception as error:
                errors.append(error)
                end()

        def end() -> None:
            nonlocal is_over
            with turn:
                is_over = True
                turn.notify_all()

        self._call_the_helpers()
        for helper in self._helpers[:]:
            threading.Thread(target=feed, args=(helper,), daemon=True).start()
        try:
            for share in shares(is_ours=True):
                self.session.run(share, on_result=deliver)
        finally:
            end()
        if errors:
            raise errors[0]

    def _call_the_helpers(self) -> None:
        if self._helpers and not self._called:
            self._called = True
            with suppress(NothingJudged):  # The cases that need an oracle say so.
                self.session.oracle_client.become_a_fork_server()
            servers = self.session.client.server, self.session.oracle_client.server
            for helper in self._helpers:
                with suppress(OSError):
                    helper.send(servers)


@contextmanager
def open_team(options: Options) -> Iterator[Team]:
    """The helpers import the rules while the first worker imports the stack. All results are kept in the end."""
    since = time.time()
    with _start_helpers(options) as helpers, open_session(options) as session:
        description = session.client.describe()
        session.client.become_a_fork_server(for_jobs=options.sweeps)
        memory = Memory(options, description, since)
        memory.recall(description)
        memory.note_lasting(session.client.ran_at_start)
        try:
            yield Team(session, helpers, memory)
        finally:
            memory.save(session.modules)


@contextmanager
def _start_helpers(options: Options) -> Iterator[list[Connection]]:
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
        with open_session(options, start_oracles=False, servers=connection.recv()) as session:
            try:
                cases = {case.id: case for case in all_cases(session.scope)}
                while True:
                    session.run([cases.get(id) or generated_case(id) for id in connection.recv()], on_result=send)
            finally:
                signal.signal(signal.SIGTERM, signal.SIG_IGN)  # So that its scratch folder is removed.
