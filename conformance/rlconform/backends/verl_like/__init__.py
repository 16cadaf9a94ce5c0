"""The config, wiring and family operations of any stack that keeps verl's Hydra config and public names."""

import dataclasses
import functools
import json
import pickle
import shutil
import sys
import tempfile
import types
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from rlconform.backends.adapter import Adapter, stack_call
from rlconform.backends.intercept import forget_custom_code, logging_from, recording, takes
from rlconform.backends.verl_like.speedups import speed_up_configs
from rlconform.protocol import NotAdapted, Unsupported
from rlconform.protocol.offers import Description
from rlconform.protocol.request import Settings
from rlconform.protocol.startup import Builder, Wiring
from rlconform.protocol.tokens import StoredRows, Stream
from rlconform.resources import FIXTURES

DATASETS: list[dict[str, Any]] = []  # What each `RecordingDataset` of the current request was given.
SHARED_MEMORY = Path("/dev/shm")


def schema_of(entrypoint: str) -> str:
    return "sft_trainer_engine" if entrypoint == "sft" else "ppo_trainer"


def under(section: str, values: Mapping[str, Any]) -> Settings:
    return {f"{section}.{key}": value for key, value in values.items()}


def model_keys(entrypoint: str, values: Mapping[str, Any]) -> Settings:
    return under("model" if entrypoint == "sft" else "actor_rollout_ref.model", values)


def as_override(key: str, value: Any) -> str:
    return f"{key}={json.dumps(value)}"


class VerlLike(Adapter):
    """A subclass supplies the methods that raise `NotImplementedError`."""

    def compose(self, name: str, command: Sequence[str] = (), folder: str | None = None) -> Any:
        """The stack's config `name`, or the user's file of that name in `folder`, under a command line."""
        raise NotImplementedError

    def required(self, entrypoint: str) -> Settings:
        """The keys without which the entrypoint does not start here."""
        raise NotImplementedError

    def start(self, entrypoint: str, config: Any) -> dict[str, Any]:
        """Run the entrypoint until it would load weights. Returns each part that holds a tokenizer, by name."""
        raise NotImplementedError

    def public(self, name: str) -> Any:
        """The stack's class or function of that name."""
        raise NotImplementedError

    def load_processor(self, path: str, **options: Any) -> Any:
        """As the author of a model config's subclass would load it."""
        raise NotImplementedError

    def present(self, entrypoint: str, values: Mapping[str, Any]) -> Settings:
        """Of keys that the adapter would like to set, those that the stack has, as it spells them."""
        return dict(values)

    def asked(self, entrypoint: str, values: Mapping[str, Any]) -> Settings:
        """The same for keys that a case depends on. One that the stack lacks makes the case `unsupported`."""
        return dict(values)

    def needs_of(self, name: str) -> Settings:
        """The config keys without which an estimator or a loss does not run."""
        return {}

    def describe(self) -> Description:
        speed_up_configs()
        return super().describe() | {"config": "verl"}

    def unset(self, entrypoint: str) -> Any:
        """The entrypoint's config with no key set."""
        schema = schema_of(entrypoint)
        return pickle.loads(self.once(schema, lambda: pickle.dumps(self.compose(schema))))

    def config(self, entrypoint: str, values: Mapping[str, Any]) -> Any:
        """What `compose` gives for `++key=value`, many times as fast."""
        from omegaconf import OmegaConf

        config = self.unset(entrypoint)
        for key, value in [*self.required(entrypoint).items(), *self.asked(entrypoint, values).items()]:
            OmegaConf.update(config, key, value, force_add=True)
        return config

    def command_line(self, entrypoint: str, command: Sequence[str]) -> list[str]:
        return [*(f"++{as_override(*item)}" for item in self.required(entrypoint).items()), *command]

    # Operations

    def configure(self, route: str, sections: dict[str, dict[str, Any]], keys: dict[str, list[str]]) -> Settings:
        """Set values in each section by one route, build the section's dataclass, and read its `keys` back.

        A section is null if it has no dataclass, and a key that the stack's config lacks is named under `lacking`.
        """
        from hydra.utils import get_object
        from omegaconf import OmegaConf

        named = {f"{section}.{key}" for section, names in [*sections.items(), *keys.items()] for key in names}
        lacking = sorted(key for key in named if key not in self.present("v0", {key: None}))
        sections = {
            section: {key: value for key, value in given.items() if f"{section}.{key}" not in lacking}
            for section, given in sections.items()
        }
        values = {key: value for section, given in sections.items() for key, value in under(section, given).items()}
        llama = str(FIXTURES / "checkpoints" / "llama")
        values |= model_keys("v0", {"path": llama})  # The critic's section loads it.
        declared = self.unset("v0")
        with stack_call():
            if route == "command":
                command = [
                    as_override(key if OmegaConf.select(declared, key, default=...) is not ... else f"+{key}", value)
                    for key, value in values.items()
                ]
                config = self.compose("ppo_trainer", self.command_line("v0", command))
            elif route == "yaml":
                config = self._compose_file({**self.required("v0"), **values})
            else:
                config = self.config("v0", {})
        read: dict[str, Any] = {"lacking": lacking}
        for section, wanted in keys.items():
            node = OmegaConf.select(config, section)
            if node is None or "_target_" not in node:
                read[section] = None
                continue
            with stack_call():
                if route == "dataclass":
                    given = {**self.constructor_needs(section), **sections.get(section, {})}
                    given |= self.nested_sections(node, llama)
                    built = get_object(node["_target_"])(**given)
                else:
                    built = self.public("omega_conf_to_dataclass")(node)
            read[section] = {key: getattr(built, key) for key in wanted if hasattr(built, key)}
        return read

    def nested_sections(self, node: Any, path: str) -> Settings:
        """Those that the section's dataclass cannot be built without."""
        return {"model": self.model_config(path)} if "model" in node else {}

    def constructor_needs(self, section: str) -> Settings:
        """The arguments that the section's dataclass has no default for."""
        return {}

    def _compose_file(self, values: Mapping[str, Any]) -> Any:
        from omegaconf import OmegaConf

        content = OmegaConf.create({"defaults": ["ppo_trainer", "_self_"]})
        for key, value in values.items():
            OmegaConf.update(content, key, value)
        with tempfile.TemporaryDirectory() as folder:
            OmegaConf.save(content, Path(folder, "mine.yaml"))
            return self.compose("mine", folder=folder)

    def launch(self, entrypoint: str, model: str, command: list[str]) -> None:
        """Start from a command line, and stop where training would begin."""
        paths = model_keys(entrypoint, {"path": model}) | self.recorded_data(entrypoint)
        ours = [f"++{as_override(*item)}" for item in paths.items()]
        self.config(entrypoint, {})  # The stack may have no such entrypoint.
        with stack_call():
            config = self.compose(schema_of(entrypoint), self.command_line(entrypoint, [*ours, *command]))
        self.start(entrypoint, config)

    def recorded_data(self, entrypoint: str = "v0") -> Settings:
        DATASETS.clear()
        custom_cls = {"path": str(Path(__file__).with_name("recorder.py")), "name": "RecordingDataset"}
        return under("data.custom_cls", custom_cls) | {"data.train_files": "train", "data.val_files": "validation"}

    def wire(
        self,
        entrypoint: str,
        model: Settings,
        data: Settings | None = None,
        subclass: Settings | None = None,
        read: Sequence[str] = (),
    ) -> Wiring:
        """Start the entrypoint, and report the tokenizer and processor that each of its parts was given."""
        from transformers import AutoProcessor

        from rlconform.oracles.loading import observe

        forget_custom_code(model.get("external_lib"))
        if subclass is not None:
            self.asked(entrypoint, model_keys(entrypoint, {"_target_": ""}))
            model = {**model, "_target_": self._subclass(**subclass)}
        values = self.recorded_data(entrypoint) | under("data", data or {}) | model_keys(entrypoint, model)
        with recording(AutoProcessor, "from_pretrained") as processor_calls:
            parts = self.start(entrypoint, self.config(entrypoint, values))
        datasets = zip(("training set", "validation set"), [] if entrypoint == "reward" else DATASETS, strict=False)
        holders = {name: types.SimpleNamespace(**dataset) for name, dataset in datasets} | parts

        seen: dict[tuple[int, int], Any] = {}
        for holder in holders.values():
            if (pair := (id(holder.tokenizer), id(holder.processor))) not in seen:
                seen[pair] = observe(holder.tokenizer, holder.processor)
        folders = {name: getattr(holder.tokenizer, "name_or_path", None) for name, holder in holders.items()}
        folders |= {f"{name}'s weights": part.local_path for name, part in parts.items() if hasattr(part, "local_path")}
        if model.get("use_shm"):
            _remove_copies(set(folders.values()))
        held: dict[str, Any] = {
            name: dict(seen[id(holder.tokenizer), id(holder.processor)]) for name, holder in holders.items()
        }
        for name, holder in holders.items():
            if held[name]["prompt"] is None and not self.renders_with_processor(name):
                held[name]["prompt"] = observe(holder.tokenizer, None)["prompt"]
        return {
            "parts": held,
            "folders": folders,
            "datasets": [{"files": given.get("files"), "max_samples": given.get("max_samples")} for given in DATASETS],
            "use_fast": [call.get("use_fast") for call in processor_calls],
            "read": {name: {key: _attribute(part, key) for key in read} for name, part in parts.items()},
        }

    def renders_with_processor(self, part: str) -> bool:
        return True

    def model_config(self, path: str) -> Any:
        build = self.public("omega_conf_to_dataclass")
        return self.once(f"model {path}", lambda: build(self.config("sft", {"model.path": path}).model))

    def sft_dataset(self, model: str, files: list[StoredRows], config: Settings) -> list[Stream]:
        from rlconform.backends.scripted import write_files
        from rlconform.oracles.media import summarise

        data = self.config("sft", config | {"data.train_files": write_files(files)}).data
        loaded = self.model_config(model)
        create = self.public("create_sft_dataset")
        if loaded.processor and not takes(create, "processor"):
            raise Unsupported("the stack has no processor in its SFT dataset")
        processor = {"processor": loaded.processor} if takes(create, "processor") else {}
        dataset = create(data.train_files, data, loaded.tokenizer, **processor)
        return [
            {
                "ids": item["input_ids"],
                "mask": item["loss_mask"],
                "features": summarise(item.get("multi_modal_inputs", {})),
            }
            for item in (dataset[index] for index in range(len(dataset)))
        ]

    def _subclass(self, add_token: str | None = None, use_fast: bool | None = None) -> str:
        """A `_target_` for a subclass of the stack's model config, as a user would write one."""
        base = self.public("HFModelConfig")

        def finish(config: Any) -> None:
            base.__post_init__(config)
            if add_token:
                config.tokenizer.add_tokens([add_token])
            if use_fast is not None:
                config.processor = self.load_processor(config.local_tokenizer_path, use_fast=use_fast)

        module = sys.modules["users_module"] = types.ModuleType("users_module")
        members = {"__post_init__": finish, "__module__": module.__name__}
        vars(module)["UsersModelConfig"] = dataclasses.dataclass(type("UsersModelConfig", (base,), members))
        return "users_module.UsersModelConfig"

    def choose_builder(
        self, model_type: str | None, processor: str, family: str = "auto", name: str = "", log_level: str = "WARNING"
    ) -> Builder:
        """Create a Continuous Token builder from stand-ins. `processor` is "multimodal", "text" or "none"."""
        create = self.public("create_continuous_token_builder")
        if not takes(create, "hf_model_type"):
            raise Unsupported("the stack does not choose its Continuous Token builder by model_type")
        tokenizer = types.SimpleNamespace(
            name_or_path=name,
            encode=lambda text, **_: [zlib.crc32(text.encode()) % 50_000],
            convert_tokens_to_ids=lambda token: zlib.crc32(token.encode()) % 50_000,
        )
        processors = {"multimodal": types.SimpleNamespace(image_processor=object()), "text": tokenizer, "none": None}
        with logging_from(self.package, log_level):
            try:
                builder = create(
                    tokenizer, model_family=family, hf_model_type=model_type, processor=processors[processor]
                )
            except AttributeError as error:
                if any(error.obj is stand_in for stand_in in (tokenizer, processors["multimodal"])):
                    raise NotAdapted("this builder cannot be created from a stand-in tokenizer") from error
                raise
            inferred = self.public("infer_continuous_token_model_family")(hf_model_type=model_type)
        classes = [cls.__name__ for cls in type(builder).__mro__[:-1]]
        return {"family": inferred.value, "classes": classes, "multimodal": builder.supports_multimodal()}


def _attribute(value: Any, dotted: str) -> Any:
    return functools.reduce(lambda inner, name: getattr(inner, name, None), dotted.split("."), value)


def _remove_copies(folders: set[str | None]) -> None:
    """Stacks leave their copies in shared memory. These were made for this run's scratch checkpoint."""
    for folder in (Path(folder) for folder in folders if folder):
        if folder.is_relative_to(SHARED_MEMORY) and not folder.is_relative_to(Path.cwd().parent):
            shutil.rmtree(folder, ignore_errors=True)
            with suppress(OSError):
                folder.parent.rmdir()
