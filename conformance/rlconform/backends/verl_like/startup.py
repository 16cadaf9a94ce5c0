"""A stack's entrypoints up to where they would load weights, and what they build on the way."""

import dataclasses
import functools
import shutil
import sys
import types
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from rlconform.adapting.adapter import stack_call
from rlconform.backends.intercept import forget_custom_code, logging_from, recording, takes
from rlconform.backends.keys import under
from rlconform.backends.scripted import write_files
from rlconform.backends.verl_like.checkout import Part, as_override, model_keys
from rlconform.oracles.media import summarise
from rlconform.protocol import NotAdapted, Unsupported
from rlconform.protocol.request import Settings
from rlconform.protocol.startup import Builder, Wiring
from rlconform.protocol.tokens import StoredRows, Stream
from rlconform.standins import StandIn

DATASETS = StandIn("datasets", "ones that only note what they are given")
SHARED_MEMORY = Path("/dev/shm")


def dataset_made(**_: Any) -> None:
    """A `RecordingDataset` calls this, and `wire` listens."""
    DATASETS.use()


class Startup(Part):
    def start(self, entrypoint: str, config: Any) -> dict[str, Any]:
        """Run the entrypoint until it would load weights. Returns each part that holds a tokenizer, by name.

        Where the stack takes no `RecordingDataset`, `datasets` has the tokenizer and the processor of each of its own.
        """
        raise NotImplementedError

    def launch(self, entrypoint: str, model: str, command: list[str]) -> None:
        """Start from a command line, and stop where training would begin."""
        paths = model_keys(entrypoint, {"path": model}) | self.recorded_data(entrypoint)
        ours = [f"++{as_override(*item)}" for item in paths.items()]
        self.stack.config(entrypoint, {})  # The stack may have no such entrypoint.
        with stack_call():
            config = self.stack.composed(entrypoint, self.stack.command_line(entrypoint, [*ours, *command]))
        self.start(entrypoint, config)

    def recorded_data(self, entrypoint: str = "v0") -> Settings:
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
            self.stack.required_keys(entrypoint, model_keys(entrypoint, {"_target_": ""}))
            model = {**model, "_target_": self._subclass(**subclass)}
        values = self.recorded_data(entrypoint) | under("data", data or {}) | model_keys(entrypoint, model)
        with (
            recording(AutoProcessor, "from_pretrained") as processor_calls,
            recording(sys.modules[__name__], "dataset_made") as recorded,
        ):
            parts = self.start(entrypoint, self.stack.config(entrypoint, values))
        made = parts.pop("datasets", recorded)
        datasets = zip(("training set", "validation set"), [] if entrypoint == "reward" else made, strict=False)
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
            "datasets": [{"files": given.get("files"), "max_samples": given.get("max_samples")} for given in made],
            "use_fast": [call.get("use_fast") for call in processor_calls],
            "read": {name: {key: _attribute(part, key) for key in read} for name, part in parts.items()},
        }

    def renders_with_processor(self, part: str) -> bool:
        return True

    def sft_dataset(self, model: str, files: list[StoredRows], config: Settings) -> list[Stream]:
        data = self.stack.config("sft", config | {"data.train_files": write_files(files)}).data
        loaded = self.stack.model_config(model)
        create = self.stack.public("create_sft_dataset")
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
        base = self.stack.public("HFModelConfig")

        def finish(config: Any) -> None:
            base.__post_init__(config)
            if add_token:
                config.tokenizer.add_tokens([add_token])
            if use_fast is not None:
                config.processor = self.stack.load_processor(config.local_tokenizer_path, use_fast=use_fast)

        module = sys.modules["users_module"] = types.ModuleType("users_module")
        members = {"__post_init__": finish, "__module__": module.__name__}
        vars(module)["UsersModelConfig"] = dataclasses.dataclass(type("UsersModelConfig", (base,), members))
        return "users_module.UsersModelConfig"

    def choose_builder(
        self, model_type: str | None, processor: str, family: str = "auto", name: str = "", log_level: str = "WARNING"
    ) -> Builder:
        """Create a Continuous Token builder from stand-ins. `processor` is "multimodal", "text" or "none"."""
        create = self.stack.public("create_continuous_token_builder")
        if not takes(create, "hf_model_type"):
            raise Unsupported("the stack does not choose its Continuous Token builder by model_type")
        tokenizer = types.SimpleNamespace(
            name_or_path=name,
            encode=lambda text, **_: [zlib.crc32(text.encode()) % 50_000],
            convert_tokens_to_ids=lambda token: zlib.crc32(token.encode()) % 50_000,
        )
        processors = {"multimodal": types.SimpleNamespace(image_processor=object()), "text": tokenizer, "none": None}
        with logging_from(self.stack.package, log_level):
            try:
                builder = create(
                    tokenizer, model_family=family, hf_model_type=model_type, processor=processors[processor]
                )
            except AttributeError as error:
                if any(error.obj is stand_in for stand_in in (tokenizer, processors["multimodal"])):
                    raise NotAdapted("this builder cannot be created from a stand-in tokenizer") from error
                raise
            inferred = self.stack.public("infer_continuous_token_model_family")(hf_model_type=model_type)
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
