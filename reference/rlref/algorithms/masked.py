"""Arithmetic over the live positions of a [rows, tokens] batch.

What a masked position holds, even NaN, never matters.
"""

import torch
from torch import Tensor

from rlref.errors import UsageError

WHITENING_EPSILON = 1e-8


def check_shapes(mask: Tensor, **tensors: Tensor | None) -> None:
    """Broadcasting would turn a wrong shape into a wrong number."""
    for name, tensor in tensors.items():
        if tensor is not None and (tensor.shape != mask.shape or mask.dim() != 2):
            shapes = f"{name} has shape {list(tensor.shape)} and the mask {list(mask.shape)}"
            raise UsageError(f"{shapes}. Both must be [rows, tokens], with one row for each response.")


def check_finite(name: str, per_row: Tensor) -> None:
    if not (finite := per_row.isfinite()).all():
        row = finite.tolist().index(False)
        raise UsageError(f"{name} is not finite on a live token of row {row}. Check what produced it.")


def widened(values: Tensor) -> Tensor:
    """In at least float32. Nothing here asks for float64, which NPUs lack."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


def live(values: Tensor, mask: Tensor) -> Tensor:
    """Zero where masked, in the gradient too. Multiplying by the mask would keep a NaN."""
    return torch.where(mask.bool(), widened(values), 0.0)


def masked_mean(values: Tensor, mask: Tensor, dim: int | None = None) -> Tensor:
    """Zero if nothing is live."""
    return live(values, mask).sum(dim) / mask.count_nonzero(dim).clamp(min=1)


def masked_whiten(values: Tensor, mask: Tensor) -> Tensor:
    """To mean 0 and unbiased variance 1 over the live tokens."""
    count = mask.count_nonzero()
    # The first mean is rounded at the scale of the values. The second pass removes what that leaves.
    centred, masked = live(values, mask), ~mask.bool()
    for _ in range(2):
        centred.sub_(centred.sum() / count.clamp(min=1)).masked_fill_(masked, 0.0)
    variance = centred.square().sum() / (count - 1).clamp(min=1)
    return centred.mul_(torch.rsqrt(variance + WHITENING_EPSILON))


def discounted_sums(values: Tensor, mask: Tensor, factor: float) -> Tensor:
    """out[t] = values[t] + factor * out[t + 1], over the live tokens. A masked one passes on what follows it."""
    # Tokens first, so that each step reads and writes one contiguous row.
    sums = live(values, mask).T.contiguous()
    factors = torch.where(mask.bool().T.contiguous(), factor, torch.ones_like(sums[:1]))
    at, factor_at = sums.unbind(), factors.unbind()
    for t in reversed(range(len(at) - 1)):
        at[t].addcmul_(factor_at[t], at[t + 1])
    return sums.T.contiguous()
