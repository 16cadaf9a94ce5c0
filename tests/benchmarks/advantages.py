"""The reference's estimators against verl's fastest forms, at 5,120 × 1,024 tokens."""

import uuid
from functools import partial

import numpy as np
import torch
from timing import compare
from verl.trainer.ppo import core_algos
from verl.utils import groupwise

from rlref.algorithms import get_adv_estimator_fn

groupwise.get_device_name = lambda: "cpu"
torch.manual_seed(0)
ROWS, WIDTH = 5120, 1024
lengths = torch.randint(1, WIDTH + 1, (ROWS, 1))
mask = (torch.arange(WIDTH) < lengths).long()
rewards = torch.zeros(ROWS, WIDTH).scatter(1, lengths - 1, torch.rand(ROWS, 1))
index = np.array([str(uuid.uuid4()) for _ in range(ROWS // 5)], dtype=object).repeat(5)

for ours, theirs in (("rloo", "rloo_vectorized"), ("grpo", "grpo_vectorized")):
    functions = get_adv_estimator_fn(ours), core_algos.get_adv_estimator_fn(theirs)
    compare(ours, *(partial(function, rewards, mask, index) for function in functions), repeats=60)
functions = (get_adv_estimator_fn("gae"), core_algos.get_adv_estimator_fn("gae"))
values = torch.randn(ROWS, WIDTH)
compare("gae", *(partial(function, rewards, values, mask, 0.99, 0.95) for function in functions), repeats=5)
