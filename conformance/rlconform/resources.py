"""Where the data lies: inside the package when it is installed from a wheel, else at the root of the checkout."""

import os
from pathlib import Path

PACKAGE = Path(__file__).parent
IN_CHECKOUT = not (PACKAGE / "data").is_dir()
DATA = PACKAGE.parents[1] if IN_CHECKOUT else PACKAGE / "data"
FIXTURES = DATA / "fixtures"
LLAMA = str(FIXTURES / "checkpoints" / "llama")  # The plainest model.
GOLDEN = DATA / "golden"
RECIPES = DATA / "reference" / "recipes" if IN_CHECKOUT else DATA / "recipes"
FAULTS = PACKAGE / "faults"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "rlconform").expanduser().absolute()
