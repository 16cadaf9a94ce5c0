"""What a stack's config takes by each route, and which of its keys the code reads."""

import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rlconform.adapting.adapter import stack_call
from rlconform.backends.keys import under
from rlconform.backends.verl_like.checkout import Part, as_override, model_keys
from rlconform.protocol.functions import python_files
from rlconform.protocol.request import Settings
from rlconform.resources import LLAMA
from rlconform.standins.probes import note_reading

# Their keys are handed to another program as they are, or are another engine's.
PASSED_ON = re.compile(r"_target_|.*kwargs|override_.*|.*profiler|.*_nsight_options|lora|megatron|turbo_config|veomni")
REFERENCE = re.compile(r"\$\{[^\n]*\}")
NO_READING = re.compile(r'"""(?s:.*?)"""|#.*|^    \w+: ', re.MULTILINE)


class Configs(Part):
    def configure(self, route: str, sections: dict[str, dict[str, Any]], keys: dict[str, list[str]]) -> Settings:
        """Set values in each section by one route, build the section's dataclass, and read its `keys` back.

        A section is null if it has no dataclass, and a key that the stack's config lacks is named under `lacking`.
        """
        from hydra.utils import get_object
        from omegaconf import OmegaConf

        named = {f"{section}.{key}" for section, names in [*sections.items(), *keys.items()] for key in names}
        lacking = sorted(key for key in named if key not in self.stack.optional_keys("v0", {key: None}))
        sections = {
            section: {key: value for key, value in given.items() if f"{section}.{key}" not in lacking}
            for section, given in sections.items()
        }
        values = {key: value for section, given in sections.items() for key, value in under(section, given).items()}
        values |= model_keys("v0", {"path": LLAMA})  # The critic's section loads it.
        declared = self.stack.unset("v0")
        with stack_call():
            if route == "command":
                command = [
                    as_override(key if OmegaConf.select(declared, key, default=...) is not ... else f"+{key}", value)
                    for key, value in values.items()
                ]
                config = self.adapter.compose("ppo_trainer", self.stack.command_line("v0", command))
            elif route == "yaml":
                config = self._compose_file({**self.stack.startup_keys("v0"), **values})
            else:
                config = self.stack.config("v0", {})
        read: dict[str, Any] = {"lacking": lacking}
        for section, wanted in keys.items():
            node = OmegaConf.select(config, section)
            if node is None or "_target_" not in node:
                read[section] = None
                continue
            with stack_call():
                if route == "dataclass":
                    given = {**self.constructor_needs(section), **sections.get(section, {})}
                    given |= self.nested_sections(node, LLAMA)
                    built = get_object(node["_target_"])(**given)
                else:
                    built = self.stack.public("omega_conf_to_dataclass")(node)
            read[section] = {key: getattr(built, key) for key in wanted if hasattr(built, key)}
        return read

    def nested_sections(self, node: Any, path: str) -> Settings:
        """Those that the section's dataclass cannot be built without."""
        return {"model": self.stack.model_config(path)} if "model" in node else {}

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
            return self.adapter.compose("mine", folder=folder)

    def unread_schema_keys(self, entrypoint: str, section: str) -> list[str]:
        from omegaconf import OmegaConf

        node = OmegaConf.select(self.stack.unset(entrypoint), section)
        names = self.stack.once("names read", lambda: names_read(self.adapter.folders))
        names |= set(re.findall(r"\w+", " ".join(REFERENCE.findall(OmegaConf.to_yaml(self.stack.unset(entrypoint))))))
        keys = _leaves(section, OmegaConf.to_container(node)) if OmegaConf.is_dict(node) else ()
        return sorted(key for key in keys if key.rpartition(".")[2] not in names)


def _leaves(prefix: str, node: Any) -> Iterator[str]:
    for name, value in node.items():
        if PASSED_ON.fullmatch(name):
            continue
        if isinstance(value, dict):
            yield from _leaves(f"{prefix}.{name}", value)
        else:
            yield f"{prefix}.{name}"


def names_read(folders: Sequence[Path]) -> set[str]:
    """Each word of its code outside of comments and of the declarations of fields, and each that its YAML refers to."""
    note_reading("(?s).+")
    names = set[str]()
    for file in (file for folder in folders for file in python_files(folder)):
        code = re.sub(NO_READING, "", file.read_text("utf-8", errors="replace"))
        names.update(re.findall(r"\w+", code))
    for file in (file for folder in folders for file in folder.rglob("*.yaml")):
        for reference in REFERENCE.findall(file.read_text("utf-8", errors="replace")):
            names.update(re.findall(r"\w+", reference))
    return names
