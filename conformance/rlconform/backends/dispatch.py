"""From a request to an adapter's method or an oracle, and from whatever happens there to an answer."""

import gc
import importlib
import importlib.metadata
import importlib.util
import json
import platform
import sys
import traceback
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from rlconform.backends.adapter import Adapter, StackRaised, Unsupported
from rlconform.backends.hosts import open_device

PROTOCOL = 1
LIBRARIES = ("torch", "torch-npu", "transformers", "ray")


class Dispatcher:
    """Serves an adapter, or the oracles if `start` names none."""

    def __init__(self) -> None:
        self.adapter: Adapter | None = None

    def answer(self, request: dict[str, Any]) -> str:
        devices: set[str] = set()

        def plain(value: Any) -> Any:
            """Tensors and arrays become lists. Where tensors lay is noted on the way."""
            if not hasattr(value, "tolist"):
                raise TypeError(f"the answer holds a {type(value).__name__}, which is not JSON")
            if hasattr(value, "detach"):
                devices.add(str(value.device))
                value = value.detach().cpu()
            return value.tolist()

        modules = len(sys.modules)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("always", UserWarning)  # A case must not depend on which ran before it.
                result = json.dumps(self.perform(request["op"], request["args"]), default=plain)
            return f'{{"id": {request["id"]}, "result": {result}, "devices": {json.dumps(sorted(devices))}}}'
        except (Exception, SystemExit) as error:
            return json.dumps({"id": request["id"], **self._blame(error)})
        finally:
            if len(sys.modules) > modules + 100:
                gc.freeze()  # Walking the objects of freshly imported libraries is a third of a typical request's time.

    def perform(self, op: str, args: dict[str, Any]) -> Any:
        if op == "start":
            return self._start(**args)
        if self.adapter is None:
            module, _, function = op.partition(".")
            return getattr(importlib.import_module(f"rlconform.oracles.{module}"), function)(**args)
        if op.startswith("_") or not callable(operation := getattr(self.adapter, op, None)):
            raise Unsupported(f"the adapter has no `{op}` operation")
        return operation(**args)

    def _start(self, protocol: int, adapter: str = "", source: str | None = None, device: str = "cpu") -> Any:
        if protocol != PROTOCOL:
            raise Unsupported(f"the worker speaks protocol {PROTOCOL}, not {protocol}")
        if not adapter:
            with suppress(ImportError):
                importlib.import_module("rlconform.oracles.loading")
            return {}
        if source:
            layouts = [Path(source), Path(source, "reference"), Path(source, "src")]
            sys.path[:0] = [str(folder) for folder in layouts if folder.is_dir()]
        device_name = open_device(device)
        self.adapter = _adapter_class(adapter)(device=device, source=source)
        self.adapter.greeting = {"protocol": protocol, "adapter": adapter, "source": source, "device": device}
        description = self.adapter.describe()
        if source and "path" in description and not Path(description["path"]).is_relative_to(source):
            raise Unsupported(f"--source {source} holds no {self.adapter.package} package. Name the checkout's root.")
        python = {"python": sys.executable, "python_version": platform.python_version(), "device_name": device_name}
        return {**python, "libraries": _library_versions(), **description}

    def _blame(self, error: BaseException) -> dict[str, Any]:
        """The stack raised it if, of the stack's frames and the adapter's, the stack's is the innermost."""
        if isinstance(error, Unsupported):
            return {"unsupported": str(error)}
        marked = isinstance(error, StackRaised)
        error = (error.__cause__ or error) if marked else error
        traceback.print_exception(error)
        package = self.adapter.package if self.adapter else ""
        ours = {"rlconform", type(self.adapter).__module__}
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        owners = [frame.f_globals.get("__name__", "").partition(".")[0] for frame in frames]
        # The simulated device raises as a real one would: on behalf of its caller.
        ranked = [
            i for i, frame in enumerate(frames) if frame.f_globals.get("__name__") != "rlconform.backends.simulated"
        ]
        last = max((index for index in ranked if owners[index] == package or owners[index] in ours), default=0)
        unreachable = not marked and (
            isinstance(error, ImportError | SyntaxError) or frames[last].f_code.co_name == "<module>"
        )
        if marked or (owners[last] == package and not unreachable):
            return {"raised": {"type": type(error).__name__, "message": _message(error)}}
        where = f"{Path(frames[last].f_code.co_filename).name}:{frames[last].f_lineno}"
        if isinstance(error, ModuleNotFoundError):
            where = f"in {sys.executable}; install it there, or name another interpreter with --python"
        return {"error": f"{type(error).__name__}: {_message(error)} ({where})"}


def _message(error: BaseException) -> str:
    return str(error)[:2000]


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


def _library_versions() -> dict[str, str]:
    versions = {}
    for name in LIBRARIES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions
