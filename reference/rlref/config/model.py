"""The one authority for the tokenizer, the processor, the model config and the generation config."""

import importlib
import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from transformers import AutoConfig, AutoProcessor, AutoTokenizer, GenerationConfig, ProcessorMixin
from transformers.utils import cached_file

from rlref.config.section import Between, Count, Positive, Section
from rlref.errors import ConfigError, first_line
from rlref.fs import copy_to_local

logger = logging.getLogger(__name__)

PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")


@dataclass
class HFModelConfig(Section):
    """Where a model lives and how to load it. Every component takes its tokenizer and processor from here.

    To change what they all get, subclass it, extend `__post_init__`, and name the subclass in `_target_`.
    """

    path: str = "~/models/deepseek-llm-7b-chat"  # A folder or a Hub id.
    hf_config_path: str | None = None  # Defaults to `path`.
    tokenizer_path: str | None = None  # Defaults to `path`.
    load_tokenizer: bool = True
    use_shm: bool = False
    trust_remote_code: bool = False  # The only key that lets a checkpoint's own Python run.
    custom_chat_template: str | None = None
    external_lib: str | list[str] | None = None  # Modules to import first, which may register models or losses.
    override_config: dict[str, Any] = field(default_factory=dict)
    enable_gradient_checkpointing: bool = True
    lora_rank: Annotated[int, Between(0)] = 0
    lora_alpha: Count | Positive = 16
    target_modules: str | list[str] | None = "all-linear"
    target_parameters: list[str] | None = None  # Such as experts, which are no modules.
    exclude_modules: str | list[str] | None = None
    lora_adapter_path: str | None = None  # An adapter to train on. Its own settings take the place of those above.

    def __post_init__(self) -> None:
        super().__post_init__()
        self.local_tokenizer_path: str | None = None
        self.tokenizer: Any = None
        self.processor: Any = None
        with self._loading("external_lib"):
            import_external_libs(self.external_lib)
        with self._loading("path"):
            self.local_path = copy_to_local(self.path, use_shm=self.use_shm)
        with self._loading("hf_config_path" if self.hf_config_path else "path"):
            self.hf_config_path = self.hf_config_path or self.path
            self.local_hf_config_path = copy_to_local(self.hf_config_path, use_shm=self.use_shm)
            self.hf_config = self._load(AutoConfig, self.local_hf_config_path, "config.json")
            self.saved_pad_id = getattr(self.hf_config.get_text_config(), "pad_token_id", None)
            self.generation_config = self._load_generation_config()
        with self._loading("tokenizer_path" if self.tokenizer_path else "path"):
            self.tokenizer_path = self.tokenizer_path or self.path
            if self.load_tokenizer:
                self.local_tokenizer_path = copy_to_local(self.tokenizer_path, use_shm=self.use_shm)
                self.tokenizer = self._load_tokenizer(self.local_tokenizer_path)
                self.processor = self._load_processor(self.local_tokenizer_path)
                self._share_chat_template()
                for name in ("bos_token_id", "eos_token_id", "pad_token_id"):
                    setattr(self.hf_config, name, getattr(self.tokenizer, name))
        _override(self.hf_config, self.override_config.get("model_config", self.override_config))
        self.architectures = self.hf_config.architectures

    def get_processor(self) -> Any:
        """Whichever renders conversations: the processor if there is one, else the tokenizer."""
        return self.tokenizer if self.processor is None else self.processor

    @property
    def stop_token_ids(self) -> list[int]:
        """Those that the checkpoint's generation config names."""
        named = self.generation_config.eos_token_id
        return [named] if isinstance(named, int) else list(named or ())

    @contextmanager
    def _loading(self, key: str) -> Iterator[None]:
        """Blame `key` for whatever goes wrong: transformers raises many types for a damaged file."""
        try:
            yield
        except Exception as error:
            source = getattr(self, key)
            if not self.trust_remote_code and "trust_remote_code" in str(error):
                problem = f"{source} needs its own Python code to load. If you trust it, set this key to true."
                raise ConfigError("trust_remote_code", f"{problem} (data.trust_remote_code is not read.)") from error
            raise ConfigError(key, f"cannot load {source}: {first_line(error)}") from error

    def _load(self, auto_class: Any, source: str, *settings_files: str) -> Any:
        """`from_pretrained`, which for some model types swaps untrusted code for a stock class without a word."""
        loaded = auto_class.from_pretrained(source, trust_remote_code=self.trust_remote_code)
        custom = any(auto_class.__name__ in _settings(source, name).get("auto_map", ()) for name in settings_files)
        if custom and not self.trust_remote_code:
            logger.warning(
                "%s has custom code for its %s, but the model config's trust_remote_code is false. "
                "The stock %s stands in for it, and may behave differently.",
                *(source, auto_class.__name__.removeprefix("Auto").lower(), type(loaded).__name__),
            )
        return loaded

    def _load_generation_config(self) -> Any:
        if _settings(self.local_hf_config_path, "generation_config.json"):
            return GenerationConfig.from_pretrained(self.local_hf_config_path)
        return GenerationConfig.from_model_config(self.hf_config)

    def _load_tokenizer(self, source: str) -> Any:
        tokenizer = self._load(AutoTokenizer, source, "tokenizer_config.json")
        names = {*tokenizer.vocab_files_names.values(), "tokenizer.json"}
        has_files = any(cached_file(source, name, _raise_exceptions_for_missing_entries=False) for name in names)
        if not has_files and not tokenizer.encode("a 0", add_special_tokens=False):  # It loads with no vocabulary.
            raise ValueError("it holds no tokenizer files. Name a folder that does in tokenizer_path.")
        if tokenizer.pad_token_id is None:
            logger.info("%s has no pad token. Padding with %r.", source, tokenizer.eos_token)
            tokenizer.pad_token = tokenizer.eos_token
        return tokenizer

    def _load_processor(self, tokenizer_source: str) -> Any:
        """The processor beside the tokenizer, else the model's. One that is there and fails to load is an error."""
        for source in dict.fromkeys((tokenizer_source, self.local_path)):
            if not any(_settings(source, name) for name in PROCESSOR_FILES):
                continue
            processor = self._load(AutoProcessor, source, *PROCESSOR_FILES)
            if not isinstance(processor, ProcessorMixin):
                raise ValueError(f"its processor files load as a {type(processor).__name__}. Check processor_class.")
            if source != tokenizer_source:
                processor.chat_template = self.tokenizer.chat_template or processor.chat_template
            processor.tokenizer = self.tokenizer
            return processor
        if getattr(self.hf_config, "vision_config", None) is not None:
            logger.warning("%s is a vision model with no processor files. It can take only text.", self.path)
        return None

    def _share_chat_template(self) -> None:
        """One template for both: the config's, else the processor's, else the tokenizer's."""
        template = self.custom_chat_template or self.get_processor().chat_template or self.tokenizer.chat_template
        self.tokenizer.chat_template = self.get_processor().chat_template = template


def import_external_libs(external_libs: str | list[str] | None) -> None:
    for name in [external_libs] if isinstance(external_libs, str) else external_libs or []:
        importlib.import_module(name)


def _settings(source: str, name: str) -> dict[str, Any]:
    """One JSON file of a checkpoint, or {} if it has none."""
    path = cached_file(source, name, _raise_exceptions_for_missing_entries=False)
    try:
        return json.loads(Path(path).read_bytes()) if path else {}
    except ValueError as error:
        raise ValueError(f"{name} is not valid JSON ({error}).") from error


def _override(config: Any, overrides: Mapping[str, Any]) -> None:
    text_config = getattr(config, "text_config", None)
    for key, value in overrides.items():
        if hasattr(text_config, key) and not hasattr(config, key):
            problem = f"{config.model_type} keeps this in its text model. Set override_config.text_config.{key}."
            raise ConfigError(f"override_config.{key}", problem)
        current = getattr(config, key, None)
        if key == "attn_implementation":
            config._attn_implementation = value
        elif isinstance(value, Mapping) and isinstance(current, Mapping):
            setattr(config, key, {**current, **value})
        elif isinstance(value, Mapping) and current is not None:
            _override(current, value)
        else:
            if not hasattr(config, key):
                logger.warning("override_config sets %r, which %s does not have.", key, type(config).__name__)
            setattr(config, key, value)
