"""From a request to an adapter's method or an oracle, and from whatever happens there to an answer."""

import gc
import hashlib
import importlib
import importlib.util
import inspect
import json
import os
import platform
import sys
import warnings
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any, cast

from rlconform.adapting.adapter import Adapter
from rlconform.adapting.blame import blame, host_failure, raising_what_was_logged
from rlconform.adapting.ranks import IMPORTED, RELAYED, is_a_rank, on_ranks
from rlconform.devices import precision
from rlconform.devices.accelerator import fault_of, open_device
from rlconform.protocol import VERSION, NotAdapted, Unsupported
from rlconform.protocol.conventions import USUAL
from rlconform.protocol.offers import Description, Method, Offers, not_judged
from rlconform.protocol.shapes import Malformed, checked
from rlconform.protocol.unsupported import WrongUsage
from rlconform.resources import FIXTURES
from rlconform.standins import USED
from rlconform.standins.isolation import KERNELS, isolate
from rlconform.standins.probes import RAN, lasting, record_calls
from rlconform.worker.confinement import confine
from rlconform.worker.examination import engine_versions, library_versions
from rlconform.worker.fork_server import ForkServer
from rlconform.worker.forks import in_forks
from rlconform.worker.network import leave_the_network


class Dispatcher:
    """Serves an adapter, or the oracles if `start` names none."""

    def __init__(self) -> None:
        self.adapter: Adapter | None = None
        self.package = "rlconform.oracles"  # Whose modules answer without an adapter.
        self.switches: precision.Switches | None = None
        self.imported, self.module_count = set[str](), 0
        self.forks = False  # Whether each request is answered by forks of this process.
        self.fork_server: ForkServer | None = None

    def answer(self, request: dict[str, Any]) -> str:
        if self.forks:
            answer = in_forks(request["args"].get("ranks", 1), lambda: self._answer(request))
            return json.dumps({"id": request["id"], **answer})
        return self._answer(request)

    def _answer(self, request: dict[str, Any]) -> str:
        devices: set[str] = set()

        def plain(value: Any) -> Any:
            """Tensors and arrays become lists. The tensors' devices are noted on the way."""
            if not hasattr(value, "tolist"):
                raise TypeError(f"the answer holds a {type(value).__name__}, which is not JSON")
            if hasattr(value, "detach"):
                devices.add(str(value.device))
                value = value.detach().cpu()
            return value.tolist()

        gc.disable()
        modules, switches = len(sys.modules), self.switches
        try:
            dtype = request["args"].get("dtype", "float32")
            with warnings.catch_warnings(), switches.for_dtype(dtype) if switches else nullcontext():
                warnings.simplefilter("always", UserWarning)  # A case must not depend on which ran before it.
                result = json.dumps(self.perform(request["op"], request["args"]), default=plain)
                about = {"devices": sorted(devices), "precision": switches and precision.current(switches.device)}
            about |= self.adapter.cache.pop(RELAYED, {}) if self.adapter else {}
            if not (lost := self._lost_device(None)):
                return f'{{"id": {request["id"]}, "result": {result}, {json.dumps(about | self._traces())[1:]}'
            return json.dumps({"id": request["id"], **lost, **self._traces()})
        except (Exception, SystemExit) as error:
            ending = self._lost_device(error) or blame(error, self.adapter)
            return json.dumps({"id": request["id"], **ending, **self._traces()})
        finally:
            # Left to itself, the collector walks the libraries' objects for a third of a typical request's time.
            if len(sys.modules) <= modules + 100:
                gc.collect(0)
            gc.freeze()

    def _traces(self) -> dict[str, list[str]]:
        """Since the last answer: the stack's functions that ran, the stand-ins that were used, and the imports."""
        names = (
            [n for n in list(sys.modules) if n not in self.imported] if len(sys.modules) != self.module_count else []
        )
        self.imported.update(names)
        self.module_count = len(sys.modules)
        found = ((name, inspect.getattr_static(sys.modules.get(name), "__file__", None)) for name in names)
        files = {name: file for name, file in found if isinstance(file, str)}
        if self.fork_server and files:
            self.fork_server.tell_of(files)
        traces = {"ran": sorted(RAN.copy()), "stand_ins": sorted(USED.copy())}
        traces["modules"] = [*files.values(), *IMPORTED]
        for noted in (RAN, USED, IMPORTED):
            noted.clear()
        return traces

    def _lost_device(self, error: BaseException | None) -> dict[str, Any]:
        """The answer, if the request has left the accelerator unusable. Kernels fail late, so no place is known."""
        if not (self.switches and (fault := fault_of(self.switches.device))):
            return {}
        if failure := host_failure(RuntimeError(fault)) or (error and host_failure(error)):
            return blame(RuntimeError(failure), None)
        return {"raised": {"type": "DeviceFault", "message": fault}, "replace": True}

    def perform(self, op: str, args: dict[str, Any]) -> Any:
        if op == "start":
            with lasting():
                return self._start(**args)
        if op == "serve_forks":
            if args["for_jobs"]:
                self._warm_up()
            self.fork_server = ForkServer.unless_unsafe(self.adapter)
            return self.fork_server is not None
        if self.adapter is None:
            module, _, function = op.partition(".")
            return getattr(importlib.import_module(f"{self.package}.{module}"), function)(**args)
        if op.startswith("_") or not callable(operation := getattr(self.adapter, op, None)):
            raise NotAdapted(f"the adapter has no `{op}` operation")
        fields = {name: value for name, value in args.items() if name != "apart"}
        if unknown := _not_taken(operation, fields):  # The adapter is older than the field.
            raise NotAdapted(f"the adapter's `{op}` takes no `{unknown[0]}`")
        if args.get("engines") and not is_a_rank():
            return on_ranks(self.adapter, op, args)
        if args.get("apart"):
            self.adapter.is_apart = True
            confine()
            with raising_what_was_logged():
                return operation(**fields)
        with nullcontext() if self.adapter.is_stateless else lasting():
            return operation(**fields)

    def _warm_up(self) -> None:
        with suppress(Exception):  # The plainest job will show it.
            cast(Adapter, self.adapter).warm_up()

    def _start(
        self,
        protocol: int,
        adapter: str = "",
        source: str | None = None,
        device: str = "cpu",
        kernels: bool = False,
        examine: bool = False,
        probes: bool = True,
        network: bool = True,
        is_base: bool = False,
        external_libs: Sequence[str] = (),
        entrypoint: str | None = None,
        own: Sequence[Method] = (),
        settings: Sequence[str] = (),
        engines: Sequence[str] = (),
        forks: bool = False,
    ) -> Any:
        if protocol != VERSION:
            raise Unsupported(f"the worker speaks protocol {VERSION}, not {protocol}")
        network = network or not leave_the_network()
        libraries, installed = library_versions(device), list(filter(importlib.util.find_spec, KERNELS))
        versions, self.forks = engine_versions(), forks
        isolate(device, kernels or examine or bool(engines))
        if examine:
            self.package = "rlconform.worker"
            return {"name": "examination", "offers": {}}
        if not adapter:
            open_device(device)
            with suppress(ImportError):
                importlib.import_module("rlconform.oracles.loading")
            return {"name": "oracles", "offers": {}}
        environment = _environment()
        if source:
            sys.dont_write_bytecode = True  # The checkout stays as it is.
            layouts = [Path(source), Path(source, "reference"), Path(source, "src")]
            sys.path[:0] = [str(folder) for folder in layouts if folder.is_dir()]
        devices = open_device(device)
        if devices:
            self.switches = precision.Switches(device)
        if device == "npu" and not (
            kernels or engines
        ):  # torch-npu cannot be hidden, and stacks take this wherever they find it.
            vars(sys.modules["torch_npu"]).pop("npu_cross_entropy_loss", None)
        adapter_class = _adapter_class(adapter)
        if source and adapter_class.package:
            _find_in_subfolder(Path(source), adapter_class.package)
        self.adapter = adapter_class(device=device, source=source)
        self.adapter.greeting = {"protocol": protocol, "adapter": adapter, "source": source, "device": device}
        self.adapter.greeting |= {"kernels": kernels, "is_base": is_base, "external_libs": external_libs}
        self.adapter.greeting |= {"entrypoint": entrypoint, "settings": settings}
        self.adapter.engines = list(engines)
        self.adapter.own = (*self.adapter.own, *own)
        self.adapter.find_code()
        if probes and self.adapter.folders:
            record_calls(self.adapter.folders)
        description = self.adapter.describe()
        try:
            offers = checked(json.loads(json.dumps(description.get("offers", {}))), Offers, "offers")
        except (Malformed, TypeError) as problem:
            raise Unsupported(f"the adapter's `offers` is malformed: {problem}") from None
        if "entrypoint" not in offers and not (is_base and entrypoint):
            _require_the_source(self.adapter, description)
        if forks:
            self._warm_up()
        if self.adapter.own:
            offers["own"] = list(self.adapter.own)
        if unknown := set(description.get("offers", {}).get("conventions", ())) - set(USUAL):
            raise Unsupported(f"the adapter declares `{min(unknown)}`. The conventions are {', '.join(USUAL)}.")
        description["offers"] = {**offers, "lacks": [*offers.get("lacks", ()), *_missing_architectures()]}
        description["offers"]["whole_runs"] = hasattr(self.adapter, "train")
        if "engines" in offers:
            description["offers"]["installed"] = versions
        python = {"python": sys.executable, "python_version": platform.python_version()}
        if self.switches:
            description["offers"]["devices"] = len(devices)
            description["default_precision"] = self.switches.defaults
        return {
            "name": type(self.adapter).__name__,
            **python,
            "device_name": devices[0] if devices else "",
            "environment": environment,
            "libraries": libraries,
            "kernels": installed,
            "network": network,
            "folders": list(map(str, self.adapter.folders)),
            **description,
        }


def _require_the_source(adapter: Adapter, description: Description) -> None:
    """Otherwise other code than the user's would be judged."""
    if entrypoint := adapter.greeting["entrypoint"]:
        raise WrongUsage(f"it does not take --entrypoint {entrypoint}. That is for projects on verl")
    if adapter.source and "path" in description and not Path(description["path"]).is_relative_to(adapter.source):
        advice = not_judged(description.get("trainers", [])) or "Name the checkout's root."
        raise Unsupported(f"--source {adapter.source} holds no {adapter.package} package. {advice}")


def _find_in_subfolder(source: Path, package: str) -> None:
    """Many forks keep the stack in a folder beside their own code. A subpackage of that name is their own."""
    for depth in ("", "*/", "*/*/"):
        found = sorted(source.glob(f"{depth}{package}/__init__.py"))
        found = [file for file in found if not (depth and file.parents[1].joinpath("__init__.py").exists())]
        if found := [file for file in found if not str(file.relative_to(source)).startswith(".")]:
            sys.path.insert(0, str(found[0].parents[1]))
            return


def _environment() -> str:
    """A digest of what is installed, and of the variables that stacks read."""
    installed = sorted(str(path) for entry in sys.path for path in Path(entry).glob("*-info"))
    variables = sorted(item for item in os.environ.items() if item[0].startswith("VERL_"))
    return hashlib.sha256(repr([sys.version, sys.path, installed, variables]).encode()).hexdigest()


def _missing_architectures() -> list[str]:
    """Those of the fixtures that this transformers lacks. Importing it would take seconds."""
    spec = importlib.util.find_spec("transformers")
    if spec is None or spec.origin is None:
        return []
    names = sorted(folder.name for folder in (FIXTURES / "checkpoints").iterdir())
    return [name for name in names if not Path(spec.origin).with_name("models").joinpath(name).is_dir()]


def _adapter_class(name: str) -> type[Adapter]:
    """The last subclass of `Adapter` that the module or file defines."""
    if name.endswith(".py"):
        sys.path.append(str(Path(name).parent))  # Last: the file may be named like the stack.
        spec = importlib.util.spec_from_file_location("rlconform_adapter", name)
        assert spec
        assert spec.loader
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    else:
        module = importlib.import_module(f"rlconform.backends.{name}")
    classes = [value for value in vars(module).values() if isinstance(value, type) and issubclass(value, Adapter)]
    defined = [value for value in classes if value.__module__ == module.__name__]
    if not defined:
        raise Unsupported(f"{name} defines no subclass of rlconform.backends.Adapter")
    return defined[-1]


def _not_taken(operation: Any, args: dict[str, Any]) -> list[str]:
    parameters = inspect.signature(operation).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return []
    return [name for name in args if name not in parameters]
