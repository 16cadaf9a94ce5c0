"""For VERL_USE_EXTERNAL_MODULES: a CPU in the place of the GPU, in each process of a job under real Ray."""

import contextlib
import os
import types
import zlib
from collections import Counter

import torch.distributed as dist
from verl.plugin.platform import platform_manager
from verl.plugin.platform.platform_cuda import PlatformCUDA

from rlconform.standins import do_nothing, hardware, vllm


def answering(value):
    return lambda *_, **__: value


ANSWERS = hardware.BOOKKEEPING | {"current_device": "cpu", "device_count": 1, "is_available": True}
ANSWERS |= dict.fromkeys(("manual_seed", "manual_seed_all"))


@platform_manager.PlatformRegistry.register(platform="cpu")
class Platform(PlatformCUDA):
    device_name = "cpu"
    device_module = types.SimpleNamespace(**{name: answering(value) for name, value in ANSWERS.items()})
    communication_backend_name, is_ipc_supported = answering("gloo"), answering(False)
    get_device_capability, nvtx_range = answering((None, None)), answering(contextlib.nullcontext())
    set_allocator_settings = get_collective_module = do_nothing


for name in ANSWERS.keys() & vars(PlatformCUDA).keys() - {"get_device_capability"}:
    setattr(Platform, name, answering(ANSWERS[name]))


platform_manager._current_platform, init_process_group = Platform(), dist.init_process_group
dist.init_process_group = lambda backend=None, *args, **kwargs: init_process_group("gloo", *args, **kwargs)
visible = os.environ.get("CUDA_VISIBLE_DEVICES")  # Ray and verl number the devices by it.
vllm.prepare("cpu")
os.environ["CUDA_VISIBLE_DEVICES"] = visible or "0"


def seed_each_request():
    """So that their timing changes no sample."""
    from vllm.v1.engine.async_llm import AsyncLLM

    generate, asked = AsyncLLM.generate, Counter()

    def seeded(engine, prompt, sampling_params, **others):
        asked[ids := str(prompt["prompt_token_ids"])] += 1
        sampling_params.seed = zlib.crc32(f"{ids} {asked[ids]}".encode())
        return generate(engine, prompt, sampling_params, **others)

    AsyncLLM.generate = seeded


seed_each_request()
