"""The gradient that an adapter reports beside a loss."""

from typing import Any


def gradient_of(loss: Any, x: Any) -> Any:
    """Zero if the stack has cut the loss off from its input."""
    if loss.requires_grad:
        loss.backward()
    return x.detach() * 0 if x.grad is None else x.grad
