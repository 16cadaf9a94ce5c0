"""Samples, and how they are split for the model. Every rank knows the whole batch, and computes on its own rows."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from rlref.errors import UsageError


@dataclass
class Sample:
    prompt: list[int]
    response: list[int]
    mask: list[int]  # Over the response: 1 where it is trained on.
    features: dict[str, Any] = field(default_factory=dict)  # Of its media. Only its own rank has them.
    rank: int = 0

    def __len__(self) -> int:
        return len(self.prompt) + len(self.response)


def padded(rows: Sequence[Sequence[float]], dtype: torch.dtype, left: bool = False, value: float = 0) -> Tensor:
    width = max(map(len, rows))
    gaps = [[value] * (width - len(row)) for row in rows]
    filled = [[*gap, *row] if left else [*row, *gap] for row, gap in zip(rows, gaps, strict=True)]
    return torch.tensor(filled, dtype=dtype)


class Batch(dict[str, Any]):
    """[rows, response tokens] tensors under verl's names, beside the samples that they describe."""

    def __init__(self, samples: Sequence[Sample], device: torch.device) -> None:
        super().__init__(response_mask=padded([sample.mask for sample in samples], torch.bool).to(device))
        self.samples = samples

    def select(self, rows: Sequence[int]) -> dict[str, Any]:
        index = torch.tensor(rows).to(self["response_mask"].device)
        return tree_map_only(Tensor, lambda value: value[index], {key: self[key] for key in self if key != "index"})


@dataclass(frozen=True)
class Split:
    """Micro-batches of `size` samples, or else of at most `token_budget` tokens, padding included."""

    size: int | None
    token_budget: int
    dynamic: bool = False  # Use the budget in any case, and refuse a sample that exceeds it.

    def __call__(self, samples: Sequence[Sample], rows: Iterable[int]) -> list[list[int]]:
        """In order, which keeps the responses to one prompt together."""
        parts: list[list[int]] = []
        longest = 0
        for row in rows:
            length = len(samples[row])
            if self.dynamic and length > self.token_budget:
                budget = f"max_token_len_per_gpu, the budget of a micro-batch, is {self.token_budget}"
                raise UsageError(f"A sample has {length} tokens, and {budget}. Raise it.")
            longest = max(longest, length)
            room = self.size if self.size and not self.dynamic else self.token_budget // longest
            if not parts or len(parts[-1]) >= room:
                parts.append([])
                longest = length
            parts[-1].append(row)
        return parts
