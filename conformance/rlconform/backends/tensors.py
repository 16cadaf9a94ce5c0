"""Between a request's lists and a stack's tensors."""

from collections.abc import Sequence
from typing import Any


def gradient_of(loss: Any, x: Any) -> Any:
    """Zero if the stack has cut the loss off from its input."""
    if loss.requires_grad:
        loss.backward()
    return x.detach() * 0 if x.grad is None else x.grad


def live_values(samples: Sequence[dict[str, Any]], rows: Any) -> list[list[float]]:
    return [
        [value for value, bit in zip(row.tolist(), sample["mask"], strict=False) if bit]
        for sample, row in zip(samples, rows, strict=True)
    ]


def over_response(sample: dict[str, Any], key: str, width: int = 0) -> list[float]:
    """A field of the request, which has a value for each live token, with zeros at the others."""
    values = iter(sample[key])
    return [next(values) if bit else 0.0 for bit in sample["mask"]] + [0.0] * (width - len(sample["mask"]))
