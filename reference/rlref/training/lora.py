"""LoRA (Hu et al., arXiv:2106.09685) through peft, which puts its layers into the model in place."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from rlref.config import HFModelConfig
from rlref.errors import UsageError, first_line
from rlref.fs import copy_to_local


def add_adapter(model: Any, config: HFModelConfig) -> Any:
    """Freeze the model, and return peft's wrapper of it. None if the config asks for no LoRA."""
    if not config.lora_rank and not config.lora_adapter_path:
        return None
    import peft

    try:
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
            torch.default_generator.manual_seed(0)  # Every rank must start from the same weights.
            warnings.filterwarnings("error", ".*missing adapter keys")
            if config.lora_adapter_path:
                return peft.PeftModel.from_pretrained(
                    model, copy_to_local(config.lora_adapter_path), is_trainable=True, torch_device="cpu"
                )
            names = ("lora_alpha", "target_modules", "target_parameters", "exclude_modules")
            settings: dict[str, Any] = {name: getattr(config, name) for name in names}
            return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=config.lora_rank, **settings))
    except Exception as error:  # peft raises many types for an adapter that does not fit.
        key = "lora_adapter_path" if config.lora_adapter_path else "target_modules"
        raise UsageError(f"the model's {key}={getattr(config, key)} does not fit it: {first_line(error)}") from error


@contextmanager
def without_adapter(adapter: Any) -> Iterator[None]:
    """peft would also freeze the adapter meanwhile, and FSDP keeps whatever it finds at its first pass."""
    flags = [(parameter, parameter.requires_grad) for parameter in adapter.parameters()]

    def restore_flags() -> None:
        for parameter, flag in flags:
            parameter.requires_grad_(flag)

    with adapter.disable_adapter():
        restore_flags()
        yield
    restore_flags()
