"""A few numbers that stand for a whole gradient, whatever a stack calls its parameters and however it lays them out."""

from collections.abc import Iterable
from typing import Any

import torch

FREQUENCIES = (1009.0, 2003.0, 3001.0, 4001.0)  # One for each projection.


def on_host(tensor: Any) -> torch.Tensor:
    whole = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
    return whole.detach().cpu().double().flatten()


def additive_summary(parameters: Iterable[Any]) -> torch.Tensor:
    """The square of its norm, and its projections on pseudo-random directions that the weights' own values define."""
    total = torch.zeros(1 + len(FREQUENCIES), dtype=torch.float64)
    for parameter in (parameter for parameter in parameters if parameter.grad is not None):
        weights, gradient = on_host(parameter), on_host(parameter.grad)
        total += torch.stack([gradient, *((weights * frequency).sin() for frequency in FREQUENCIES)]) @ gradient
    return total


def summarise_gradient(parameters: Iterable[Any]) -> list[float]:
    """Its norm, and those projections."""
    square, *projections = additive_summary(parameters).tolist()
    return [square**0.5, *projections]
