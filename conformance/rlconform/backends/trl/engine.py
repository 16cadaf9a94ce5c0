"""vLLM as TRL's trainers use it in their own process: it keeps the weights that it is sent, and follows a script."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any
from unittest import mock

from rlconform.backends.journal import HeldWeights
from rlconform.backends.trl.trainers import Respond
from rlconform.standins import ENGINE_MEMORY, SAMPLER


@contextmanager
def scripted_vllm(respond: Respond, held: HeldWeights) -> Iterator[None]:
    from trl.generation import vllm_generation

    def answer(prompt: dict[str, Any], settings: dict[str, Any]) -> Any:
        ids, log_probs = respond(prompt["prompt_token_ids"], settings)
        ranked = [{token: SimpleNamespace(logprob=value, rank=1)} for token, value in zip(ids, log_probs, strict=True)]
        return SimpleNamespace(**prompt, outputs=[SimpleNamespace(token_ids=ids, logprobs=ranked)])

    engine = mock.Mock(generate=lambda prompts, sampling_params, **_: [answer(p, sampling_params) for p in prompts])
    engine.llm_engine.model_executor.driver_worker.model_runner.model.load_weights = held.load
    engine.reset_prefix_cache, engine.llm_engine.model_config.max_model_len = held.clear_cache, 4096
    names: dict[str, Any] = {"LLM": lambda **_: engine, "SamplingParams": dict, "is_vllm_available": lambda **_: True}
    # TRL sets a launcher's variables for vLLM.
    with (
        SAMPLER.patch(vllm_generation, create=True, **names),
        ENGINE_MEMORY.patch_items(os.environ, {"MASTER_PORT": "1"}),
    ):
        yield
