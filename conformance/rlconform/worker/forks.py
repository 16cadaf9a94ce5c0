"""A request in forks of this worker, one for each rank. An engine is imported once, and keeps nothing of a request."""

import json
import multiprocessing.connection
import os
import signal
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from rlconform.adapting.ranks import variables_of
from rlconform.standins.probes import write_calls_to


def in_forks(count: int, answer: Callable[[], str]) -> dict[str, Any]:
    """The first rank's answer, or that of the first to fail. Whatever a rank has started ends with it."""
    folder, ranks, answers = Path(tempfile.mkdtemp(dir=Path.cwd())), {}, dict[int, Any]()
    try:
        for rank in range(count):
            ours, theirs = multiprocessing.Pipe(duplex=False)
            if not (process := os.fork()):
                _be_a_rank(variables_of(rank, count, folder / "store"), folder / "ran", answer, theirs)
            os.setpgid(process, process)
            theirs.close()
            ranks[ours] = rank, process
        while len(answers) < count and all("result" in each for each in answers.values()):
            waiting = [pipe for pipe, (rank, _) in ranks.items() if rank not in answers]
            pipe: Any = multiprocessing.connection.wait(waiting)[0]
            answers[ranks[pipe][0]] = _answer_from(pipe)
    finally:
        for _, process in ranks.values():
            with suppress(ProcessLookupError):
                os.killpg(process, signal.SIGKILL)
            os.waitpid(process, 0)
    chosen = next((each for each in answers.values() if "result" not in each), None) or answers[0]
    stand_ins = {name for each in answers.values() for name in each.get("stand_ins", ())}
    return chosen | {"ran": sorted(set((folder / "ran").read_text().splitlines())), "stand_ins": sorted(stand_ins)}


def _be_a_rank(variables: dict[str, str], calls: Path, answer: Callable[[], str], pipe: Any) -> None:
    """It stays until all have answered, since the others may still need its sockets."""
    try:
        os.environ.update(variables | {name.removeprefix("RLCONFORM_"): value for name, value in variables.items()})
        os.register_at_fork(after_in_child=pipe.close)  # Or its end would go unnoticed while an engine lives.
        write_calls_to(calls)
        pipe.send_bytes(answer().encode())
        while True:
            signal.pause()
    finally:
        os._exit(1)


def _answer_from(pipe: Any) -> dict[str, Any]:
    try:
        return json.loads(pipe.recv_bytes())
    except EOFError:
        return {"error": "a rank died"}
