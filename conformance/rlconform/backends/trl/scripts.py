"""A trainer that starts as under `trl sft`: through its script, from flags or from a config file."""

import argparse
import importlib
import importlib.util
import json
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

from rlconform.adapting.adapter import stack_call
from rlconform.backends.trl.rows import as_a_folder
from rlconform.protocol import Unsupported
from rlconform.protocol.request import Settings
from rlconform.standins import tap

LAUNCHES = ("flags", "config-file", "flags-with-lora")


def launches_of(kind: str) -> tuple[str, ...]:
    return LAUNCHES if importlib.util.find_spec(f"trl.scripts.{kind}") else ()


def _in_place_of(parts: Settings, model: str) -> Settings:
    """The script's arguments for what the trainer would be handed."""
    if tokenizer := parts.get("processing_class"):
        tokenizer.save_pretrained(model := shutil.copytree(model, tempfile.mkdtemp(dir=Path.cwd()), dirs_exist_ok=True))
    rows = parts["train_dataset"]
    arguments: Settings = {"model_name_or_path": model, "dtype": "float32", "dataset_name": as_a_folder(rows)}
    arguments["dataset_streaming"] = not hasattr(rows, "__len__")
    if reward := parts.get("reward_funcs"):
        arguments["reward_funcs"] = [f"{reward.__module__}.{reward.__name__}"]
    if teacher := parts.get("teacher_model"):
        arguments["teacher_model_name_or_path"] = teacher
    return arguments


def flags_of(arguments: Settings) -> Iterator[str]:
    """No flag can say None or an empty list."""
    for name, value in arguments.items():
        if value not in (None, []):
            yield f"--{name}"
            for each in value if isinstance(value, list) else [value]:
                yield each if isinstance(each, str) else json.dumps(each)


def _refuse(_: argparse.ArgumentParser, message: str) -> NoReturn:
    raise ValueError(message)


def launch(way: str, kind: str, model: str, parts: Settings, arguments: Settings, callback: Any) -> None:
    import transformers.trainer
    import yaml

    if way not in launches_of(kind):
        raise Unsupported(f"the stack has no script for its {kind} trainer")
    script, arguments = importlib.import_module(f"trl.scripts.{kind}"), _in_place_of(parts, model) | arguments
    if way == "flags-with-lora":
        task = "SEQ_CLS" if kind == "reward" else "CAUSAL_LM"
        arguments |= {"use_peft": True, "lora_target_modules": ["q_proj", "v_proj"], "lora_task_type": task}
    words = list(flags_of(arguments))
    if way == "config-file":
        file = Path(tempfile.mkdtemp(dir=Path.cwd()), "job.yaml")
        file.write_text(yaml.safe_dump(arguments), "utf-8")
        words = ["--config", str(file)]
    callbacks = [*transformers.trainer.DEFAULT_CALLBACKS, callback]
    with (
        tap(argparse.ArgumentParser, error=_refuse),
        tap(transformers.trainer, DEFAULT_CALLBACKS=callbacks),
        stack_call(),
    ):
        script.main(*script.make_parser().parse_args_and_config(words))
