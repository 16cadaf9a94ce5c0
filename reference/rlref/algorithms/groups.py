"""The responses to one prompt form a group."""

from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlref.errors import UsageError


class Groups:
    """Statistics of each row's group. All arguments and results have one value for each row."""

    def __init__(self, index: Iterable[Hashable] | Any, scores: Tensor) -> None:
        ids = index.tolist() if hasattr(index, "tolist") else [i.item() if isinstance(i, Tensor) else i for i in index]
        if len(ids) != len(scores):
            raise UsageError(f"index has {len(ids)} group ids for {len(scores)} rows. Give one for each row.")
        first_rows: dict[Hashable, int] = {}
        first_row = np.fromiter(map(first_rows.setdefault, ids, range(len(ids))), np.int64)
        self.first_row = torch.from_numpy(first_row).to(scores.device)
        self.size = self.sum(torch.ones_like(scores))
        self.alone = self.size == 1

    def sum(self, values: Tensor) -> Tensor:
        return torch.zeros_like(values).index_add_(0, self.first_row, values)[self.first_row]

    def max(self, values: Tensor) -> Tensor:
        return values.scatter_reduce(0, self.first_row, values, "amax")[self.first_row]

    def centred(self, scores: Tensor, weights: Tensor | None = None) -> Tensor:
        """Each score minus its group's mean. A group of one has no baseline, and keeps its score."""
        weights = torch.ones_like(scores) if weights is None else weights
        # Differences from one member are exact where scores are large and close, and are zero where they are equal.
        differences = scores - scores[self.first_row]
        mean = self.sum(weights * differences) / self.sum(weights).clamp(min=1)
        return torch.where(self.alone, scores, differences - mean)

    def std(self, scores: Tensor) -> Tensor:
        """Unbiased, and 1 for a group of one."""
        variance = self.sum(self.centred(scores).square()) / (self.size - 1)
        return torch.where(self.alone, 1.0, variance.sqrt())
