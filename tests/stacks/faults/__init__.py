"""Each confirmed fault of a released stack, with a function that calls the stack directly and says if it is there.

Nothing here uses rlconform. `nox -s docs` writes the descriptions to `rlconform/faults`.
"""

import importlib
import pkgutil

from faults.registry import FAULTS

for module in pkgutil.iter_modules(__path__, f"{__name__}."):
    importlib.import_module(module.name)

__all__ = ["FAULTS"]
