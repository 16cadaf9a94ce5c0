"""Three layers of TransformerEngine. Megatron-Bridge maps weights by their class names, which are therefore kept."""

from contextlib import suppress
from typing import Any

import torch
import torch.distributed.nn.functional as collectives
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.backends import LocalSpecProvider
from megatron.core.models.gpt import gpt_layer_specs, moe_module_specs
from megatron.core.transformer import transformer_block
from torch.nn.functional import rms_norm, scaled_dot_product_attention

from rlconform.protocol import WrongEnvironment
from rlconform.standins import StandIn

PASSES_BLAME = True

LAYERS = StandIn("TransformerEngine", "plain torch for its norms, its norm before a linear layer, and its attention")


def _norm_weight(config: Any, size: int) -> torch.nn.Parameter:
    if config.normalization != "RMSNorm" or config.layernorm_zero_centered_gamma:
        raise WrongEnvironment("the stand-in for TransformerEngine has only a plain RMSNorm")
    weight: Any = torch.nn.Parameter(torch.ones(size, dtype=config.params_dtype))
    weight.sequence_parallel = config.sequence_parallel
    return weight


def _normed(hidden: Any, weight: Any, epsilon: float) -> Any:
    return rms_norm(hidden.float(), weight.shape, weight.float(), epsilon).to(hidden.dtype)


class TENorm(torch.nn.Module):
    def __init__(self, config: Any, hidden_size: int, eps: float = 1e-5, **_: Any) -> None:
        super().__init__()
        self.eps, self.weight = eps, _norm_weight(config, hidden_size)

    def forward(self, hidden: Any) -> Any:
        return _normed(hidden, self.weight, self.eps)


class TELayerNormColumnParallelLinear(tensor_parallel.ColumnParallelLinear):
    return_layernorm_output = False  # A LoRA adapter asks for it.

    def __init__(self, input_size: int, output_size: int, *, config: Any, **options: Any) -> None:
        super().__init__(input_size, output_size, config=config, **options)
        self.layer_norm_weight = _norm_weight(config, input_size)
        self.in_features, self.out_features = input_size, self.output_size_per_partition

    def forward(self, hidden: Any) -> Any:
        normed = _normed(hidden, self.layer_norm_weight, self.config.layernorm_epsilon)
        output, bias = super().forward(normed)
        return ((output, normed) if self.return_layernorm_output else output), bias


class TEDotProductAttention(torch.nn.Module):
    """Causal, within each sample. Its inputs have tokens, samples, heads and features. Packed ones have no samples."""

    def __init__(self, config: Any, softmax_scale: float | None = None, **_: Any) -> None:
        super().__init__()
        self.scale, self.ranks = softmax_scale, config.context_parallel_size

    def forward(self, query: Any, key: Any, value: Any, *_: Any, packed_seq_params: Any = None, **__: Any) -> Any:
        if packed := packed_seq_params:
            bounds = packed.cu_seqlens_q if packed.cu_seqlens_q_padded is None else packed.cu_seqlens_q_padded
            return self._attend(query[:, None], key[:, None], value[:, None], bounds.long())[:, 0]
        return self._attend(query, key, value, torch.tensor([0, len(query) * self.ranks]))

    def _attend(self, query: Any, key: Any, value: Any, bounds: Any) -> Any:
        every = own = torch.arange(int(bounds[-1]))
        if self.ranks > 1:  # Of each sample in twice as many chunks as ranks, a rank has an early and a late one.
            rank, group = parallel_state.get_context_parallel_rank(), parallel_state.get_context_parallel_group()
            chunks = [sample.chunk(2 * self.ranks) for sample in every.split(bounds.diff().tolist())]
            own, pair = torch.cat([each[n] for each in chunks for n in (rank, -1 - rank)]), torch.stack([key, value], 1)
            placed = pair.new_zeros(len(every), *pair.shape[1:]).index_copy(0, own, pair)
            key, value = collectives.all_reduce(placed, group=group).unbind(1)
        sample = torch.bucketize(every, bounds, right=True)
        seen = (sample[own, None] == sample) & (every <= own[:, None])
        query, key, value = (tensor.permute(1, 2, 0, 3) for tensor in (query, key, value))
        attended = scaled_dot_product_attention(query, key, value, seen, scale=self.scale, enable_gqa=True)
        return attended.permute(2, 0, 1, 3).flatten(2)


class _Layers(LocalSpecProvider):
    def fuse_layernorm_and_linear(self) -> bool:
        return True

    def column_parallel_layer_norm_linear(self) -> type:
        return TELayerNormColumnParallelLinear

    def layer_norm(self, *_: Any, **__: Any) -> type:
        return TENorm

    def core_attention(self) -> type:
        return TEDotProductAttention


def replace_transformer_engine() -> None:
    LAYERS.install(gpt_layer_specs, TESpecProvider=_Layers, TENorm=TENorm, HAVE_TE=True)
    LAYERS.install(moe_module_specs, TESpecProvider=_Layers)
    LAYERS.install(transformer_block, LayerNormImpl=TENorm)
    with suppress(ImportError):  # Older generations of verl take mbridge, which needs nothing more.
        from megatron.bridge.models.conversion import auto_bridge
        from megatron.bridge.peft import utils

        fused = TELayerNormColumnParallelLinear
        LAYERS.install(auto_bridge, is_quantized=lambda _: False)
        LAYERS.install(utils, version=lambda _: "1.4")  # Until then, an adapter gathered a sequence's parts itself.
        LAYERS.install(utils, TECL=(fused,), TERL=(), TELayerNormColumnParallelLinear=fused, TELinear=type(None))
