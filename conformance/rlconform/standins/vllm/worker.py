"""vLLM's worker for a CPU, with its kernels in plain torch, and memory that forgets as a GPU's does."""

import mmap
import os
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.functional import scaled_dot_product_attention
from vllm.v1.engine.exceptions import EngineDeadError
from vllm.v1.worker.cpu_worker import CPUWorker

from rlconform.standins import do_nothing
from rlconform.standins.vllm import KERNELS

PASSES_BLAME = True

FREED = "CUDA error: an illegal memory access was encountered (simulated): vLLM {} while it sleeps"
LAST_WORDS = mmap.mmap(-1, 1000)  # Of an engine, which is a fork of its server.
INHERITED: list[Any] = []  # The process groups of the process that forked this one. Their end would wait for threads.


def _map_slots(starts: Any, positions: Any, block_table: Any, slots: Any, block_size: int) -> None:
    """Each new token's place in the cache."""
    requests = torch.repeat_interleave(starts.diff().long())
    positions = positions[: len(requests)]
    slots[: len(requests)] = block_table[requests, positions // block_size] * block_size + positions % block_size


def _store(key: Any, value: Any, key_cache: Any, value_cache: Any, slots: Any, *_: Any, **__: Any) -> None:
    """A cache's axes are blocks, heads, a block's tokens and a head's features."""
    slots, block_size = slots[: len(key)], key_cache.shape[2]
    for cache, new in ((key_cache, key), (value_cache, value)):
        cache[slots // block_size, :, slots % block_size] = new[: len(slots)]


def _attend(*, query: Any, key_cache: Any, value_cache: Any, output: Any, block_table: Any, **given: Any) -> None:
    if not given["causal"] or given["softcap"] or given["alibi_slopes"] is not None or given["s_aux"] is not None:
        raise NotImplementedError("the stand-in for vLLM's kernels has only plain causal attention")
    starts, window = given["query_start_loc"].tolist(), given["sliding_window"]
    for blocks, length, start, end in zip(block_table, given["seq_lens"].tolist(), starts, starts[1:], strict=False):
        blocks = blocks[: -(-length // key_cache.shape[2])].long()
        keys, values = (cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length] for cache in (key_cache, value_cache))
        distance = torch.arange(length - (end - start), length)[:, None] - torch.arange(length)
        seen = (distance >= 0) & (distance < (window if isinstance(window, int) and window > 0 else length))
        heads = query[start:end].transpose(0, 1)
        attended = scaled_dot_product_attention(
            heads[None], keys[None], values[None], seen, scale=given["scale"], enable_gqa=True
        )
        output[start:end] = attended[0].transpose(0, 1)


class _Generator(torch.Generator):
    """vLLM winds a GPU's back after a draw that it discards. Without that, the next draw is just another."""

    def get_offset(self) -> int:
        return 0

    def set_offset(self, offset: int) -> "_Generator":
        return self


def _noting_its_error(method: Any) -> Any:
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        except Exception as error:
            LAST_WORDS.write(f"{type(error).__name__}: {error}".encode()[: len(LAST_WORDS) - LAST_WORDS.tell()])
            raise

    return call


def _forget_last_words() -> None:
    LAST_WORDS[:] = bytes(len(LAST_WORDS))


def _why_it_died(error: Exception) -> str:
    """vLLM's own message only points to a log."""
    return LAST_WORDS[:].rstrip(b"\0").decode(errors="replace") or Exception.__str__(error)


def replace_the_kernels() -> None:
    from vllm import _custom_ops
    from vllm.model_executor.layers.fused_moe import cpu_fused_moe as moe

    KERNELS.install(torch.ops._C, init_cpu_memory_env=do_nothing, compute_slot_mapping_kernel_impl=_map_slots)
    KERNELS.install(
        _custom_ops,
        cpu_attn_get_scheduler_metadata=do_nothing,
        cpu_attn_reshape_and_cache=_store,
        cpu_attention_with_kv_cache=_attend,
    )
    KERNELS.install(EngineDeadError, __str__=_why_it_died)
    os.register_at_fork(before=_forget_last_words)
    moe._CPU_MOE_ACT_FN[moe.MoEActivation.SILU] = moe.SiluAndMul.forward_native


class Worker(CPUWorker):
    freed: frozenset[str] = frozenset()  # Of "weights" and "kv_cache".

    def init_device(self) -> None:
        if dist.is_initialized():
            INHERITED.append(dict(vars(groups := dist.distributed_c10d)))
            for name in ("_pg_map", "_pg_names", "_pg_group_ranks", "_pg_backend_config", "_tags_to_pg", "_pg_to_tag"):
                setattr(groups, name, {})
            groups._world.default_pg = None
        KERNELS.install(torch, Generator=_Generator)
        KERNELS.install(torch.accelerator, synchronize=do_nothing, empty_cache=do_nothing)
        self.model_config.enable_sleep_mode = False  # Or it would ask CUDA for a pool of memory.
        super().init_device()
        self.device = torch.device("cpu")  # Older releases leave it unset, unlike for a GPU.

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        model = self.model_runner.model
        load = model.load_weights

        def load_weights(weights: Any) -> Any:
            self._require("weights", "is given weights")
            return load(weights)

        model.load_weights = load_weights

    def determine_available_memory(self) -> int:
        """Without a pass to find out."""
        return self.cache_config.kv_cache_memory_bytes

    def sleep(self, level: int = 1) -> None:
        """At level 1 the weights wait in the host's memory, and at level 2 they are lost."""
        runner, self.freed = self.model_runner, frozenset({"weights", "kv_cache"})
        for tensor in (*runner.kv_caches, *(runner.model.parameters() if level == 2 else ())):
            tensor.data.fill_(1.0)

    def wake_up(self, tags: list[str] | None = None) -> None:
        self.freed -= set(tags or self.freed)

    def add_lora(self, request: Any) -> bool:
        self._require("weights", "is given an adapter")
        return super().add_lora(request)

    @_noting_its_error
    def execute_model(self, scheduled: Any) -> Any:
        for memory in ("weights", "kv_cache") if scheduled.total_num_scheduled_tokens else ():
            self._require(memory, "is asked for a sample")
        return super().execute_model(scheduled)

    def _require(self, memory: str, occasion: str) -> None:
        if memory in self.freed:
            raise RuntimeError(FREED.format(occasion))
