"""The reference's adapter, with one more operation: import the reference anew, with some of its source replaced."""

import importlib.machinery
import sys
from unittest import mock

from rlconform.backends.intercept import find
from rlconform.backends.reference import ReferenceAdapter

SOURCES = {}
COMPILED = {}
get_code = importlib.machinery.SourceFileLoader.get_code


def get_mutated_code(loader, name):
    if not name.startswith("rlref"):
        return get_code(loader, name)
    key = (loader.path, SOURCES.get(loader.path))
    if key not in COMPILED:
        COMPILED[key] = compile(key[1] or loader.get_data(loader.path), loader.path, "exec")
    return COMPILED[key]


class MutableReference(ReferenceAdapter):
    def mutate(self, sources):
        for rank in self.cache.get("ranks", ()):
            rank.kill()
        self.history[1:] = [{"op": "mutate", "args": {"sources": sources}}]
        SOURCES.clear()
        SOURCES.update(sources)
        mock.patch.object(importlib.machinery.SourceFileLoader, "get_code", get_mutated_code).start()
        for name in [name for name in sys.modules if name.partition(".")[0] == "rlref"]:
            del sys.modules[name]
        find.cache_clear()
        self.cache.clear()
        importlib.import_module("rlref.config")
