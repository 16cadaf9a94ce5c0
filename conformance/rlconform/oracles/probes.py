"""A few numbers that stand for a whole gradient, whatever a stack calls its parameters and however it lays them out."""

from collections.abc import Iterable
from typing import Any

import torch

FREQUENCIES = (1009.0, 2003.0, 3001.0, 4001.0)  # One for each projection.


def on_host(tensor: Any) -> torch.Tensor:
    whole = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
    return whole.detach().cpu().double().flatten()


def summarise_gradient(parameters: Iterable[Any]) -> list[float]:
    """Its norm, and its projections on pseudo-random directions that the weights' own values define."""
    pairs = [(on_host(parameter), on_host(parameter.grad)) for parameter in parameters if parameter.grad is not None]
    weights, gradient = (torch.cat(column) for column in zip(*pairs, strict=True))
    return [gradient.norm().item(), *((weights * frequency).sin().dot(gradient).item() for frequency in FREQUENCIES)]
