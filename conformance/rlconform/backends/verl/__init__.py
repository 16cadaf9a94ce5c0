"""The adapter of every generation of verl, and of their forks. It finds what a checkout has by looking."""

import sys
import types
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from rlconform.adapting.blame import OTHER_VERSIONS
from rlconform.backends.verl import layout
from rlconform.backends.verl.checkout import VerlCheckout
from rlconform.backends.verl.containers import Containers
from rlconform.backends.verl.devices import Devices
from rlconform.backends.verl.engines import Engines
from rlconform.backends.verl.entrypoints import Entrypoints, VerlConfigs
from rlconform.backends.verl.jobs import VerlJobs
from rlconform.backends.verl.maths import NEEDS, VerlMaths
from rlconform.backends.verl.megatron import import_megatron_engine
from rlconform.backends.verl.offers import NPU_PATCHES, Survey
from rlconform.backends.verl.project import ProjectCheckout
from rlconform.backends.verl.recipes import Recipes
from rlconform.backends.verl.steps import Steps
from rlconform.backends.verl.tokens import Tokens
from rlconform.backends.verl.vllm import Servers, import_vllm_rollout
from rlconform.backends.verl_like import VerlLike, answered_by
from rlconform.protocol.offers import Description, Offers
from rlconform.protocol.request import Settings
from rlconform.protocol.unsupported import WrongEnvironment, WrongUsage
from rlconform.standins import StandIn, do_nothing
from rlconform.standins.host import stand_in_for_the_host
from rlconform.standins.speedups import load_a_model

NEED_VERLS_TRAINER = ("distillation", "reward model", "asynchronous trainer", "sequence parallelism", "NPU patches")
IN_EVERY_JOB = ["TaskRunner", "verl.trainer.ppo.v1", "verl.workers.engine_workers", "AgentLoopWorker", "Tracking"]
IN_EVERY_JOB += ["RewardLoopWorker", "RLHFDataset", "apply_monkey_patch", "CheckpointEngineManager"]
NO_NPU_PATCHES = StandIn("no NPU patches", "verl puts no fused kernels into the models, except in kernel cases")


class VerlAdapter(VerlLike):
    name, package = "verl", "verl"
    renamed: ClassVar[Mapping[str, str]] = {}  # Upstream's name of a class, function or module, and the fork's.
    overrides: ClassVar[Mapping[str, Any]] = {}  # Config keys without which the fork does not run.
    entrypoint = ""  # A project's own, as `--entrypoint` takes it.
    config_file = ""  # Its Hydra config, from the project's root, if its function has no `@hydra.main` that names one.

    call_engine = answered_by("_engines.call_engine")
    serve = answered_by("_servers.serve")
    rearrange = answered_by("_containers.rearrange")
    unread_schema_keys = answered_by("_own_configs.unread_schema_keys")

    def __init__(self, device: str = "cpu", source: str | None = None) -> None:
        super().__init__(device, source)
        self._stack, self._module = VerlCheckout(self), ""
        stock = Entrypoints(self._stack)
        self._configs, self._scripts = VerlConfigs(stock), Recipes(stock)
        self._tokens, self._engines, self._containers = Tokens(stock), Engines(stock), Containers(self._stack)
        self._servers = Servers(stock)
        self._train_through(stock)

    def _train_through(self, startup: Entrypoints) -> None:
        self._startup, self._own_configs, self._devices = startup, VerlConfigs(startup), Devices(startup)
        self._maths, self._training = VerlMaths(Steps(startup)), VerlJobs(Steps(startup))

    def needs_of(self, name: str) -> Settings:
        return self._startup.stack.optional_keys("v0", NEEDS.get(name, {}))

    def offers(self) -> Offers:
        offers = Survey(self._maths).offers() | {"recipes": self._scripts.recipes()}
        if not self._module:
            return offers
        names = [name for name in _registered(offers) if name not in self._of_verl]
        features = [feature for feature in offers.get("features", ()) if feature not in NEED_VERLS_TRAINER]
        return offers | Offers(entrypoint=self._module, registered=names, features=features, engines=[])

    def find_code(self) -> None:
        """An entrypoint may also be installed. A base may lack it, and then has verl's own trainer."""
        self.entrypoint = self.greeting.get("entrypoint") or self.entrypoint
        source, module = Path(self.source) if self.source else None, self.entrypoint.partition(":")[0]
        self._module = layout.put_on_the_path(source, module) if source and module else ""
        if module and not self._module and layout.is_installed(module):
            self._module = module
        self.folders = [self._stack.folder]  # Without verl, that is the error to give.
        self.folders += layout.packages_of(source, self._stack.folder, self._module) if source else []
        self.packages |= {folder.stem for folder in self.folders} | {self._module.partition(".")[0]} - {""}
        if module and not self._module and not self._stack.is_base:
            found = self._trainers()
            hint = f"It has {', '.join(found[:5])}" if found else "Name the project's root with --source"
            raise WrongUsage(f"--entrypoint {module}: the source has no such module. {hint}")

    def _trainers(self) -> list[str]:
        return list(layout.trainers_in(Path(self.source), self._stack.code, self.folders[1:])) if self.source else []

    def warm_up(self) -> None:
        stack = self._startup.stack
        for entrypoint in stack.can.entrypoints:
            stack.keys(entrypoint).optional_keys(self._training.engine_keys(entrypoint, "float32", False, 1))
            stack.main_module(entrypoint)
        for name in filter(stack.has, IN_EVERY_JOB):
            stack.public(name)
        load_a_model()

    def _patch_for_an_npu(self) -> None:
        """Older generations patch the models as the module is imported."""
        try:
            getattr(self._stack.public(NPU_PATCHES), "apply_npu_patches", do_nothing)()
        except AttributeError as error:
            if not getattr(error.obj, "__name__", "").startswith("transformers."):
                raise
            raise WrongEnvironment(f"{OTHER_VERSIONS}: {error}") from error

    def describe(self) -> Description:
        self._stack.require_verls_config()
        stand_in_for_the_host(self.device, self.package, self.packages, self.engines)
        if "vllm" in self.engines:
            import_vllm_rollout(self._stack)
        if "megatron" in self.engines:
            import_megatron_engine(self._stack)
        if "torch_npu" in self.engines:
            self._patch_for_an_npu()
        if self.device == "npu" and not self._stack.sees_kernels:
            sys.modules[NPU_PATCHES] = types.ModuleType(NPU_PATCHES)
            NO_NPU_PATCHES.install(sys.modules[NPU_PATCHES], apply_npu_patches=do_nothing)
        if self._module:
            self._of_verl = _registered(Survey(self._maths).offers())
            project = ProjectCheckout(self, self._stack, self._module, self.entrypoint.partition(":")[2])
            self._train_through(Entrypoints(project))
            project.own_prompts = not self._startup.reads_rows()
            self.own += ("sampling",) if project.own_prompts else ()
        description, stack = super().describe(), self._startup.stack
        if not stack.is_base:
            stack.check_hooks()
        if "lacks" not in description["offers"].get("unreachable", {}):  # Which is read off them.
            description["capabilities"] = vars(stack.can) | {"engine": stack.can.engine.name}
        if not self._module and (trainers := self._trainers()):
            description["trainers"] = trainers
        return description


def _registered(offers: Offers) -> list[str]:
    return [*offers.get("estimators", ()), *offers.get("losses", ())]
