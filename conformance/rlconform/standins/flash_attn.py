"""Flash attention in plain torch. Stacks put their sequence parallelism around it, and around no other attention."""

import sys
import types
from collections.abc import Collection
from itertools import pairwise
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

from rlconform.standins import StandIn, imports

PASSES_BLAME = True

FLASH = StandIn("flash attention", "plain torch, which keeps packed samples apart as its kernels do")


def flash_attn_func(
    q: Any, k: Any, v: Any, dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False
) -> Any:
    """Each has samples, tokens, heads and features."""
    q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    options: Any = {"dropout_p": dropout_p, "is_causal": causal, "scale": softmax_scale, "enable_gqa": True}
    return scaled_dot_product_attention(q, k, v, **options).transpose(1, 2)


def flash_attn_varlen_func(
    q: Any, k: Any, v: Any, cu_seqlens_q: Any, cu_seqlens_k: Any, max_seqlen_q: int, max_seqlen_k: int, **options: Any
) -> Any:
    spans = zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True)
    return torch.cat(
        [flash_attn_func(q[None, a:b], k[None, c:d], v[None, c:d], **options)[0] for (a, b), (c, d) in spans]
    )


def play_on_the_cpu(packages: Collection[str]) -> None:
    """Before the stack is imported. Its `packages` find flash_attn installed, and transformers calls the same code."""
    import transformers.utils
    from transformers import modeling_flash_attention_utils as utils

    def asked_by_the_stack() -> bool:
        return sys._getframe(1).f_globals.get("__name__", "").partition(".")[0] in packages

    def functions(*_: Any, **__: Any) -> tuple[Any, ...]:
        others = [None] * hasattr(utils, "_flash_with_kvcache_fn")
        return flash_attn_func, flash_attn_varlen_func, *others, utils._pad_input, utils._unpad_input

    kernels = {"flash_attn_func": flash_attn_func, "flash_attn_varlen_func": flash_attn_varlen_func}
    imports.MODULES["flash_attn"] = types.SimpleNamespace(**kernels, **vars(imports.padding_helpers()))
    FLASH.install(transformers.utils, is_flash_attn_2_available=asked_by_the_stack)
    FLASH.install(utils, _lazy_imports=functions)
