"""An operation on two ranks: two more workers of the same adapter, which meet through a file."""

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
from rlconform.standins.probes import RAN

RELAYED = "relayed"  # In an adapter's cache: the devices of the first rank's results, and its precision.


def _environment_of(rank: int, device: str, store: Path) -> dict[str, str]:
    """As under Ray, a rank sees only its own accelerator."""
    environment = {"RLCONFORM_RANK": str(rank), "RLCONFORM_WORLD_SIZE": "2", "RLCONFORM_STORE": str(store)}
    environment |= {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "NCCL_SOCKET_IFNAME": "lo"}
    if device in VISIBLE:
        environment[VISIBLE[device]] = os.environ.get(VISIBLE[device], "0,1").split(",")[rank].strip()
    return {**os.environ, **environment}


def on_two_ranks(adapter: Adapter, op: str, args: dict[str, Any]) -> Any:
    """Have two workers of this adapter perform `op` as one process group, and return the first one's result."""
    if adapter.device != "cpu" and len(open_device(adapter.device)) < 2:
        raise WrongEnvironment(f"two ranks need two {adapter.device} devices, and one is visible")

    def start() -> list[Any]:
        store = Path(tempfile.mkdtemp(dir=Path.cwd()), "store")
        command = [sys.executable, str(PACKAGE / "worker/main.py")]
        environments = [_environment_of(rank, adapter.device, store) for rank in (0, 1)]
        workers = [
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, text=True)
            for environment in environments
        ]
        _raise_unless_answered(ask(workers, {"op": "start", "args": adapter.greeting}))
        return workers

    def ask(workers: list[Any], request: dict[str, Any]) -> dict[str, Any]:
        for worker in workers:
            print(json.dumps({"id": 0, **request}), file=worker.stdin, flush=True)
        with ThreadPoolExecutor(len(workers)) as readers:
            answers = [readers.submit(_answer_of, worker) for worker in workers]
            for answer in as_completed(answers):
                if "result" not in answer.result():
                    for other in adapter.cache.pop("ranks", workers):  # One may be waiting in a collective.
                        other.kill()
                        other.wait()
                    return answer.result()
        return answers[0].result()

    answer = ask(adapter.once("ranks", start), {"op": op, "args": args})
    RAN.update(answer.get("ran", ()))
    USED.update(answer.get("stand_ins", ()))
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
