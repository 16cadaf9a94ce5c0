"""Sampling on vLLM. Each rank has a whole engine, in a process of its own, which sleeps while the policy learns."""

import importlib.util
import os
import tempfile
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from rlref.config.schema import RolloutConfig, SamplingConfig
from rlref.device import PLATFORMS
from rlref.errors import ConfigError
from rlref.training.engine import Engine, whole
from rlref.training.sampler import Completion, Request

BUCKET_BYTES = 256 << 20
# vLLM would send usage statistics, and connect to a public address to learn its own.
OFFLINE = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1"}


def uses_vllm(config: RolloutConfig, actor: Engine) -> bool:
    """The run says which sampler it has, and why."""
    asked, model = config.vllm_on_cpu or config.name == "vllm", actor.scorer.model
    obstacles = {
        "vLLM is not installed": not importlib.util.find_spec("vllm"),
        "vLLM needs rollout.vllm_on_cpu=true here": actor.ranks.device.type == "cpu" and not config.vllm_on_cpu,
        "the reference sends vLLM no images": actor.model_config.processor is not None,
        "the adapter is on more than linear layers": any(
            not _is_mergeable(layer) for layer in _lora_layers(model).values()
        ),
    }
    obstacle = next((text for text, holds in obstacles.items() if holds and asked), None)
    if obstacle and config.vllm_on_cpu:
        raise ConfigError("actor_rollout_ref.rollout.vllm_on_cpu", f"{obstacle}. Remove the key.")
    if actor.ranks.leads:
        choice = "vLLM" if asked and not obstacle else "transformers" + (f", since {obstacle}" if obstacle else "")
        print(f"Sampling on {choice}.", flush=True)
    return asked and not obstacle


class VllmSampler:
    def __init__(self, config: RolloutConfig, actor: Engine, longest: int) -> None:
        """`longest` counts a prompt and its response."""
        os.environ.update(OFFLINE)
        from vllm import LLM

        self.actor, model_config, device = actor, actor.model_config, actor.ranks.device
        self.sleeps, self.asleep, own_device = config.free_cache_engine and device.type != "cpu", False, {}
        if variable := PLATFORMS[device.type].visible_devices:
            visible, index = os.environ.get(variable), device.index or 0
            own_device[variable] = visible.split(",")[index] if visible else str(index)
        with mock.patch.dict(os.environ, own_device):
            self.engine = LLM(
                model_config.local_path,
                hf_config_path=model_config.hf_config_path,
                hf_overrides=dict(model_config.override_config),
                trust_remote_code=model_config.trust_remote_code,
                dtype=actor.dtype,
                load_format="dummy",
                skip_tokenizer_init=True,
                generation_config="vllm",  # The checkpoint's own top-k and penalties are not the policy's.
                max_model_len=longest,
                max_num_seqs=config.max_num_seqs,
                gpu_memory_utilization=config.gpu_memory_utilization,
                enforce_eager=config.enforce_eager or device.type == "cpu",
                enable_sleep_mode=self.sleeps,
                worker_extension_cls=f"{__name__}.{InTheEngine.__name__}",
            )

    def sleep(self) -> None:
        if self.sleeps and not self.asleep:
            self.engine.sleep(level=2)
            self.asleep = True

    def update_weights(self) -> None:
        """Through a file, a bucket at a time. The cache wakes last, since gathering a tensor needs room."""
        if self.asleep:
            getattr(torch, self.actor.ranks.device.type).empty_cache()
            self.engine.wake_up(["weights"])
        with tempfile.TemporaryDirectory() as folder:
            for bucket in _buckets(_checkpoint_tensors(self.actor)):
                save_file(bucket, file := Path(folder, "bucket.safetensors"))
                self.engine.collective_rpc("load_bucket", args=(str(file),))
        if self.asleep:
            self.engine.wake_up(["kv_cache"])
        self.asleep = False
        self.engine.reset_prefix_cache()

    def __call__(
        self, requests: Sequence[Request], config: SamplingConfig, stop_ids: Collection[int]
    ) -> list[Completion]:
        from vllm import SamplingParams

        self.engine.collective_rpc(
            "shape_logits", args=(config.temperature or 1.0, self.actor.scorer.model.excluded_ids)
        )
        shared: dict[str, Any] = {"temperature": float(config.do_sample and bool(config.temperature)), "logprobs": 0}
        shared |= {"top_k": max(config.top_k, 0), "top_p": config.top_p, "detokenize": False}
        shared |= {"stop_token_ids": list(stop_ids), "ignore_eos": True}
        settings = [SamplingParams(max_tokens=each.limit, seed=each.rng.getrandbits(31), **shared) for each in requests]
        answers = self.engine.generate([{"prompt_token_ids": each.ids} for each in requests], settings, use_tqdm=False)
        return [
            (list(sample.token_ids), [of[id].logprob for id, of in zip(sample.token_ids, sample.logprobs, strict=True)])
            for sample in (answer.outputs[0] for answer in answers)
        ]


class InTheEngine:
    """vLLM mixes it into its worker."""

    model_runner: Any

    def load_bucket(self, file: str) -> None:
        self.model_runner.get_model().load_weights(load_file(file).items())

    def shape_logits(self, temperature: float, excluded_ids: list[int]) -> None:
        """As `policy_logits` does. vLLM's raw log-probabilities are then the policy's, even under top-k and top-p."""
        model = self.model_runner.get_model()

        def compute_logits(*args: Any, **kwargs: Any) -> Tensor:
            logits = type(model).compute_logits(model, *args, **kwargs).float() / temperature
            logits[..., excluded_ids] = -torch.inf
            return logits

        model.compute_logits = compute_logits


def _lora_layers(model: Any) -> dict[str, Any]:
    return {name: layer for name, layer in model.named_modules() if hasattr(layer, "lora_A")}


def _is_mergeable(layer: Any) -> bool:
    return type(layer).__name__ == "Linear" and not layer.fan_in_fan_out and not any(layer.use_dora.values())


def _checkpoint_tensors(actor: Engine) -> Iterator[tuple[str, Tensor]]:
    """Under the checkpoint's names, which vLLM's loaders know, and with any adapter merged."""
    from transformers.core_model_loading import revert_weight_conversion

    model, adapted = actor.scorer.model, _lora_layers(actor.scorer.model)
    for name, parameter in model.named_parameters():
        if ".lora_" in name:
            continue
        tensor = whole(parameter.detach())
        if layer := adapted.get(name.removesuffix(".base_layer.weight")):
            first, second = (whole(part["default"].weight.detach()) for part in (layer.lora_A, layer.lora_B))
            tensor = tensor + layer.scaling["default"] * second @ first
        yield from revert_weight_conversion(model, {name.replace(".base_layer.", "."): tensor.to(actor.dtype)}).items()


def _buckets(tensors: Iterator[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    bucket: dict[str, Tensor] = {}
    for name, tensor in tensors:
        if sum(each.nbytes for each in bucket.values()) >= BUCKET_BYTES:
            yield bucket
            bucket = {}
        bucket[name] = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
    yield bucket
