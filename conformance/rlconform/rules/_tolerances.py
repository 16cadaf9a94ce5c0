"""Every tolerance of the suite. Each follows from a dtype and an operation, never from what a stack happens to give."""

from rlconform.compare import Tolerance

# The same library on the same machine: only the rounding of float32.
SAME_PIXELS = Tolerance(absolute=1e-6)
# Across machines, resizing in uint8 may round one level apart: 2 / 255 once normalised to [-1, 1].
GOLDEN_PIXELS = Tolerance(absolute=0.008)
