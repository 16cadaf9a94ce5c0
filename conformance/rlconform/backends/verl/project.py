"""A project's own entrypoint and config, in the place of verl's v0 trainer."""

import dataclasses
import functools
import importlib
import inspect
import re
import sys
import tempfile
import types
from collections.abc import Mapping, Sequence
from importlib.metadata import PackageNotFoundError
from pathlib import Path
from typing import Any

from rlconform.backends.keys import leaves
from rlconform.backends.verl.capabilities import Capabilities
from rlconform.backends.verl.checkout import VerlCheckout
from rlconform.backends.verl.engines import installed
from rlconform.backends.verl.keys import Keys
from rlconform.backends.verl.source import Source
from rlconform.protocol import Unsupported, WrongEnvironment
from rlconform.protocol.request import Settings
from rlconform.protocol.settings import MODEL
from rlconform.protocol.unsupported import WrongUsage

# A project that samples from environments of its own has keys of its own for how much.
COUNTS = re.compile(r"(\w+_)?(groups|group_size|envs)|max_(turn|step)s?")
ALIAS = re.compile(r"\$\{(\w+)\}")


class ProjectCheckout(VerlCheckout):
    own_prompts = True  # Until its start shows that it reads rows.

    def __init__(self, adapter: Any, stock: VerlCheckout, module: str, function: str) -> None:
        """The module is imported at once, since a project may patch verl or register names as that happens."""
        super().__init__(adapter)
        self.code, self.stock, self.module = stock.code, stock, imported(module)
        decorated = [name for name, value in vars(self.module).items() if _hydra_arguments(value)]
        name = function or ("main" if "main" in decorated or not decorated else decorated[0])
        if not callable(getattr(self.module, name, None)) or not (function or decorated):
            wanted = f"function `{function}`" if function else "function under `@hydra.main`"
            raise WrongUsage(f"{module} has no {wanted}. Name one that takes the config: {module}:FUNCTION")
        self.function, self.own_code = getattr(self.module, name), Source(*adapter.folders[1:])
        self.takes_scripted_loop = not self.own_code.defines("_agent_loop_registry")  # That wants outputs of its own.

    @functools.cached_property
    def can(self) -> Capabilities:
        can, own = super().can, self.own_code
        weighs = can.importance_weights and (own.uses("rollout_is_weights") or not own.uses("update_policy"))
        return dataclasses.replace(can, entrypoints={"v0": self.module.__name__}, importance_weights=weighs)

    def main_module(self, entrypoint: str) -> Any:
        if entrypoint == "sft":
            return self.stock.main_module(entrypoint)
        if entrypoint != "v0":
            raise Unsupported(f"the stack has no {entrypoint} trainer under --entrypoint")
        return types.SimpleNamespace(main=self.function)

    def composed(self, entrypoint: str, command: Sequence[str] = ()) -> Any:
        if entrypoint == "sft":
            return super().composed(entrypoint, command)
        if self.adapter.config_file:
            if not (file := Path(self.adapter.source or "", self.adapter.config_file)).is_file():
                raise WrongUsage(f"`config_file` is {self.adapter.config_file}, and --source has no such file")
            return self.adapter.compose(file.name, command, str(file.parent))
        if not (given := _hydra_arguments(self.function)):
            return super().composed(entrypoint, command)
        if not given["config_name"]:
            raise WrongUsage(f"{self.module.__name__} names no config. Give `config_file` in a subclass of VerlAdapter")
        home = Path(inspect.getfile(inspect.unwrap(self.function))).parent
        path = given["config_path"] if isinstance(given["config_path"], str) else ""
        if path.startswith("pkg://"):
            home, path = Path(importlib.import_module(path.removeprefix("pkg://")).__path__[0]), ""
        return self.adapter.compose(given["config_name"], command, str((home / path).resolve()))

    def keys(self, entrypoint: str) -> Keys:
        keys = super().keys(entrypoint)
        keys.sources = [self.code, self.own_code]
        return keys

    def public(self, name: str) -> Any:
        """`renamed` may name one of the project's own."""
        own = self.adapter.renamed.get(name)
        return (own and self.own_code.find(own)) or super().public(name)

    def defines(self, name: str) -> bool:
        return super().defines(name) or (name in self.adapter.renamed.values() and self.own_code.defines(name))

    def startup_keys(self, entrypoint: str) -> Settings:
        """The project's names and switches choose its code. Its numbers are for a cluster, and give way to verl's."""
        if entrypoint == "sft":
            return {}
        own, usual = (dict(leaves(stack.keys("v0").defaults)) for stack in (self, self.stock))
        sizes = {key: usual[key] for key in own.keys() & usual.keys() if _gives_way(key, own[key], usual[key])}
        if self.own_prompts:
            sizes.pop("trainer.total_training_steps", None)  # It has no epochs.
            counts = {key: own[key] for key in own.keys() - usual.keys() if COUNTS.fullmatch(key.rpartition(".")[2])}
            sizes |= {key: min(count, 2) for key, count in counts.items() if type(count) is int}
            sizes |= {
                key: [min(count[0], 2)] for key, count in counts.items() if type(count) is list and len(count) == 1
            }
        return sizes | super().startup_keys(entrypoint)

    def required_keys(self, entrypoint: str, values: Mapping[str, Any]) -> Settings:
        """A key that only repeats one at the top of the project's config is set there too."""
        keys, aliases = super().required_keys(entrypoint, values), Settings()
        defaults = dict(leaves(self.keys(entrypoint).defaults))
        for key, value in keys.items():
            if alias := ALIAS.fullmatch(str(defaults.get(key))):
                aliases.setdefault(alias[1], value)
        return aliases | keys

    def config(self, entrypoint: str, values: Any) -> Any:
        """Projects choose special tokens by the model's name, so that a case's model goes by that of their default."""
        if self.own_prompts and (model := values.get(f"{MODEL}.path")):
            name = Path(self.unset("v0").actor_rollout_ref.model.path).name
            values = values | {f"{MODEL}.path": self.once(f"link {model}", lambda: _linked(Path(model), name))}
        return super().config(entrypoint, values)


def imported(module: str) -> types.ModuleType:
    try:
        return importlib.import_module(module)
    except (WrongEnvironment, PackageNotFoundError):  # It may subclass verl's server for vLLM.
        for name in [name for name in sys.modules if "vllm" in name]:
            del sys.modules[name]
        with installed("vllm"):
            return importlib.import_module(module)


def _gives_way(key: str, own: Any, usual: Any) -> bool:
    """A project may need a number where verl leaves one unset, such as a seed. A trainer's limits it does not."""
    if usual is None:
        return type(own) is int and key.startswith("trainer.") and "seed" not in key
    return own != usual and (type(own) in (int, float) or (own is None and type(usual) in (int, float)))


def _hydra_arguments(function: Any) -> Mapping[str, Any]:
    """Those that `@hydra.main` was given, if it made the function."""
    made_by_hydra = inspect.isfunction(function) and function.__globals__["__name__"] == "hydra.main"
    return inspect.getclosurevars(function).nonlocals if made_by_hydra else {}


def _linked(model: Path, name: str) -> str:
    (link := Path(tempfile.mkdtemp(dir=Path.cwd()), name)).symlink_to(model)
    return str(link)
