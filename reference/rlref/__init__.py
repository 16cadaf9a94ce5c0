"""A compact reference for RL post-training of language models, with verl's names and config keys."""

import os
from pathlib import Path

# On a CPU, page faults of fresh tensors take a tenth of an update. torch reads this at its first allocation.
if Path("/sys/kernel/mm/transparent_hugepage").exists():
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
