"""An operation on several ranks, or on a real engine: in more workers of the adapter, which meet through a file."""

import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

from rlconform.adapting.adapter import Adapter, StackRaised
from rlconform.adapting.blame import RankRaised
from rlconform.devices.accelerator import open_device
from rlconform.devices.machine import VISIBLE
from rlconform.protocol import WrongEnvironment
from rlconform.protocol.unsupported import BY_CAUSE
from rlconform.resources import PACKAGE
from rlconform.standins import USED
from rlconform.standins.probes import note_all

RELAYED = "relayed"  # In an adapter's cache: the devices of the first rank's results, and its precision.
IMPORTED: set[str] = set()  # The files that ranks have, since the worker's last answer.


def is_a_rank() -> bool:
    return "RLCONFORM_RANK" in os.environ


def variables_of(rank: int, count: int, store: Path) -> dict[str, str]:
    return {"RLCONFORM_RANK": str(rank), "RLCONFORM_WORLD_SIZE": str(count), "RLCONFORM_STORE": str(store)}


def _start(rank: int, count: int, device: str, store: Path) -> Any:
    """As under Ray, a rank sees only its own accelerator."""
    environment = {**os.environ, **variables_of(rank, count, store), "NCCL_SOCKET_IFNAME": "lo"}
    environment["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    if device in VISIBLE:
        environment[VISIBLE[device]] = os.environ.get(VISIBLE[device], "0,1,2,3").split(",")[rank].strip()
    command = [sys.executable, str(PACKAGE / "worker/main.py")]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, text=True)


def _dismiss(adapter: Adapter, slot: str) -> None:
    for worker in adapter.cache.pop(slot, ((), []))[1]:
        worker.kill()
        worker.wait()


def _ask(workers: list[Any], request: dict[str, Any]) -> dict[str, Any]:
    """The first worker's answer, or that of the first to fail."""
    for worker in workers:
        print(json.dumps({"id": 0, **request}), file=worker.stdin, flush=True)
    readers = ThreadPoolExecutor(len(workers))
    answers = [readers.submit(_answer_of, worker) for worker in workers]
    readers.shutdown(wait=False)
    answer = next((each for each in as_completed(answers) if "result" not in each.result()), answers[0]).result()
    for each in (each.result() for each in answers if each.done()):
        note_all(each.get("ran", ()))
        USED.update(each.get("stand_ins", ()))
        IMPORTED.update(each.get("modules", ()))
    return answer


def on_ranks(adapter: Adapter, op: str, args: dict[str, Any]) -> Any:
    """Have `args["ranks"]` workers perform `op` as one process group, and return the first one's result.

    With `args["engines"]`, they see those. On a CPU, one worker then imports them and forks the ranks of each request.
    """
    count, engines = args.get("ranks", 1), args.get("engines", [])
    if adapter.device != "cpu" and (visible := len(open_device(adapter.device))) < count:
        raise WrongEnvironment(f"{count} ranks need {count} {adapter.device} devices, and {visible} can be seen")
    forks = bool(engines) and adapter.device == "cpu"
    greeting = adapter.greeting | ({"engines": engines, "forks": forks} if engines else {})
    kind, answer = (engines, size := 1 if forks else count), {"result": None}
    slot = f"ranks on {engines}" if forks and args.get("apart") else "ranks"  # A sweep takes the engines in turn.
    if adapter.cache.get(slot, [None])[0] != kind:
        _dismiss(adapter, slot)
        store = Path(tempfile.mkdtemp(dir=Path.cwd()), "store")
        adapter.cache[slot] = kind, [_start(rank, size, adapter.device, store) for rank in range(size)]
        answer = _ask(adapter.cache[slot][1], {"op": "start", "args": greeting})
    if started := "result" in answer:
        answer = _ask(adapter.cache[slot][1], {"op": op, "args": args})
    # After a failure, another rank may be waiting in a collective. An engine leaves its state in a process.
    if not (forks and started and "id" in answer) and (engines or "result" not in answer):
        _dismiss(adapter, slot)
    _raise_unless_answered(answer)
    adapter.cache[RELAYED] = {key: answer[key] for key in ("devices", "precision")}
    return answer["result"]


def _answer_of(worker: Any) -> dict[str, Any]:
    return next((json.loads(line) for line in worker.stdout if line.startswith('{"id"')), {"error": "a rank died"})


def _raise_unless_answered(answer: dict[str, Any]) -> None:
    if "raised" in answer:
        raise StackRaised from RankRaised(answer["raised"])
    if "unsupported" in answer:
        raise BY_CAUSE[answer["cause"]](answer["unsupported"])
    if "error" in answer:
        raise RuntimeError(answer["error"])
