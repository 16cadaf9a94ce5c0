"""A launch script's command line: which trainer it starts, and the config that that gets."""

import argparse
import ast
import functools
import importlib.util
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import chain
from pathlib import Path
from typing import Any

from rlconform.adapting.adapter import StackRaised, stack_call
from rlconform.backends.verl_like.checkout import Part
from rlconform.protocol import NotAdapted
from rlconform.protocol.functions import is_readable, python_files
from rlconform.protocol.secrets import remember, secrets_in
from rlconform.protocol.startup import ComposeCommand, Composed
from rlconform.standins import tap, tap_items
from rlconform.standins.isolation import DEVICE_VARIABLES, LAUNCHER_VARIABLES


@dataclass(frozen=True)
class Program:
    module: str
    config_name: str
    config_path: str | None = None
    file: Path | None = None
    function: str = "main"
    own: bool = False  # Whether it is the user's, and not the stack's.


@functools.cache
def hydra_program(module: str, file: Path, own: bool) -> Program | None:
    """From the `@hydra.main` in its source, which is not run."""
    with stack_call():
        tree = ast.parse(file.read_bytes(), file)
    for function in (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)):
        for call in function.decorator_list:
            if isinstance(call, ast.Call) and ast.unparse(call.func) == "hydra.main":
                given = dict(zip(("config_path", "config_name"), call.args, strict=False))
                given |= {keyword.arg or "": keyword.value for keyword in call.keywords}
                name, path = (getattr(given.get(key), "value", None) for key in ("config_name", "config_path"))
                return Program(module, name or "", path if isinstance(path, str) else None, file, function.name, own)
    return None


@contextmanager
def as_the_job(folder: str | None, environment: Mapping[str, str] | None, program: Program) -> Iterator[None]:
    """In its folder, with the variables of its script, apart from those that choose devices, libraries or a cluster."""
    kept_out = "|".join([DEVICE_VARIABLES.pattern, LAUNCHER_VARIABLES.pattern, r"PATH|LD_\w+|HF_\w+_CACHE|GLOO_\w+"])
    variables = {name: value for name, value in (environment or {}).items() if not re.fullmatch(kept_out, name)}
    before, entries = Path.cwd(), ["", *variables.get("PYTHONPATH", "").split(":")]
    roots = [Path(folder, entry) for entry in entries] if folder else []
    if program.own and program.file:
        roots.append(program.file.parent)
    with tap_items(os.environ, variables), tap(sys, path=[*sys.path, *map(str, roots)]):
        os.chdir(folder if folder and Path(folder).is_dir() else before)
        try:
            yield
        finally:
            os.chdir(before)


class Commands(Part):
    def modules(self) -> dict[str, Path]:
        """Those of the stack, by name."""
        raise NotImplementedError

    def config_name(self, module: str) -> str | None:
        """For a module of the stack that has no `@hydra.main`."""
        return None

    def unread_keys(self, arguments: Sequence[str], config: Any) -> list[str]:
        raise NotImplementedError

    def entrypoint_of(self, program: Program, config: Any) -> str | None:
        """None for a program that is no trainer of a kind that the adapter can start."""
        if "actor_rollout_ref" in config and "algorithm" in config:
            return "v1" if config.trainer.get("use_v1", "sync" in program.module) and not program.own else "v0"
        return "sft" if "engine" in config and "optim" in config else None

    def program(self, module: str, file: str | None) -> Program:
        modules, parts = self.modules(), module.split(".")
        endings = (".".join(parts[start:]) for start in range(len(parts)) if parts[start] == self.stack.package)
        if name := next((ending for ending in endings if ending in modules), None):  # A path may lead to it.
            found = hydra_program(name, modules[name], own=False)
        elif file:
            found = hydra_program(module, Path(file), own=True)
        else:
            found = None
        if not found and (config_name := self.config_name(name or module)):
            found = Program(name or module, config_name)
        if found:
            return found
        if not (name or file or f"{module}.__main__" in modules):
            near = get_close_matches(module, modules, n=1, cutoff=0.6 if parts[0] == self.stack.package else 0.85)
            if parts[0] == self.stack.package or (near and not importlib.util.find_spec(parts[0])):
                hint = f" Did you mean {near[0]}?" if near else ""
                raise StackRaised from ModuleNotFoundError(f"No module named {module}.{hint}")
            raise NotAdapted(f"the script starts {module}, which is not in its working directory or on its PYTHONPATH")
        raise NotAdapted(f"the script starts {module}, which is no trainer that the adapter knows")

    def config_of(self, program: Program, arguments: Sequence[str]) -> tuple[Any, list[str]]:
        """With the overrides among the arguments."""
        from hydra.errors import MissingConfigException

        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
        parser.add_argument("--config-path", "-cp", default=program.config_path)
        parser.add_argument("--config-dir", "-cd")
        parser.add_argument("--config-name", "-cn", default=program.config_name)
        with stack_call():
            flags, overrides = parser.parse_known_args(arguments)
        # Hydra takes a config path from the program's own folder, and a config dir from the working directory.
        folder = (program.file.parent if program.file else Path()) / flags.config_path if flags.config_path else None
        if flags.config_dir and not (folder and any(folder.glob(f"{flags.config_name.removesuffix('.yaml')}.yaml"))):
            folder = Path(flags.config_dir)
        if folder and not folder.is_dir():
            given = flags.config_dir or flags.config_path
            if Path(given).is_dir():
                advice = f"Hydra looks for {given} beside the module. Write --config-path $PWD/{given}"
                raise StackRaised from FileNotFoundError(advice)
            raise NotAdapted(f"the script's config folder, {given}, is not here")
        with stack_call():
            try:
                return self.adapter.compose(
                    flags.config_name, overrides, str(folder.resolve()) if folder else None
                ), overrides
            except MissingConfigException as error:
                if search := next((word for word in overrides if word.startswith("hydra.searchpath")), None):
                    raise NotAdapted(
                        f"the config {error.missing_cfg_file} may be in {search}, which is not here"
                    ) from None
                raise

    def compose_command(self, **fields: Any) -> Composed:
        request = ComposeCommand(**fields)
        program = self.program(request.module, request.file)
        with as_the_job(request.folder, request.environment, program):
            return self._composed(request, program)

    def _composed(self, request: ComposeCommand, program: Program) -> Composed:
        from omegaconf import OmegaConf

        (config, overrides), keys = self.config_of(program, request.arguments), request.keys
        files = [program.file] if program.own and program.file else []
        files += [Path(request.folder, "any.py")] if request.folder else []  # A reward or a tool may read it too.
        unread = [
            key
            for key in self.unread_keys(overrides, config)
            if not any(mentioned_beside(file, key.rpartition(".")[2], self.stack.package) for file in files)
        ]
        entrypoint = self.entrypoint_of(program, config)
        values = {key: self.value_of(config, key) for key in keys}
        unset = self.stack.unset(entrypoint) if entrypoint and keys else config
        changed = [key for key in keys if values[key] not in (None, self.value_of(unset, key))]
        remember(secrets := list(secrets_in(OmegaConf.to_container(config))))
        about: Composed = {"values": values, "unread": unread, "changed": changed, "entrypoint": entrypoint}
        return about | {"own": program.own, "secrets": secrets}

    def value_of(self, config: Any, key: str) -> Any:
        """None if it has none, also if that depends on a variable of the job's own host."""
        from omegaconf import OmegaConf
        from omegaconf.errors import OmegaConfBaseException

        try:
            value = OmegaConf.select(config, key)
            if value is None:
                value = OmegaConf.select(config, self.stack.spelling(key))
            return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
        except OmegaConfBaseException:
            return None


def mentioned_beside(file: Path, word: str, stack: str = "") -> bool:
    """Whether that word is in the code in a program's folder or one below it, or in a package beside the stack's."""
    file = file.resolve()  # Out of a script's mirror, whose links a search would not follow.
    root = next(folder for folder in file.parents if not (folder / "__init__.py").exists())
    packages = (mark.resolve().parent for mark in root.glob("*/__init__.py") if mark.parent.name != stack)
    sources = chain(file.parent.glob("*.py"), file.parent.glob("*/*.py"), *map(python_files, packages))
    own = (source for source in sources if is_readable(source) and source.parent.name != stack)
    return any(re.search(rf"\b{re.escape(word)}\b", source.read_text("utf-8", errors="replace")) for source in own)
