"""Rules on a real engine. A failure counts only where the engine itself can be driven."""

import functools
from collections.abc import Callable
from typing import Any

from rlconform.errors import BackendError, Deviation
from rlconform.protocol import WrongEnvironment
from rlconform.protocol.engines import ENGINES, TryEngines
from rlconform.rules.shared.jobs import PATIENCE, TEXTS, Plan
from rlconform.testing import Backend, Oracle, Workspace, rule
from rlconform.testing.evidence import as_a_control
from rlconform.testing.laws import hold_to_every_law

Check = Callable[..., None]


def require_installed(backend: Backend, engine: str) -> None:
    if engine not in backend.offers["installed"]:
        raise WrongEnvironment(ENGINES[engine].absent_from(backend.options.python))


def engine_rule(id: str, *engines: str, **declared: Any) -> Callable[[Check], Check]:
    """As `rule`, for a function that takes `backend`, `oracle` and `files`."""

    def register(check: Check) -> Check:
        @functools.wraps(check)
        def controlled(backend: Backend, oracle: Oracle, files: Workspace, **params: Any) -> None:
            for name in engines:
                require_installed(backend, name)
            if backend.options.device == "sim":
                raise WrongEnvironment("no engine runs on the simulated device")
            try:
                check(backend=backend, oracle=oracle, files=files, **params)
            except (Deviation, BackendError):
                with as_a_control():
                    for name in engines:
                        _require_it_is_driven(backend, oracle, files, name)
                raise

        return rule(id, engines=engines, **declared)(controlled)

    return register


def _require_it_is_driven(backend: Backend, oracle: Oracle, files: Workspace, name: str) -> None:
    """It runs without the stack. With a release that the suite has not met, the stack's plainest job is sound too."""
    engine, version = ENGINES[name], backend.offers["installed"][name]
    try:
        backend.call(TryEngines(engines=[name], model=files.checkpoint("llama")), patience=PATIENCE)
        if not engine.is_tried(version):
            plan = Plan("v0", texts=None if name == "vllm" else TEXTS, engines=[name])
            job = plan.finished(backend, files, backend.call(plan.request(files), patience=PATIENCE))
            hold_to_every_law(job.record, oracle)
    except (Deviation, BackendError) as error:
        tried = " or ".join(engine.releases)
        raise WrongEnvironment(f"{engine.title} {version} cannot be driven here, as {tried} can: {error}") from None


def dtype_on_an_engine(backend: Backend) -> str:
    """An accelerator's kernels take no float32."""
    return "float32" if backend.options.device == "cpu" else "bfloat16"
