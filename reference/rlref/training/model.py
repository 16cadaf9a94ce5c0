"""Any causal language model of transformers, as a policy or a critic that scores only the trained tokens."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from rlref.algorithms import entropy_from_logits, logprobs_from_logits
from rlref.config import HFModelConfig
from rlref.errors import UsageError, first_line
from rlref.training.batch import Sample
from rlref.training.layout import can_share_prompts, lay_out, placeholder_ids

# The float32 copies of this many logits exist at a time.
LOGITS_AT_ONCE = 2**23


def load_model(model_config: HFModelConfig, dtype: Any = "auto") -> Any:
    """With its vision tower, if the checkpoint has one."""
    config = model_config.hf_config
    vision = getattr(config, "vision_config", None) is not None
    auto = transformers.AutoModelForImageTextToText if vision else transformers.AutoModelForCausalLM
    try:
        # Newer releases would swap in kernels from the Hub, which is code that no trust_remote_code has allowed.
        options = {"trust_remote_code": model_config.trust_remote_code, "use_kernels": False}
        return auto.from_pretrained(model_config.local_path, config=config, dtype=dtype, **options)
    except (OSError, ValueError, ImportError, RuntimeError, SafetensorError) as error:
        raise UsageError(f"cannot load the weights of {model_config.path}: {first_line(error)}") from error


def to_device(inputs: dict[str, Any], device: torch.device) -> dict[str, Any]:
    return {key: value.to(device) for key, value in inputs.items()}


def policy_logits(logits: Tensor, temperature: float, config: Any) -> Tensor:
    """The distribution that is sampled and scored alike. A media placeholder without features would crash the model."""
    logits = logits.float() / temperature
    for token_id in placeholder_ids(config):
        logits[..., token_id] = -torch.inf
    return logits


class Scorer(nn.Module):
    """Returns one value for each trained token of `samples`, under `log_probs`, `entropy` or `values`."""

    def __init__(self, model_config: HFModelConfig, critic: bool = False) -> None:
        super().__init__()
        self.model, self.critic = load_model(model_config), critic
        self.share_prompts = can_share_prompts(self.model)
        if critic:
            self.model.set_output_embeddings(_value_head(model_config, self.model.get_output_embeddings()))
        if model_config.enable_gradient_checkpointing:
            # It was renamed in transformers 5. A model that cannot do it just needs more memory.
            with suppress(ValueError):
                getattr(self.model, "activation_checkpointing_enable", self.model.gradient_checkpointing_enable)()

    def vision_parameters(self) -> list[nn.Parameter]:
        """All that text alone leaves without a gradient."""
        text = (self.model.get_decoder(), self.model.get_input_embeddings(), self.model.get_output_embeddings())
        used = {id(parameter) for module in text for parameter in module.parameters()}
        vision = getattr(self.model.config, "vision_config", None) is not None
        return [parameter for parameter in self.model.parameters() if vision and id(parameter) not in used]

    def forward(self, samples: Sequence[Sample], temperature: float, entropy: bool) -> dict[str, Tensor]:
        layout, device = lay_out(self.model, samples, self.share_prompts), self.model.device
        places = (layout.labels, layout.rows, layout.columns)
        labels, rows, columns = (torch.tensor(values, dtype=torch.long).to(device) for values in places)
        # Logits are the largest tensor by far. The head gets only the places that are scored, and whatever a model does
        # after its head, such as soft-capping, still applies.
        head = self.model.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, hidden: hidden[0][rows, columns][None]):
            logits = self.model(**to_device(layout.inputs, device), use_cache=False).logits[0]

        def score(logits: Tensor, labels: Tensor) -> Tensor:
            logits = policy_logits(logits, temperature, self.model.config)
            return torch.stack(
                [logprobs_from_logits(logits, labels), *([entropy_from_logits(logits)] if entropy else [])]
            )

        if self.critic:
            output = {"values": logits[:, 0].float()}
        else:
            size = LOGITS_AT_ONCE // logits.shape[-1]
            chunks = zip(logits.split(size), labels.split(size), strict=True)
            scores = torch.cat(
                [checkpoint(score, *chunk, use_reentrant=False, preserve_rng_state=False) for chunk in chunks], 1
            )
            output = dict(zip(("log_probs", "entropy"), scores, strict=False))
        # Every rank must reduce the same gradients, whether or not its own samples have an image.
        unused = [parameter.flatten()[0] for parameter in self.vision_parameters() if torch.is_grad_enabled()]
        return {key: values + 0 * torch.stack(unused).sum() if unused else values for key, values in output.items()}


def _value_head(model_config: HFModelConfig, language_head: nn.Linear) -> nn.Linear:
    """The checkpoint's `score` layer if it has one, as a token classifier does, and else zero."""
    head = nn.Linear(language_head.in_features, 1)
    stored = {"weight": torch.zeros_like(head.weight), "bias": torch.zeros(1)}
    index = Path(model_config.local_path, "model.safetensors.index.json")
    name = (
        json.loads(index.read_bytes())["weight_map"].get("score.weight", "") if index.exists() else "model.safetensors"
    )
    if (file := Path(model_config.local_path, name)).is_file():
        with safe_open(file, "pt") as tensors:
            stored |= {
                key: tensors.get_tensor(f"score.{key}") for key in stored if f"score.{key}" in set(tensors.keys())
            }
    head.load_state_dict(stored)
    return head
