"""Where the data lies: inside the package when it is installed from a wheel, else at the root of the checkout."""

from pathlib import Path

PACKAGE = Path(__file__).parent
IN_CHECKOUT = not (PACKAGE / "data").is_dir()
DATA = PACKAGE.parents[1] if IN_CHECKOUT else PACKAGE / "data"
FIXTURES = DATA / "fixtures"
GOLDEN = DATA / "golden"
RECIPES = DATA / "reference" / "recipes" if IN_CHECKOUT else DATA / "recipes"
