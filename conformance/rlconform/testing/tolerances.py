"""Every tolerance of the suite. Each follows from a dtype and an operation, never from what a stack happens to give."""

from rlconform.testing.compare import Tolerance

# The same library on the same machine: only the rounding of float32.
SAME_PIXELS = Tolerance(absolute=1e-6)
# Across machines, resizing in uint8 may round one level apart: 2 / 255 once normalised to [-1, 1].
GOLDEN_PIXELS = Tolerance(absolute=0.008)

# A few dozen float32 operations on numbers near 1, each rounded by 6e-8.
FLOAT32 = Tolerance(absolute=2e-6, relative=2e-5)
# Stacks add between 1e-8 and 1e-4 to a standard deviation, which is above 0.2 in all inputs here.
ADVANTAGE = Tolerance(absolute=2e-5, relative=1e-3)
# Rewards near 1,000 have a float32 spacing of 6e-5, and a mean of them may be off by several of those.
LARGE_REWARDS = Tolerance(absolute=2e-3, relative=1e-3)
# Logits near 128 have a float32 spacing of 1.5e-5.
LARGE_LOGITS = Tolerance(absolute=1e-4)
# The inputs are exact in bfloat16, which has 8 bits. The result, and a few steps before it, may be rounded to it.
BFLOAT16 = Tolerance(absolute=2**-6, relative=2**-6)

# Through two layers of a model. In float32, two releases of transformers agree to 5e-5 on the fixtures. The bfloat16
# cases take weights that magnify no error, so that the largest is that of the result itself: a log-probability between
# -4 and -8 has a spacing of 2**-5, and a log-softmax in bfloat16 rounds at that size two or three times.
LOG_PROBS = {"float32": Tolerance(absolute=3e-4), "bfloat16": Tolerance(absolute=3 * 2**-5)}
# Of a loss, and of a gradient's norm and its projections, once divided by the right norm. In bfloat16, a probability
# or a ratio is off by the share by which its logarithm is: each of those roundings is half a spacing, or 1.6%.
GRADIENT = {"float32": Tolerance(absolute=3e-4, relative=3e-4), "bfloat16": Tolerance(absolute=3 * 2**-6)}
# Between two whole runs on one machine. AdamW divides by the gradient's size, which magnifies rounding.
SAME_RUN = Tolerance(absolute=1e-4, relative=2e-3)
# A mean of 1,000 random draws of 0 or 1, as verl takes for `best@k`: four standard errors.
SAMPLED_MEAN = Tolerance(absolute=4 * 0.5 / 1000**0.5)

# In a real run, as multiples of what the run's type does to a plain pass over the same tokens. A stack's kernels round
# as often as that pass, in another order. Two of them can be further apart than either is from the right value.
ROUNDINGS, ROUNDINGS_OF_TWO = 3, 4
# Real rewards may have a spread as small as 0.01, to which stacks add up to 1e-4.
REAL_ADVANTAGE, SMALLEST_SPREAD = Tolerance(absolute=2e-3, relative=2e-2), 0.01
# A log has no tokens to measure on. It may round to three decimals, twice. Two passes in bfloat16 differ by a few
# hundredths a token, in either direction, and for an MoE on a few in a hundred by the 0.2 at which PPO clips.
LOGGED, MEAN_LOG_RATIO, CLIPPED_BY_ROUNDING = 2e-3, 0.02, 0.05
# In log-probability, over tokens of which a sampler was certain. Even after top-p, the policy is nearly certain too.
SURPRISE, SURPRISE_A_TOKEN = -8.0, -0.7
