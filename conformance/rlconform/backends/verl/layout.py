"""The code that a project keeps beside verl, and the trainers in it. Nothing here imports that code."""

import importlib.machinery
import re
import sys
import types
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from rlconform.backends.verl.source import Source
from rlconform.protocol.functions import is_readable

IMPORTS_VERL = re.compile(rb"^\s*(from|import) verl\b", re.MULTILINE)
# These are a project's code only if its entrypoint lies there.
BESIDE_THE_CODE = ("tests", "test", "docs", "docker", "examples", "scripts", "setup")
UPSTREAMS = re.compile(r"verl\.trainer\.main_ppo(_v0|_sync)?$|verl\.experimental\.|examples\.split_placement\.")
HYDRA_MAIN = re.compile(r"^@hydra\.main\b", re.MULTILINE)
STARTS_RL = re.compile(r"TaskRunner|\brun_\w*ppo\w*\(|init_workers\(|PPOTrainer|AgentTrainer")
OWN_TRAINER = re.compile(r"^class (\w+)\([^)]*PPOTrainer\w*\):", re.MULTILINE)


def roots_of(source: Path) -> list[Path]:
    """The folders of the project that are on the path. One that pip installed into holds no project."""
    inside = (folder for folder in dict.fromkeys(map(Path, sys.path)) if folder.is_relative_to(source))
    return [folder for folder in inside if folder.is_dir() and not any(folder.glob("*.dist-info"))]


def put_on_the_path(source: Path, entrypoint: str) -> str:
    """Returns the module's name, as Python now finds it. That is empty if `source` does not have it."""
    path = entrypoint if entrypoint.endswith(".py") else f"{entrypoint.replace('.', '/')}.py"
    first, _, rest = path.partition("/")
    for root in roots_of(source):
        if (file := root / path).is_file():
            if entrypoint.endswith(".py") and not file.with_name("__init__.py").exists():  # A script.
                sys.path.append(str(root := file.parent))
            return ".".join(file.relative_to(root).with_suffix("").parts)
    if first == "recipe" and (source / rest).is_file():  # verl's recipes, which it mounts under that name.
        sys.modules[first] = types.ModuleType(first)
        sys.modules[first].__path__ = [str(source)]
        return entrypoint
    return ""


def is_installed(module: str) -> bool:
    path = None
    for name in module.split("."):
        if not (spec := importlib.machinery.PathFinder.find_spec(name, path)):
            return False
        path = spec.submodule_search_locations or []
    return True


def _is_importable(path: Path) -> bool:
    """A plain folder loses against an installed package of its name."""
    if not path.stem.isidentifier() or path.suffix not in ("", ".py") or (path / "pyvenv.cfg").exists():
        return False
    spec = importlib.machinery.PathFinder.find_spec(path.stem)
    found = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
    return str(path) in found and path.stem not in sys.stdlib_module_names


def packages_of(source: Path, verl: Path, module: str) -> list[Path]:
    """Those that are Python packages or that import verl, and the entrypoint's. A module may stand alone."""
    roots, named = roots_of(source), module.split(".")[:1]

    def is_code(path: Path) -> bool:
        if path.stem in BESIDE_THE_CODE:
            return False
        # Not deeper, since a folder of data or checkpoints may lie beside the code.
        near = [path] if path.is_file() else chain.from_iterable(map(path.glob, ("*.py", "*/*.py", "*/*/*.py")))
        texts = (file.read_bytes() for file in near if is_readable(file))
        return (path / "__init__.py").exists() or any(map(IMPORTS_VERL.search, texts))

    candidates = (
        path for root in roots for path in sorted(root.iterdir()) if path not in roots and not verl.is_relative_to(path)
    )
    return [path for path in candidates if _is_importable(path) and (path.stem in named or is_code(path))]


def trainers_in(source: Path, verl: Source, packages: list[Path]) -> Iterator[str]:
    """The project's entrypoints for RL. Without any, its trainer classes, each as `module:Class`."""
    beside = [folder for root in roots_of(source) for name in ("examples", "scripts") for folder in root.glob(name)]
    own = Source(*packages, *beside).texts
    texts = {**own, **verl.texts} if roots_of(source) else own
    programs = [name for name, text in texts.items() if HYDRA_MAIN.search(text) and STARTS_RL.search(text)]
    if programs := [name for name in programs if not UPSTREAMS.match(name)]:
        yield from sorted(programs, key=lambda name: name.startswith(("recipe.", "examples.", "scripts.")))
    else:
        yield from (f"{name}:{trainer}" for name, text in own.items() for trainer in OWN_TRAINER.findall(text))
