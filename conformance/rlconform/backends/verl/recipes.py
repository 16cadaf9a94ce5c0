"""A checkout's launch scripts, and a user's job through verl's own start."""

import importlib
import re
import runpy
import types
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

from rlconform.backends.intercept import takes
from rlconform.backends.verl.engines import installed
from rlconform.backends.verl.entrypoints import Entrypoints
from rlconform.backends.verl_like.commands import Program
from rlconform.backends.verl_like.rehearsal import REWARD_PATH, Rehearsing, Started


class Recipes(Entrypoints, Rehearsing):
    def recipes(self) -> dict[str, str]:
        root = self.config_folder.parents[2]
        scripts = sorted(root.glob("examples/**/*.sh")) if self.source else []
        return {
            str(path.relative_to(root)): str(path)
            for path in scripts
            if path.is_file() and "verl.trainer." in path.read_text(errors="replace")
        }

    def modules(self) -> dict[str, Path]:
        return self.code.files

    def spelling(self, key: str) -> str:
        return self.keys("v0").spelling(key) or key

    def knows_word(self, word: str, kind: str) -> bool:
        within = "verl." if kind in ("reward_managers", "tool_formats", "inference_engines") else "verl.trainer.ppo."
        texts = (text for module, text in self.code.texts.items() if module.startswith(within))
        return any(f'"{word}"' in text or f"'{word}'" in text for text in texts)

    def rounds_batches(self) -> bool:
        return self.has_legacy_workers

    def unread_keys(self, arguments: Sequence[str], config: Any) -> list[str]:
        """Those whose name is nowhere in verl's code. What a mapping of free keys holds is passed on, not read."""
        words = self.once("words", lambda: set(re.findall(r"\w+", " ".join(self.code.texts.values()))))
        keys = [argument.lstrip("+~").partition("=")[0] for argument in arguments if "=" in argument]
        return [
            key
            for key in keys
            if "." in key
            and key.rpartition(".")[2] not in words
            and not re.search(r"kwargs|override_|env_vars|hydra|@|turbo_config|\.lora\.", key)
        ]

    def start_program(self, program: Program, entrypoint: str, config: Any) -> Started:
        if entrypoint == "sft":
            model = self.start(entrypoint, config)["engine"]
            create = self.public("create_sft_dataset")
            processor = {"processor": model.processor} if takes(create, "processor") else {}
            splits = filter(None, (config.data.train_files, config.data.val_files))
            datasets = [create(files, config.data, model.tokenizer, **processor) for files in splits]
            return Started(model.tokenizer, model.processor, datasets)
        try:
            module: Any = importlib.import_module(program.module)
        except ModuleNotFoundError as error:
            if not program.file or not f"{program.module}.".startswith(f"{error.name}."):
                raise
            module = types.SimpleNamespace(**runpy.run_path(str(program.file)))  # It is started by its path.
        main = types.SimpleNamespace(**vars(module) | {"main": getattr(module, program.function)})
        with (
            self.blamed_only_if("its start", lambda: self.trainer("v0", self.plain_config("v0"))),
            mock.patch.object(self, "main_module", return_value=main),
            mock.patch("ray.init"),
            installed("vllm"),  # Validation asks it for the ranks that LoRA may have.
        ):
            trainer = self.trainer(entrypoint, config)
        datasets = [getattr(trainer, name, None) for name in ("train_dataset", "val_dataset")]
        return Started(
            getattr(trainer, self.member(trainer, "tokenizer")), getattr(trainer, "processor", None), datasets
        )

    def reward_function(self, config: Any) -> Callable[..., Any]:
        if self.value_of(config, REWARD_PATH):
            return self.public("get_custom_reward_fn")(config)
        return self.public("default_compute_score" if self.has("default_compute_score") else "_default_compute_score")
