"""The suite's side of the protocol: a worker that is started, asked, and replaced when it is lost."""

import json
import os
import shutil
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from rlconform import protocol
from rlconform.engine.process import WorkerLost, WorkerProcess
from rlconform.errors import BackendError, NothingJudged, UsageError
from rlconform.protocol.offers import Description
from rlconform.protocol.secrets import redacted
from rlconform.protocol.shapes import Malformed, checked
from rlconform.resources import PACKAGE
from rlconform.testing.options import Options

START_TIMEOUT = 120  # At least: a cold import of torch from a network disk is slow.
LOSSES_PER_KIND = 3  # After this many lost workers in a row, requests of the same kind are no longer sent.
LOSSES_PER_RUN = 25
COMPILING = 5  # Times the timeout: kernels are compiled and tuned at their first call.

WORKER_ENVIRONMENT = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "OMP_NUM_THREADS": "1",  # The models are tiny, and one thread sums in one order.
    "PYTHONHASHSEED": "0",
    "PYTHONUNBUFFERED": "1",
    "RAY_ENABLE_AUTO_CONNECT": "0",
    "WANDB_MODE": "disabled",
}


def worker_command(options: Options) -> list[str]:
    # The symlink is kept: resolving it would leave the virtual environment.
    return [str(Path(shutil.which(options.python) or options.python).absolute()), str(PACKAGE / "worker/main.py")]


def worker_environment(folder: Path) -> dict[str, str]:
    """The caller's, with caches inside `folder`. Stacks have had code that behaves differently under pytest."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    if path := environment.get("PYTHONPATH"):  # The worker has another working directory.
        environment["PYTHONPATH"] = os.pathsep.join(str(Path(entry).absolute()) for entry in path.split(os.pathsep))
    caches = {"HF_MODULES_CACHE": str(folder / "modules"), "HF_DATASETS_CACHE": str(folder / "datasets")}
    caches["VLLM_CACHE_ROOT"] = str(folder / "vllm")
    caches["TMPDIR"] = str(folder)  # verl leaves a lock there for each checkpoint.
    return environment | WORKER_ENVIRONMENT | caches


class ForkServer(NamedTuple):
    """A worker that has imported the stack, and from which others are forked."""

    folder: Path
    description: Description


class Client:
    """One worker, replaced when it is lost."""

    def __init__(self, options: Options, folder: Path) -> None:
        self.options, self.folder = options, folder
        self._worker: WorkerProcess | None = None
        self.server: ForkServer | None = None
        self._own_server: WorkerProcess | None = None
        self._description: Description | None = None
        self._number = 0
        self._losses: Counter[str] = Counter()
        self._total_losses = 0
        self._answers: dict[str, str] = {}
        self.ran_at_start: set[str] = set()  # The stack's functions, with their marks.
        self.modules: set[str] = set()  # The files that its workers have imported.

    def greeting(self) -> dict[str, Any]:
        return {"protocol": protocol.VERSION}

    def command(self) -> list[str]:
        return worker_command(self.options)

    def environment(self) -> dict[str, str]:
        return worker_environment(self.folder)

    def launch(self) -> WorkerProcess:
        """Start the worker if none runs, without waiting for it."""
        if self._worker is None and self.server:
            self._worker = WorkerProcess(self.server.folder, self.environment(), self.folder)
            self._description = self.server.description
        elif self._worker is None:
            self._worker = WorkerProcess(self.command(), self.environment(), self.folder)
            self._worker.send({"id": 0, "op": "start", "args": self.greeting()})
            self._description = None
        return self._worker

    def describe(self) -> Description:
        """Wait until the worker has started, and return what it says of itself."""
        worker = self.launch()
        if self._description is None:
            try:
                answer = worker.receive(0, max(self.options.timeout, START_TIMEOUT))
            except WorkerLost as loss:
                answer = {"error": f"{loss}{_last_words(worker.output())}"}
            if "result" not in answer:
                self.dismiss_the_worker()
                if "usage" in answer:
                    flag = "" if answer["error"].startswith("--") else f"--backend {self.options.backend}: "
                    raise UsageError(f"{flag}{answer['error']}.")
                raise NothingJudged(answer.get("error") or answer.get("unsupported") or answer["raised"]["message"])
            worker.output()
            self.ran_at_start.update(answer.get("ran", ()))
            self._note(answer.get("modules", ()))
            try:
                self._description = checked(answer["result"], Description, "describe")
                self._description.setdefault("stand_ins", []).extend(answer.get("stand_ins", ()))
            except Malformed as problem:
                self.dismiss_the_worker()
                raise NothingJudged(f"the adapter's answer is malformed: {problem}") from None
        return self._description

    def become_a_fork_server(self, for_jobs: bool = False) -> None:
        """If its worker can. Its later workers are forks of that, as are those of a client that gets its `server`."""
        description = self.describe()
        answer = self._send("serve_forks", {"for_jobs": for_jobs}, 1)[0] if self.options.device == "cpu" else {}
        self.ran_at_start.update(answer.get("ran", ()))
        if answer.get("result"):
            self.server, self._own_server, self._worker = ForkServer(self.folder, description), self._worker, None

    def _note(self, modules: Iterable[str]) -> None:
        """Those in the run's scratch folder are the cases' own, and end with it."""
        self.modules.update(file for file in modules if not file.startswith(f"{self.folder.parent}{os.sep}"))

    def dismiss_the_worker(self) -> None:
        if self._worker:
            self._worker.stop()
        self._worker = None

    def close(self) -> None:
        self.dismiss_the_worker()
        if self._own_server:
            self._own_server.stop()

    def forget(self) -> None:
        """Ask anew from here on."""
        self._answers.clear()
        self._losses.clear()
        self._total_losses = 0

    def exchange(
        self, op: str, args: dict[str, Any], patience: float = 1, afresh: bool = False
    ) -> tuple[dict[str, Any], str]:
        """The worker's answer and output. Operations keep no state, so equal requests are sent once."""
        if afresh:
            return self._send(op, args, patience)
        key = json.dumps([op, args])
        if key not in self._answers:
            answer, output = self._send(op, args, patience)
            if "error" in answer:
                return answer, output
            self._answers[key] = json.dumps([answer, output])
        answer, output = json.loads(self._answers[key])
        return answer, output

    def _send(self, op: str, args: dict[str, Any], patience: float) -> tuple[dict[str, Any], str]:
        kind = " ".join([op, *(str(args[key]) for key in ("entrypoint", "name") if key in args)])
        if self._losses[kind] >= LOSSES_PER_KIND:
            raise BackendError(f"not tried: `{kind}` lost the worker {LOSSES_PER_KIND} times in a row")
        if self._total_losses >= LOSSES_PER_RUN:
            raise BackendError(f"not tried: the worker was lost {LOSSES_PER_RUN} times")
        try:
            self.describe()
        except NothingJudged as error:
            self._total_losses += LOSSES_PER_RUN // LOSSES_PER_KIND + 1
            raise BackendError(f"the worker did not start: {error}") from error
        worker = self.launch()
        self._number += 1
        worker.send({"id": self._number, "op": op, "args": args})
        try:
            answer = worker.receive(self._number, self.options.timeout * patience)
        except WorkerLost as loss:
            self._losses[kind] += 1
            self._total_losses += 1
            self.dismiss_the_worker()
            raise BackendError(f"{loss}{_last_words(worker.output())}") from None
        self._note(answer.pop("modules", ()))
        self._losses[kind] = self._losses[kind] + 1 if "replace" in answer and "error" in answer else 0
        self._total_losses += bool(self._losses[kind])
        if "replace" in answer:  # Its device or its host has failed.
            self.dismiss_the_worker()
        return answer, worker.output()


class BackendClient(Client):
    """The stack under test, behind its adapter."""

    def greeting(self) -> dict[str, Any]:
        backend, source = self.options.backend, self.options.source
        return super().greeting() | {
            "adapter": str(Path(backend).absolute()) if backend.endswith(".py") else backend,
            "source": source and str(Path(source).absolute()),
            "entrypoint": self.options.entrypoint,
            "own": self.options.own,
            "settings": self.options.set,
            "device": self.options.device,
            "network": self.options.needs_network,
            "is_base": self.options.is_base,
            "external_libs": [str(Path(file).absolute()) for file in self.options.external_lib],
        }

    def _send(self, op: str, args: dict[str, Any], patience: float) -> tuple[dict[str, Any], str]:
        """A request that runs `apart` has a worker to itself, as one on an engine has anyway."""
        if not args.get("apart"):
            return super()._send(op, args, patience)
        if args.get("engines"):
            self._losses.clear()
            self._total_losses = 0
            return super()._send(op, args, patience)
        with closing(BackendClient(self.options, self.folder.with_name("apart"))) as alone:
            alone.server = self.server
            answer = Client._send(alone, op, args, patience)
        self.modules |= alone.modules
        return answer


class KernelClient(BackendClient):
    """The same stack, in a worker that sees the installed kernels. It starts at its first request."""

    def greeting(self) -> dict[str, Any]:
        return super().greeting() | {"kernels": True, "probes": False}  # A probe would break up a compiled graph.

    def exchange(
        self, op: str, args: dict[str, Any], patience: float = 1, afresh: bool = False
    ) -> tuple[dict[str, Any], str]:
        return super().exchange(op, args, patience * COMPILING, afresh)


class OracleClient(Client):
    """In the backend's interpreter, or in `--oracle-python`.

    The oracles have a worker to themselves, because stacks patch transformers for their whole process.
    """

    def __init__(self, options: Options, folder: Path) -> None:
        super().__init__(replace(options, python=options.oracle_python or options.python), folder)

    def environment(self) -> dict[str, str]:
        environment = super().environment()
        if self.options.oracle_python:  # That path is the stack's.
            environment.pop("PYTHONPATH", None)
        return environment


class WitnessClient(OracleClient):
    """The oracles of an audit, whose forward passes take long and may have a device."""

    def __init__(self, options: Options, folder: Path) -> None:
        super().__init__(options, folder)
        self.on_a_pass: Callable[[str], None] = lambda what: None

    def greeting(self) -> dict[str, Any]:
        return super().greeting() | {"device": self.options.device}

    def environment(self) -> dict[str, str]:
        return super().environment() | {"OMP_WAIT_POLICY": "PASSIVE"}  # Threads that spin crawl beside a running job.

    def _send(self, op: str, args: dict[str, Any], patience: float) -> tuple[dict[str, Any], str]:
        if op == "witness.log_probs":
            self.on_a_pass(f"A forward pass of {len(args['samples'])} rows in {args['dtype']}")
            args = args | {"device": self.options.device}
        return super()._send(op, args, patience)


def _last_words(output: str) -> str:
    lines = redacted(output).strip().splitlines()[-3:]
    return f". Its last output: {' | '.join(line.strip()[:200] for line in lines)}" if lines else ""
