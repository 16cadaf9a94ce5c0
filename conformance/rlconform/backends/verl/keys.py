"""The suite's config keys are those of verl 0.9.1. This says how a checkout spells each, if it has it at all."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from rlconform.backends.verl.source import Source
from rlconform.protocol import Unsupported
from rlconform.protocol.request import Settings

# For a checkout that lacks a key: a part of it, and what older generations have there.
OLDER_SPELLINGS = (
    (r"^reward\.custom_reward_function", "custom_reward_function"),
    (r"^reward\.reward_manager\.name", "reward_model.reward_manager"),
    (r"^reward\.reward_kwargs", "reward_model.reward_kwargs"),
    (r"checkpoint\.save_contents$", "checkpoint.contents"),
    (r"^critic\.fsdp\.", "critic.model.fsdp_config."),
    (r"micro_batch_size_per_gpu$", "micro_batch_size"),
    (r"lr_scheduler_type$", "warmup_style"),
)
# What a checkout without the key does.
WITHOUT_THE_KEY: dict[str, Any] = {
    "filter_overlong_prompts": False,
    "loss_agg_mode": "token-mean",
    "loss_mode": "vanilla",
    "n": 1,
    "name": "naive",
    "shuffle": False,
    "tokenizer_path": None,
    "truncation": "error",
    "trust_remote_code": False,
    "use_dynamic_bsz": False,
    "use_remove_padding": False,
    "use_kl_in_reward": True,
    "use_kl_loss": False,
    "ppo_epochs": 1,
    "apply_chat_template_kwargs": {},
}
FREE_MAPPINGS = ["override_config", "apply_chat_template_kwargs", "reward_kwargs", "engine_kwargs"]
FREE_MAPPINGS += ["override_transformer_config", "override_ddp_config"]


class Keys:
    def __init__(self, config: Any, source: Source, clips_in_the_role: bool) -> None:
        from omegaconf import OmegaConf

        self.defaults: Any = OmegaConf.to_container(config)
        self.sources, self.clips_in_the_role = [source], clips_in_the_role

    def has(self, key: str) -> bool:
        """Whether its YAML files or its dataclasses declare the key, or its code looks for it."""
        node, parent = self.defaults, ""
        for name in key.split("."):
            if parent in FREE_MAPPINGS:
                return True
            if not isinstance(node, dict) or name not in node:
                if name in FREE_MAPPINGS:
                    return self._mentioned(rf"\.get\(\s*[\"']{name}[\"']")
                return name == key.rpartition(".")[2] and self._is_read(node, parent, name)
            node, parent = node[name], name
        return True

    def _mentioned(self, pattern: str) -> bool:
        return any(source.mentions(pattern) for source in self.sources)

    def _is_read(self, section: Any, parent: str, name: str) -> bool:
        from hydra.utils import get_object

        if isinstance(section, dict) and "_target_" in section:
            target = get_object(section["_target_"])
            if dataclasses.is_dataclass(target) and name in {field.name for field in dataclasses.fields(target)}:
                return True
        return bool(parent) and self._mentioned(rf"{parent}(_config)?\.get\(\s*[\"']{name}[\"']")

    def spelling(self, key: str) -> str | None:
        if self.clips_in_the_role and key.endswith(".optim.clip_grad"):
            key = key.replace("optim.clip_grad", "grad_clip")
        spellings = [key, *(re.sub(part, older, key) for part, older in OLDER_SPELLINGS)]
        return next(filter(self.has, dict.fromkeys(spellings)), None)

    def optional_keys(self, values: Mapping[str, Any]) -> Settings:
        """Those of `values` that the checkout has, as it spells them."""
        return {spelling: value for key, value in values.items() if (spelling := self.spelling(key))}

    def required_keys(self, values: Mapping[str, Any]) -> Settings:
        """The same, for a case that cannot do without any of them."""
        for key, value in values.items():
            if not self.spelling(key) and WITHOUT_THE_KEY.get(key.rpartition(".")[2], ...) != value:
                raise Unsupported(f"the stack has no key {key}")
        return self.optional_keys(values)
