"""The `sitecustomize` of a recorded job. Each of its interpreters runs this, and few of them import a trainer."""

from __future__ import annotations

import importlib
import importlib.machinery
import importlib.util
import sys
from pathlib import Path
from typing import Any

HERE = Path(__file__).absolute().parent
# By the end of a module's name, since a fork may rename its package.
TAPS = {
    ".single_controller.ray.base": "verl.tap_worker_groups",
    ".utils.tracking": "verl.tap_the_logger",
    "rlref.training.ppo": "reference.tap_the_loop",
    "trl.trainer.grpo_trainer": "trl.tap_the_trainer",
    "trl.trainer.rloo_trainer": "trl.tap_the_trainer",
}


def _install(tap: str, module: Any) -> None:
    stack, _, function = tap.partition(".")
    try:
        importlib.import_module("rlconform.recording.recorder").RECORDER.folder = HERE.parent
        getattr(importlib.import_module(f"rlconform.recording.{stack}"), function)(module)
    except Exception as error:
        print(f"rlconform: {module.__name__} is not recorded: {error!r}", file=sys.stderr)


class Finder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        tap = next((tap for end, tap in TAPS.items() if name.endswith(end)), None)
        spec: Any = tap and importlib.machinery.PathFinder.find_spec(name, path)
        if not (tap and spec and spec.loader):
            return None
        run = spec.loader.exec_module

        def exec_module(module: Any) -> None:
            del spec.loader.exec_module
            run(module)
            _install(tap, module)

        spec.loader.exec_module = exec_module
        return spec


def _run_the_one_that_this_hides() -> None:
    others = [entry for entry in sys.path if Path(entry).resolve() != HERE.resolve()]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":
    sys.path.append(str(HERE / "lib"))
    sys.meta_path.insert(0, Finder())
    _run_the_one_that_this_hides()
