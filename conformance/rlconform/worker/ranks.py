"""An operation on two ranks: two more workers of the same adapter, which meet through a file."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from rlconform.backends.adapter import Adapter, StackRaised
from rlconform.protocol import NotAdapted
from rlconform.protocol.unsupported import BY_CAUSE


def on_two_ranks(adapter: Adapter, op: str, args: dict[str, Any]) -> Any:
    """Have two workers of this adapter perform `op` as one process group, and return the first one's result."""
    if adapter.device != "cpu":
        raise NotAdapted("several ranks are only run on the CPU")

    def start() -> list[Any]:
        store = Path(tempfile.mkdtemp(dir=Path.cwd()), "store")
        workers = []
        for rank in (0, 1):
            environment = {"RLCONFORM_RANK": str(rank), "RLCONFORM_WORLD_SIZE": "2", "RLCONFORM_STORE": str(store)}
            command = [sys.executable, str(Path(__file__).with_name("main.py"))]
            environment |= {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
            workers.append(
                subprocess.Popen(
                    command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=os.environ | environment, text=True
                )
            )
        ask(workers, {"op": "start", "args": adapter.greeting})
        return workers

    def ask(workers: list[Any], request: dict[str, Any]) -> dict[str, Any]:
        for worker in workers:
            print(json.dumps({"id": 0, **request}), file=worker.stdin, flush=True)
        answers = []
        for worker in workers:
            answers.append(
                next((json.loads(line) for line in worker.stdout if line.startswith('{"id"')), {"error": "a rank died"})
            )
            if "result" not in answers[-1]:
                for other in adapter.cache.pop("ranks", workers):  # One may be waiting in a collective.
                    other.kill()
                    other.wait()
                return answers[-1]
        return answers[0]

    answer = ask(adapter.once("ranks", start), {"op": op, "args": args})
    if "raised" in answer:
        raise StackRaised from type(answer["raised"]["type"], (Exception,), {})(answer["raised"]["message"])
    if "unsupported" in answer:
        raise BY_CAUSE[answer["cause"]](answer["unsupported"])
    if "error" in answer:
        raise RuntimeError(answer["error"])
    return answer["result"]
