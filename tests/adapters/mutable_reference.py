"""The reference's adapter, with one more operation: import the reference anew, as its files now are."""

import functools
import importlib.machinery
import sys

from rlconform.backends.intercept import find
from rlconform.backends.reference import ReferenceAdapter
from rlconform.devices import precision

Loader = importlib.machinery.SourceFileLoader
get_code, compiled = Loader.get_code, functools.cache(compile)


def get_current_code(loader, name):
    """Not from cached bytecode, which tells two versions of a file apart by their second and size alone."""
    return (
        compiled(loader.get_data(loader.path), loader.path, "exec")
        if name.startswith("rlref")
        else get_code(loader, name)
    )


Loader.get_code = get_current_code


class MutableReference(ReferenceAdapter):
    def reimport(self):
        for rank in self.cache.get("ranks", ((), []))[1]:
            rank.kill()
        for name in [name for name in sys.modules if name.partition(".")[0] == "rlref"]:
            del sys.modules[name]
        find.cache_clear()
        if self.device == "sim":
            precision.choose("sim", precision.FULL)
        self.cache.clear()
        importlib.import_module("rlref.config")
