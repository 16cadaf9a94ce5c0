"""Where the data lies: inside the package when it is installed from a wheel, else at the root of the checkout."""

import os
from pathlib import Path

PACKAGE = Path(__file__).parent
IN_CHECKOUT = not (PACKAGE / "data").is_dir()
DATA = PACKAGE.parents[1] if IN_CHECKOUT else PACKAGE / "data"
FIXTURES = DATA / "fixtures"
GOLDEN = DATA / "golden"
RECIPES = DATA / "reference" / "recipes" if IN_CHECKOUT else DATA / "recipes"
SHIPPED_LISTS = PACKAGE / "deviations"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "rlconform").expanduser().absolute()
