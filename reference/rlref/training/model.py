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
from transformers.utils import cached_file

from rlref.algorithms import entropy_from_logits, logprobs_from_logits
from rlref.config import HFModelConfig
from rlref.errors import UsageError, first_line
from rlref.training.batch import Sample
from rlref.training.layout import can_share_prompts, lay_out, placeholder_ids
from rlref.training.lora import add_adapter

# The float32 copies of this many logits exist at a time. A CPU is fastest on as many as its cache holds.
LOGITS_AT_ONCE, LOGITS_AT_ONCE_ON_A_CPU = 2**23, 2**20
UNREAD_OUTPUTS = ("output_router_logits", "output_hidden_states", "output_attentions")


def weight_files(model_config: HFModelConfig) -> list[Path]:
    """Of a Hub id, those that loading it has fetched."""
    folder = Path(model_config.local_path)
    if not folder.is_dir():
        folder = Path(cached_file(model_config.local_path, "config.json")).parent
    if (index := folder / "model.safetensors.index.json").exists() and not (folder / "model.safetensors").exists():
        return sorted(folder / name for name in set(json.loads(index.read_bytes())["weight_map"].values()))
    return sorted(folder.glob("model.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))


def load_model(model_config: HFModelConfig, dtype: Any = "auto", needs_head: bool = True) -> Any:
    """With its vision tower, if the checkpoint has one. It gains `unexpected_keys` and `excluded_ids`."""
    config = model_config.hf_config
    vision = getattr(config, "vision_config", None) is not None
    auto = transformers.AutoModelForImageTextToText if vision else transformers.AutoModelForCausalLM
    try:
        # Newer releases would swap in kernels from the Hub, which is code that no trust_remote_code has allowed.
        options = {"trust_remote_code": model_config.trust_remote_code, "use_kernels": False}
        model, about = auto.from_pretrained(
            model_config.local_path, config=config, dtype=dtype, output_loading_info=True, **options
        )
    except (OSError, ValueError, ImportError, RuntimeError, SafetensorError) as error:
        raise UsageError(f"cannot load the weights of {model_config.path}: {first_line(error)}") from error
    if missing := sorted(key for key in about["missing_keys"] if needs_head or not key.startswith("lm_head.")):
        others = f" It has {min(about['unexpected_keys'])}: rename its tensors." if about["unexpected_keys"] else ""
        problem = f"{len(missing)} weights would be random, such as {missing[0]}, since {model_config.path} lacks them."
        raise UsageError(f"{problem}{others or ' Check that it is whole, and that its config fits.'}")
    model.unexpected_keys = set(about["unexpected_keys"])
    # The pad token's embedding gets no gradient, and a tokenizer that has none pads with its stop token.
    if (embedding := model.get_input_embeddings()).padding_idx != model_config.saved_pad_id:
        embedding.padding_idx = None
    # A head is padded with rows that have no token. A media placeholder without features would crash the model.
    rows = set(range(model.get_output_embeddings().weight.shape[0]))
    tokens = set(model_config.tokenizer.get_vocab().values()) if model_config.tokenizer else rows
    model.excluded_ids = sorted(rows - (tokens - set(placeholder_ids(config))))
    # A config may ask for outputs that nothing here reads, such as the experts' balancing loss.
    parts = (config, config.get_text_config())
    if unread := {key: False for key in UNREAD_OUTPUTS if any(getattr(part, key, False) for part in parts)}:
        model.register_forward_pre_hook(lambda _, args, kwargs: (args, kwargs | unread), with_kwargs=True)
    return model


def to_device(inputs: dict[str, Any], device: torch.device) -> dict[str, Any]:
    return {key: value.to(device) for key, value in inputs.items()}


def policy_logits(logits: Tensor, temperature: float, model: Any) -> Tensor:
    """The distribution that is sampled and scored alike."""
    logits = logits.float() / temperature
    if model.excluded_ids:
        logits[..., model.excluded_ids] = -torch.inf
    return logits


class Scorer(nn.Module):
    """Returns one value for each trained token of `samples`, under `log_probs`, `entropy` or `values`."""

    adapter: Any  # With LoRA, peft's wrapper of `model`.

    def __init__(self, model_config: HFModelConfig, critic: bool = False, trained: bool = True) -> None:
        super().__init__()
        self.model, self.critic = load_model(model_config, needs_head=not critic), critic
        self.share_prompts = can_share_prompts(self.model)
        if critic:
            self.model.set_output_embeddings(_value_head(model_config, self.model.get_output_embeddings()))
        self.model.requires_grad_(trained)
        vars(self)["adapter"] = add_adapter(self.model, model_config) if trained else None  # It is no submodule.
        if critic:
            self.model.get_output_embeddings().requires_grad_(trained)
        if model_config.enable_gradient_checkpointing:
            # It was renamed in transformers 5. A model that cannot do it just needs more memory.
            with suppress(ValueError):
                getattr(self.model, "activation_checkpointing_enable", self.model.gradient_checkpointing_enable)()

    def remove_dropout(self) -> None:
        """With it, even a step's first update would be off-policy."""
        for module in self.modules():
            for name, value in list(vars(module).items()):
                is_a_rate = "drop" in name or "jitter" in name or (name == "p" and isinstance(module, nn.Dropout))
                if is_a_rate and isinstance(value, float):
                    setattr(module, name, 0.0)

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
            logits = self.model(**to_device(layout.inputs, device), use_cache=False).logits.squeeze(0)

        def log_probs_of(logits: Tensor, labels: Tensor) -> Tensor:
            return logprobs_from_logits(policy_logits(logits, temperature, self.model), labels)

        def entropy_of(logits: Tensor, _: Tensor) -> Tensor:
            return entropy_from_logits(policy_logits(logits, temperature, self.model))

        def in_chunks(function: Any, logits: Tensor) -> Tensor:
            size = max((LOGITS_AT_ONCE_ON_A_CPU if logits.is_cpu else LOGITS_AT_ONCE) // logits.shape[-1], 1)
            chunks = zip(logits.split(size), labels.split(size), strict=True)
            return torch.cat([checkpoint(function, *c, use_reentrant=False, preserve_rng_state=False) for c in chunks])

        output = {"values": logits[:, 0].float()} if self.critic else {"log_probs": in_chunks(log_probs_of, logits)}
        if entropy and not self.critic:  # Its backward pass runs only if the loss uses it.
            output["entropy"] = in_chunks(entropy_of, logits)
        # Every rank must reduce the same gradients, whether or not its own samples have an image.
        unused = [parameter.flatten()[0] for parameter in self.vision_parameters() if torch.is_grad_enabled()]
        return {key: values + 0 * torch.stack(unused).sum() if unused else values for key, values in output.items()}


def _value_head(model_config: HFModelConfig, language_head: nn.Linear) -> nn.Linear:
    """The checkpoint's `score` layer if it has one, as a token classifier does, and else zero."""
    head = nn.Linear(language_head.in_features, 1)
    stored = {"weight": torch.zeros_like(head.weight), "bias": torch.zeros(1)}
    for file in (file for file in weight_files(model_config) if file.suffix == ".safetensors"):
        with safe_open(file, "pt") as tensors:
            names = set(tensors.keys())
            stored |= {key: tensors.get_tensor(f"score.{key}") for key in stored if f"score.{key}" in names}
    head.load_state_dict(stored)
    return head
