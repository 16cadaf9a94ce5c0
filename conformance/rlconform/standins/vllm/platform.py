"""vLLM's platform for a CPU, set up as that for a GPU is wherever a stack could tell."""

import os
from typing import Any

from vllm.platforms.cpu import CpuPlatform

from rlconform.standins import tap_items

PASSES_BLAME = True

BLOCK_SIZE = 16  # A GPU's. With a CPU's 128, no short prompt would come from the prefix cache.
LEAST_CACHE_TOKENS = 8192


class Platform(CpuPlatform):
    @classmethod
    def import_kernels(cls) -> None:
        pass

    @classmethod
    def get_device_uuid(cls, device_id: int = 0) -> str:
        """Older generations of verl name a socket after it."""
        return f"rlconform-{os.getpgrp()}"

    def is_sleep_mode_available(self) -> bool:
        return True

    @classmethod
    def check_and_update_config(cls, config: Any) -> None:
        from vllm.config import CompilationMode

        parallel, cache, model = config.parallel_config, config.cache_config, config.model_config
        block_size = cache.block_size if getattr(cache, "user_specified_block_size", False) else BLOCK_SIZE
        config.compilation_config.mode = CompilationMode.NONE
        with tap_items(os.environ, {}):  # It would have libraries preloaded, and the engine spawned.
            super().check_and_update_config(config)
        parallel.worker_cls = "rlconform.standins.vllm.worker.Worker"
        if parallel.world_size == 1:  # A worker in a process of its own would spin on a core while it waits.
            parallel.distributed_executor_backend = "uni"
        cache.block_size, config.compilation_config.custom_ops = block_size, ["none"]
        if model:
            per_token = 2 * model.get_total_num_kv_heads() * model.get_head_size() * model.dtype.itemsize
            tokens = max(2 * model.max_model_len, LEAST_CACHE_TOKENS)
            cache.kv_cache_memory_bytes = tokens * per_token * model.get_num_layers(parallel)
