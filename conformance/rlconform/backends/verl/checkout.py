"""A checkout of verl, of any generation: its names, its config, and whether a route into it can be driven."""

import functools
import importlib
import importlib.util
import re
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

from rlconform.adapting.blame import OTHER_VERSIONS, host_failure, located, raised, stack_raised
from rlconform.backends.keys import under
from rlconform.backends.verl.capabilities import Capabilities, capabilities_of
from rlconform.backends.verl.keys import Keys
from rlconform.backends.verl.source import Source
from rlconform.backends.verl.teachers import teacher_keys
from rlconform.backends.verl_like import VerlLike
from rlconform.backends.verl_like.checkout import Checkout, as_override, schema_of
from rlconform.protocol import NotAdapted, Unsupported, WrongEnvironment
from rlconform.protocol.request import Settings
from rlconform.protocol.unsupported import Obstructed, WrongUsage
from rlconform.standins.actors import in_process

REFUSES_A_LIBRARY = re.compile(r"\b(transformers|torch) [<>=]*\d\S* is not supported", re.IGNORECASE)
# A checkout that does not even mention a feature has not renamed its parts.
FEATURES = {
    "AgentLoopWorker": "agent_loop",
    "RewardLoopWorker": "reward_loop",
    "function_tool": "function_tool",
    "agg_loss": "loss_agg_mode",
    "compute_rollout_correction_and_add_to_batch": "rollout_correction",
    "create_continuous_token_builder": "(?i)continuous_?token",
}
IF_RENAMED = "if it has another name, add that to `renamed` in a subclass of VerlAdapter"


class VerlCheckout(Checkout):
    own_prompts, takes_scripted_loop = False, True  # A project may be otherwise.

    @functools.cached_property
    def folder(self) -> Path:
        spec = importlib.util.find_spec(self.package)
        if spec is None or spec.origin is None:
            raise ModuleNotFoundError(f"No module named {self.package!r}", name=self.package)
        return Path(spec.origin).parent

    @functools.cached_property
    def code(self) -> Source:
        return Source(self.folder)

    @functools.cached_property
    def can(self) -> Capabilities:
        return capabilities_of(self.code, self.has, self.unset("v0"))

    def require_verls_config(self) -> None:
        """In a rewrite, verl's names mean other things, and every verdict would rest on a guess."""
        if (
            not (self.folder / "trainer/config/ppo_trainer.yaml").is_file()
            and type(self.adapter).compose is VerlLike.compose
        ):
            raise NotAdapted(
                f"{self.folder} has no trainer/config/ppo_trainer.yaml, so that it is a rewrite of verl, and needs an "
                "adapter of its own (docs/adapters.md). If only its config has moved, override `compose` in a subclass."
            )

    @functools.cached_property
    def overrides(self) -> Settings:
        """The subclass's, and those of `--set`, whose values are read as on a command line."""
        from omegaconf import OmegaConf

        given = (setting.lstrip("+").partition("=") for setting in self.adapter.greeting.get("settings", ()))
        values = {key: OmegaConf.to_container(OmegaConf.from_dotlist([f"value={text}"])) for key, _, text in given}
        return {**self.adapter.overrides, **{key: cast(Settings, each)["value"] for key, each in values.items()}}

    def check_hooks(self) -> None:
        """With a name that is not there, upstream's code or its defaults would be judged in place of the fork's."""
        for name, own in self.adapter.renamed.items():
            is_member = self.code.mentions(rf"(def |self\.|import .*){re.escape(own)}\b")
            if not (self.defines(own) or is_member):
                raise WrongUsage(f"`renamed` gives `{own}` for `{name}`, and the {self.package} package defines none")
        for key in self.overrides:
            if not self.keys("v0").spelling(key):
                source = "`overrides`" if key in self.adapter.overrides else "--set"
                raise WrongUsage(f"{source} sets {key}, which the stack neither declares nor reads")

    @property
    def is_base(self) -> bool:
        return self.adapter.greeting.get("is_base", False)

    @property
    def sees_kernels(self) -> bool:
        return self.adapter.greeting.get("kernels", False) or (self.device != "cpu" and bool(self.adapter.engines))

    def defines(self, name: str) -> bool:
        """A class, a function, a constant or a module."""
        return self.code.defines(name) or name in self.code.texts

    def has(self, name: str) -> bool:
        return self._own_name(name) is not None

    def _spellings(self, name: str) -> list[str]:
        """The base of `--against` may have either."""
        return [self.adapter.renamed.get(name, name), *([name] if self.is_base else [])]

    def _own_name(self, name: str) -> str | None:
        return next((own for own in self._spellings(name) if self.defines(own)), None)

    def public(self, name: str) -> Any:
        """A dotted name is a module's."""
        if name == "create_sft_dataset":  # The older SFT trainer has one too.
            sft = self.main_module("sft")
            return getattr(sft, self.member(sft, name))
        own = self._own_name(name) or self._spellings(name)[-1]
        found = importlib.import_module(own) if own in self.code.texts else self.code.find(own)
        if found is None and name in FEATURES and not self.code.mentions(FEATURES[name]):
            raise Unsupported(f"the stack has no `{name}`")
        if found is None:
            raise NotAdapted(f"the stack has no `{name}`; {IF_RENAMED}")
        return found

    def main_module(self, entrypoint: str) -> Any:
        if entrypoint not in self.can.entrypoints:
            raise Unsupported(f"the stack has no {entrypoint} trainer")
        return self.public(self.can.entrypoints[entrypoint])

    def member(self, owner: Any, name: str) -> str:
        """The name that a method has in this checkout."""
        for own in self._spellings(name):
            if hasattr(owner, own):
                return own
        raise NotAdapted(f"the stack has no `{name}`; {IF_RENAMED}")

    def legacy_worker(self) -> Any:
        usual, first = "verl.workers.fsdp_workers", "verl.trainer.ppo.workers.fsdp_workers"
        module = self.public(first if self.has(first) and not self.has(usual) else usual)
        return in_process(getattr(module, self.member(module, "ActorRolloutRefWorker")))

    def compose(self, name: str, command: Sequence[str] = (), folder: str | None = None) -> Any:
        import hydra

        own = self.folder / "trainer" / "config"
        if not folder and not (own / f"{name.removesuffix('.yaml')}.yaml").is_file():
            raise Unsupported(f"the stack has no config {name}.yaml")
        search = []
        if folder and folder != str(own):
            search = [as_override("hydra.searchpath", [*self._search_path(Path(folder), name), f"file://{own}"])]
        with hydra.initialize_config_dir(folder or str(own), version_base=None):
            return hydra.compose(name, [*search, *command])

    def composed(self, entrypoint: str, command: Sequence[str] = ()) -> Any:
        if "megatron" not in self.adapter.engines:
            return super().composed(entrypoint, command)
        if entrypoint == "sft":
            return super().composed(entrypoint, ["engine=megatron", "optim=megatron", *command])
        if (self.folder / "trainer/config/ppo_megatron_trainer.yaml").is_file():
            return self.adapter.compose("ppo_megatron_trainer", command)
        return super().composed(entrypoint, ["model_engine=megatron", *command])

    def _search_path(self, folder: Path, name: str) -> Iterator[str]:
        """That of a user's config. Its folders are relative to the project's root."""
        from omegaconf import OmegaConf

        file = folder / f"{name.removesuffix('.yaml')}.yaml"
        for entry in OmegaConf.select(OmegaConf.load(file), "hydra.searchpath", default=()) if file.is_file() else ():
            if not entry.startswith("file://"):
                yield entry
            elif (place := Path(self.adapter.source or "", entry.removeprefix("file://")).absolute()).is_dir():
                yield f"file://{place}"

    def token_output(self) -> Any:
        """The class of an inference server's answer. In verl 0.5 there is none, and a project may have its own."""
        usual = self.public("TokenOutput") if self.has("TokenOutput") else None
        return usual and next(iter(usual.__subclasses__()), usual)

    def keys(self, entrypoint: str) -> Keys:
        in_the_role = entrypoint != "sft" and self.can.engine.clips_in_the_role
        return self.once(f"keys {schema_of(entrypoint)}", lambda: Keys(self.unset(entrypoint), self.code, in_the_role))

    def optional_keys(self, entrypoint: str, values: Mapping[str, Any]) -> Settings:
        return self.keys(entrypoint).optional_keys(values)

    def required_keys(self, entrypoint: str, values: Mapping[str, Any]) -> Settings:
        return self.keys(entrypoint).required_keys(values)

    def declares(self, entrypoint: str, key: str) -> bool:
        return self.keys(entrypoint).has(key)

    def spelling(self, key: str) -> str:
        return self.keys("v0").spelling(key) or key

    def config(self, entrypoint: str, values: Any) -> Any:
        if entrypoint == "v1":
            self.main_module(entrypoint)
        return super().config(entrypoint, values)

    def launch_config(self, entrypoint: str, values: Settings) -> Any:
        """With LoRA, verl's validation asks vLLM which ranks it serves. It asks SGLang nothing."""
        has_lora = any(values.get(f"actor_rollout_ref.model.{key}") for key in ("lora_rank", "lora.rank"))
        if has_lora and "vllm" not in self.adapter.engines:
            values = values | {"actor_rollout_ref.rollout.name": "sglang"}
        if values.get("distillation.enabled"):
            if not self.can.distillation_at_any_temperature:
                raise Unsupported("the stack distils only at a temperature of 1")
            values = values | teacher_keys(values["actor_rollout_ref.model.path"])
        return super().launch_config(entrypoint, values)

    def load_processor(self, path: str, **options: Any) -> Any:
        return self.public("hf_processor")(path, **options)

    def model_config(self, path: str) -> Any:
        from transformers import AutoTokenizer

        if self.has("HFModelConfig"):
            return self.once(f"model {path}", lambda: self.public("HFModelConfig")(path=path))
        processor = self.load_processor(path) if self.has("hf_processor") else None
        load = self.public("hf_tokenizer") if self.has("hf_tokenizer") else AutoTokenizer.from_pretrained
        return types.SimpleNamespace(tokenizer=load(path), processor=processor)

    def startup_keys(self, entrypoint: str) -> Settings:
        if entrypoint == "sft":
            return {}
        unset = {
            "rollout.name": "vllm",
            "actor.ppo_micro_batch_size_per_gpu": 1,
            "rollout.log_prob_micro_batch_size_per_gpu": 1,
            "ref.log_prob_micro_batch_size_per_gpu": 1,
        }
        values = {
            **under("actor_rollout_ref", unset),
            "critic.ppo_micro_batch_size_per_gpu": 1,
            "critic.model.path": "${actor_rollout_ref.model.path}",
            "trainer.logger": [],
            "trainer.use_v1": entrypoint == "v1",
        }
        if self.has("compute_grpo_outcome_advantage") or self.has("ADV_ESTIMATOR_REGISTRY"):
            values["algorithm.adv_estimator"] = "grpo"  # It needs no second model.
        return self.optional_keys(entrypoint, values | self.overrides)

    def obstacle(self, route: str, plain_request: Callable[[], object], hook: str = "overrides") -> Unsupported | None:
        """What keeps the stack from answering the plainest request on a route, if anything does."""
        if self.adapter.engines or self.adapter.is_apart:  # It serves one request, whose rule has its own controls.
            return None

        def attempt() -> Unsupported | None:
            self.cache[f"obstacle {route}"] = None  # The plain request takes the same route.
            try:
                plain_request()
            except Exception as error:
                if isinstance(error, Unsupported) and not host_failure(error):
                    return error if isinstance(error, Obstructed | WrongEnvironment) else NotAdapted(str(error))
                if not stack_raised(error, self.adapter):
                    raise
                if self.adapter.entrypoint and isinstance(error, NotImplementedError):
                    return Unsupported(f"the project refuses it: {located(error, self.adapter)}")
                advice = f"If it needs a config key, add that to `{hook}` in a subclass of VerlAdapter"
                if hook == "overrides":
                    advice += ", or pass it with --set"
                message = f"the stack does not get through {route}: {located(error, self.adapter)}. {advice}"
                return Obstructed(message, raised(error, self.adapter), f"{advice}.")
            finally:
                del self.cache[f"obstacle {route}"]
            return None

        return self.once(f"obstacle {route}", attempt)

    @contextmanager
    def require_control_passes(
        self, route: str, plain_request: Callable[[], object], hook: str = "overrides"
    ) -> Iterator[None]:
        """What the stack raises is its answer only if it answers a plain request on the same route.

        Otherwise the cause may as well be something that the adapter replaced or left out.
        """
        try:
            yield
        except Exception as error:
            if not stack_raised(error, self.adapter):
                raise
            if _is_about_a_stand_in(error):
                raise NotAdapted(
                    f"the stack needs more of a stand-in than it has: {located(error, self.adapter)}"
                ) from error
            if REFUSES_A_LIBRARY.search(str(error)):
                raise WrongEnvironment(f"{OTHER_VERSIONS}: {located(error, self.adapter)}") from error
            if obstacle := self.obstacle(route, plain_request, hook):
                raise obstacle from error
            raise


def _is_about_a_stand_in(error: Exception) -> bool:
    owner = getattr(error, "obj", None) if isinstance(error, AttributeError) else None
    return type(owner).__module__.startswith("rlconform.")
