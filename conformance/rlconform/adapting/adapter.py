"""What every adapter builds on."""

import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rlconform.protocol import Unsupported
from rlconform.protocol.offers import Description, Method, Offers
from rlconform.protocol.unsupported import WrongUsage
from rlconform.standins import trials
from rlconform.standins.probes import kept_in


class StackRaised(Exception):
    """Marks its `__cause__` as the stack's own answer."""


@contextmanager
def stack_call() -> Iterator[None]:
    """Count what is raised inside as the stack's, though no frame of the stack's package is in the traceback."""
    try:
        yield
    except (Unsupported, StackRaised, ImportError):
        raise
    except Exception as error:
        raise StackRaised from error


class Adapter:
    """A subclass answers an operation of `rlconform.protocol` by a method of its name. One without is `unsupported`.

    An adapter translates a request into a call of the stack's real code and reports what came out. It computes nothing.
    """

    name = ""
    package = ""  # The stack's top-level package. What is raised in it is the stack's answer, not an adapter's error.
    stand_ins: tuple[str, ...] = ()  # What the adapter replaces without a `StandIn`, for the report.
    own: tuple[Method, ...] = ()  # What the stack has changed on purpose, as `--own` takes it.
    # Whether it holds no process or connection, and keeps nothing of the stack's but through `once`. Then its workers
    # are forks of one, and a rerun judges only the cases that ran an edited function.
    is_stateless = False

    def __init__(self, device: str = "cpu", source: str | None = None) -> None:
        self.device, self.source = device, source
        self.greeting: dict[str, Any] = {}  # The arguments of `start`, for starting more workers like this one.
        self.engines: list[str] = []  # The real ones that this worker runs the stack on.
        self.is_apart = False  # Whether it serves one generated job, and then ends.
        self.cache: dict[str, Any] = {}
        self.folders: list[Path] = []  # That of `package`, and then those of a project's own code.
        self.packages = {self.package}  # The top-level names of the modules in them.

    def find_code(self) -> None:
        """Before any of it is imported."""
        spec = importlib.util.find_spec(self.package) if self.package else None
        self.folders = [Path(spec.origin).parent] if spec and spec.origin else []

    def once(self, key: str, make: Callable[[], Any]) -> Any:
        """What `make` returns, kept for later requests."""
        return kept_in(self.cache, key, make)

    def describe(self) -> Description:
        """What is being tested. Raising here means that the backend does not start."""
        description = Description(name=self.name or type(self).__name__, stand_ins=list(self.stand_ins), offers={})
        if self.package:
            module = importlib.import_module(self.package)
            if module.__file__ is None:
                raise ModuleNotFoundError(f"{self.package} is only a folder without code", name=self.package)
            description["version"] = str(getattr(module, "__version__", ""))
            description["path"] = str(Path(module.__file__).parent)
        description["offers"] = self._offers_with(self.greeting.get("external_libs", []))
        return description

    def _offers_with(self, files: list[str]) -> Offers:
        """Once a user's files have registered their own estimators and losses."""
        before = self.offers()
        if not files:
            return before
        for file in map(Path, files):
            sys.path.append(str(file.parent))
            importlib.import_module(file.stem)
        after: Any = self.offers()
        known = {*before.get("estimators", ()), *before.get("losses", ())}
        if not (added := sorted({*after.get("estimators", ()), *after.get("losses", ())} - known)):
            raise WrongUsage(f"--external-lib {files[0]} registers no new estimator and no new loss")
        return after | {"added": added}

    def offers(self) -> Offers:
        """Above all the names that the stack registers. Each gets the general rules."""
        return {}

    def warm_up(self) -> None:
        """Import and compose what every job would, before this worker is forked for each of many."""

    def try_engines(self, engines: list[str], model: str) -> None:
        for engine in engines:
            getattr(trials, engine)(model, self.device)
