"""Shortcuts in the libraries that read configs and tokenizers. Starting an entrypoint is mostly their time."""

import copy
import functools
import io
import pickle
from pathlib import Path
from typing import Any

from rlconform.resources import LLAMA
from rlconform.standins import StandIn

CACHES = StandIn("config caches", "in OmegaConf, which change no value")
ONE_TOKENIZER = StandIn("one tokenizer", "the same files are loaded once")


@functools.cache
def speed_up_configs() -> None:
    from omegaconf import OmegaConf, base, grammar_parser
    from transformers import PretrainedConfig

    load = OmegaConf.load
    parsed = functools.cache(lambda text: pickle.dumps(load(io.StringIO(text))))

    def load_once(file: Any) -> Any:
        return pickle.loads(parsed(file.read() if hasattr(file, "read") else Path(file).read_text("utf-8")))

    def copy_metadata(metadata: Any, memo: Any) -> Any:
        """Only two of its fields can be changed in place."""
        twin = object.__new__(type(metadata))
        vars(twin).update(vars(metadata), flags=dict(metadata.flags or {}))
        cache = metadata.resolver_cache
        twin.resolver_cache = copy.deepcopy(cache, memo) if cache else cache.copy()
        return twin

    # The same few files and interpolations are parsed, and the whole config is copied, hundreds of times a request.
    CACHES.install(OmegaConf, load=load_once)
    CACHES.install(base, parse=functools.cache(grammar_parser.parse))
    CACHES.install(base.Metadata, __deepcopy__=copy_metadata)
    CACHES.install(PretrainedConfig, __repr__=object.__repr__)  # It is formatted for a log line that is off.


def load_a_model() -> None:
    """The first one in a process has transformers import and index hundreds of modules."""
    import transformers

    transformers.AutoTokenizer.from_pretrained(LLAMA)
    transformers.AutoModelForCausalLM.from_pretrained(LLAMA)
    for name in ("MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING", "MODEL_FOR_CAUSAL_LM_MAPPING"):
        getattr(transformers, name, {}).keys()


def loading_tokenizers_once() -> Any:
    """A job loads its own a dozen times. Each caller gets a copy of all but the vocabulary."""
    from transformers import AutoTokenizer

    load, loaded = AutoTokenizer.from_pretrained, dict[str, Any]()

    def load_once(path: Any, *args: Any, **options: Any) -> Any:
        asked = {name: value for name, value in options.items() if value not in (None, "") and name[0] != "_"}
        if (key := repr([Path(path, "tokenizer_config.json").resolve(), args, sorted(asked.items())])) not in loaded:
            loaded[key] = load(path, *args, **options)
        twin = object.__new__(type(loaded[key]))
        vars(twin).update(
            {name: copy.copy(v) if type(v) in (dict, list) else v for name, v in vars(loaded[key]).items()}
        )
        return twin

    return ONE_TOKENIZER.patch(AutoTokenizer, from_pretrained=load_once)
