"""The fused operators of torch-npu that stacks put into their models, in plain torch, after Ascend's documentation.

This is simulated: it shows what a stack's code does with them, and nothing of an NPU's own arithmetic.
"""

import sys
from typing import Any

import torch
from torch.nn import functional

from rlconform.standins import StandIn, imports

PASSES_BLAME = True

OPERATORS = StandIn("simulated NPU operators", "plain torch for torch-npu's fused ones")


def npu_rms_norm(x: Any, gamma: Any, epsilon: float = 1e-6) -> tuple[Any, Any]:
    scale = (x.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return (x * scale * gamma).to(x.dtype), scale


def npu_swiglu(x: Any, dim: int = -1) -> Any:
    gate, value = x.chunk(2, dim)
    return functional.silu(gate) * value


def npu_rotary_mul(x: Any, r1: Any, r2: Any, rotary_mode: str = "half") -> Any:
    if rotary_mode == "half":
        first, second = x.chunk(2, -1)
        return x * r1 + torch.cat([-second, first], -1) * r2
    return x * r1 + torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) * r2


def npu_moe_token_permute(tokens: Any, indices: Any) -> tuple[Any, Any]:
    """A copy of each token for each of its experts, in the experts' order. With the place of each copy."""
    order = indices.flatten().argsort(stable=True)
    return tokens[order // (indices.numel() // len(tokens))], order.argsort().int()


def npu_moe_token_unpermute(permuted_tokens: Any, sorted_indices: Any, probs: Any = None) -> Any:
    copies = permuted_tokens[sorted_indices.long()]
    return copies if probs is None else (copies.unflatten(0, probs.shape) * probs[..., None]).sum(1).to(copies.dtype)


@torch.no_grad()
def npu_grouped_matmul(
    x: list[Any], weight: list[Any], *, group_list: Any, group_type: int, group_list_type: int = 0, **options: Any
) -> list[Any]:
    """It has no gradient. The groups lie along the rows of `x`, or with a `group_type` of 2, along its columns.

    `group_list` has their ends, or with a `group_list_type` of 1, their sizes.
    """
    (left,), (right,), sizes = x, weight, torch.as_tensor(group_list).long()
    counts = (sizes if group_list_type else sizes.diff(prepend=sizes.new_zeros(1))).tolist()
    if group_type == 2:
        return [torch.stack([a @ b for a, b in zip(left.split(counts, 1), right.split(counts), strict=True)])]
    product = torch.cat([rows @ matrix for rows, matrix in zip(left.split(counts), right, strict=True)])
    return [product + options["bias"][0].repeat_interleave(torch.tensor(counts), 0) if options.get("bias") else product]


def npu_cross_entropy_loss(input: Any, target: Any, weight: Any = None, reduction: str = "mean") -> tuple[Any, ...]:
    log_probs, unused = input.log_softmax(-1), input.new_empty(0)
    return functional.nll_loss(log_probs, target, weight, reduction=reduction), log_probs, unused, unused


def play_on_the_cpu() -> None:
    """Before the stack is imported. Only its own code finds the package."""
    histc = torch.histc

    def count(values: Any, *args: Any, **kwargs: Any) -> Any:
        """Unlike a CPU, an NPU takes integers."""
        return histc(values.float(), *args, **kwargs).to(values.dtype)

    imports.MODULES["torch_npu"] = sys.modules[__name__]
    OPERATORS.install(torch, histc=count)
