"""Shortcuts in the libraries that read configs. Starting an entrypoint is mostly their time. None changes a value."""

import copy
import functools
import io
import pickle
from pathlib import Path
from typing import Any

from rlconform.standins import StandIn

CACHES = StandIn("config caches", "in OmegaConf, which change no value")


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
