"""The arguments of TRL's trainers and their configs, as the keys of generated jobs."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from rlconform.adapting.adapter import Adapter
from rlconform.backends.keys import chosen, has_vision
from rlconform.backends.schema import keys_of_dataclass, schema_of
from rlconform.backends.schema.names import Names
from rlconform.backends.trl.kinds import Kind
from rlconform.backends.trl.plug_ins import another_model, any_reward, plug_ins_of, processor_of
from rlconform.backends.trl.rows import forms_for, in_form
from rlconform.backends.trl.scripts import launches_of
from rlconform.backends.trl.settings import OWN, rl_run, run_of
from rlconform.backends.trl.trainers import USUAL
from rlconform.protocol.request import Settings
from rlconform.protocol.sweep import Schema
from rlconform.protocol.tokens import StoredRows

# The adapter tells a job's steps apart by these.
OURS = {"logging_steps", "logging_strategy", "use_vllm", "optim", "num_train_epochs", "max_steps"}
OURS |= {"use_transformers_continuous_batching", "use_transformers_paged"}  # Their cache takes all free memory.
# Where the laws apply, it reads these off the request's keys.
OF_THE_LAWS = {"num_generations", "num_iterations", "steps_per_generation", "temperature", "remove_unused_columns"}
OF_THE_LAWS |= {"generation_batch_size", "gradient_accumulation_steps", "per_device_train_batch_size"}
FORM, TEMPLATE = "given.train_dataset", "given.chat_template"
WITH_MARKERS = "qwen2_5"  # TRL finds the replies in no fixture's template.


def _templates() -> dict[str, Path]:
    """Of the models that it has code for, without their revisions."""
    import trl

    files = sorted(Path(trl.__file__).with_name("chat_templates").glob("*.jinja"))
    return {file.stem: file for file in files if not re.search(r"_(training|v\d+)$", file.stem)}


def parts_for(kind: Kind, model: str, files: list[StoredRows], keys: Settings) -> Settings:
    """What the trainer cannot do without, and what is `given` among the keys. Those are taken out."""
    parts = {"train_dataset": in_form(keys.pop(FORM, forms_for(kind)[0]), files, kind)}
    if "reward_funcs" in kind.parameters:
        parts["reward_funcs"] = any_reward
    if "teacher_model" in kind.parameters:
        parts["teacher_model"] = another_model(model)
    template = keys.pop(TEMPLATE, WITH_MARKERS if keys.get(f"{OWN}.assistant_only_loss") else None)
    if template or ".experimental." in kind.trainer.__module__:  # Several of those load none themselves.
        parts["processing_class"] = processor_of(model, parts)
    if template and not has_vision(model):  # Whose own has the tokens of its images.
        tokenizer = parts["processing_class"]
        tokenizer.chat_template = chosen(template, _templates()).read_text("utf-8")
        tokenizer.bos_token = tokenizer.bos_token or tokenizer.pad_token  # As the template's own tokenizer has one.
        if hasattr(kind.config, "max_length"):  # Some have a preamble of thousands of bytes.
            keys.setdefault(f"{OWN}.max_length", 8192)
    return parts


class Arguments(Adapter):
    def list_settings(self, entrypoint: str, config: Settings, engines: Any = None) -> Schema:
        """Of those that come from transformers, only the ones that TRL's own code has a word for."""
        keys, with_laws = {key: config[key] for key in config if not key.startswith("reward.")}, entrypoint == "v0"
        given = USUAL | (rl_run(keys) if with_laws else run_of(entrypoint, keys)).arguments
        names, found = self.once("names", lambda: Names(self.folders)), {}
        free = names.attributes - OURS - (OF_THE_LAWS if with_laws else set())
        for kind in map(Kind.named, ["rloo", "grpo"] if with_laws else [entrypoint]):
            for key in keys_of_dataclass(kind.config, OWN):
                if (name := key.name.partition(".")[2]) in free:
                    found[name] = replace(key, value=given.get(name, key.value))
        schema = schema_of(found.values(), names, [*plug_ins_of(kind, with_laws), *launches_of(entrypoint)])
        given_as: dict[str, list[Any]] = {FORM: forms_for(kind)[1:], TEMPLATE: [*_templates()]}
        schema["settings"] |= {"algorithm.adv_estimator": ["rloo"]} if with_laws else given_as
        return schema | {"text_only": not any(map(kind.reads, ("pixel_values", "images")))}
