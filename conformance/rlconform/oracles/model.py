"""A plain forward and backward pass: each sample alone, in float32 on the CPU, with the loss in float64."""

import functools
import inspect
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file

from rlconform.oracles import losses
from rlconform.oracles.media import with_pictures
from rlconform.oracles.probes import summarise_gradient
from rlconform.protocol.conventions import USUAL

Rows = list[list[float]]


class Model(torch.nn.Module):
    def __init__(self, path: str) -> None:
        super().__init__()
        self.path, self.vision = path, hasattr(transformers.AutoConfig.from_pretrained(path), "vision_config")
        auto = transformers.AutoModelForImageTextToText if self.vision else transformers.AutoModelForCausalLM
        model, about = auto.from_pretrained(path, attn_implementation="eager", output_loading_info=True)
        self.model, self.missing = model.float().eval(), sorted(about["missing_keys"])
        stored = load_file(file) if (file := Path(path, "model.safetensors")).exists() else {}
        self.head = [torch.nn.Parameter(stored[key].float()) for key in ("score.weight", "score.bias") if key in stored]
        self.trained = [*self.model.parameters(), *self.head]

    @functools.cached_property
    def image_processor(self) -> Any:
        return transformers.AutoProcessor.from_pretrained(self.path).image_processor

    def score(self, sample: dict[str, Any], temperature: float, suppress: bool, shift: int = 0) -> dict[str, Any]:
        """For each live token of the response. With a `shift`, it wrongly takes the output of another position."""
        ids, inputs = torch.tensor([sample["prompt"] + sample["response"]]), {}
        if sample.get("images"):
            inputs = dict(self.image_processor(with_pictures(sample["images"]), return_tensors="pt"))
            if "mm_token_type_ids" in inspect.signature(self.model.forward).parameters:
                inputs["mm_token_type_ids"] = (ids == self.model.config.image_token_id).long()
        self.model.base_model.rope_deltas = None
        places = torch.tensor([len(sample["prompt"]) + t for t, live in enumerate(sample["mask"]) if live])
        if self.head:
            hidden = self.model.base_model(input_ids=ids, use_cache=False, **inputs).last_hidden_state[0]
            return {"values": torch.nn.functional.linear(hidden[places - 1 + shift], *self.head)[:, 0]}
        logits = (
            self.model(input_ids=ids, use_cache=False, **inputs).logits[0, places - 1 + shift].double() / temperature
        )
        if suppress and self.vision:
            logits[:, [self.model.config.image_token_id, self.model.config.video_token_id]] = -1e9
        log_p = logits.log_softmax(-1)
        scores = {"log_probs": log_p[range(len(places)), ids[0, places]], "entropy": -(log_p.exp() * log_p).sum(-1)}
        if "teacher" in sample:
            likeliest, log_t = (torch.tensor(sample["teacher"][key])[places - 1] for key in ("ids", "log_probs"))
            scores["forward_kl"] = (log_t.exp() * (log_t - log_p.gather(-1, likeliest))).sum(-1)
        return scores

    def clear_gradient(self) -> None:
        for parameter in self.trained:
            parameter.grad = None

    def backward(self, role: str, samples: list[dict[str, Any]], settings: dict[str, Any], suppress: bool) -> float:
        """Add the gradient of the role's loss to that on the weights, and return that loss."""
        temperature, shift = settings.get("temperature", 1.0), settings.get("shift", 0)
        outputs = [self.score(sample, temperature, suppress, shift) for sample in samples]
        total, surrogate = 0.0, []
        for key in outputs[0]:
            term = functools.partial(_term, role, key, samples, settings)
            value, slopes = losses.value_and_gradient(term, [output[key].tolist() for output in outputs])
            total += value
            surrogate += [
                (output[key] * torch.tensor(slope)).sum() for output, slope in zip(outputs, slopes, strict=True)
            ]
        torch.stack(surrogate).sum().backward()
        return total


def _term(role: str, key: str, samples: list[dict[str, Any]], settings: dict[str, Any], x: Rows, frozen: Rows) -> float:
    """The part of the loss that depends on the model's output `key`."""
    mode, scale = settings.get("loss_agg_mode", "token-mean"), settings.get("loss_scale_factor", 1)

    def field(name: str) -> Rows:
        return [sample.get(name, [1.0] * len(row)) for sample, row in zip(samples, x, strict=True)]

    def each(formula: Any, *columns: Rows) -> Rows:
        return [[formula(*token) for token in zip(*rows, strict=True)] for rows in zip(*columns, strict=True)]

    if distillation := settings.get("distillation"):
        term = _distillation_term(key, samples, settings, x, frozen)
        if not distillation["use_task_rewards"]:
            return term
        task = _term(role, key, samples, settings | {"distillation": None}, x, frozen)
        return task + distillation["distillation_loss_coef"] * term
    if key == "forward_kl":
        return 0.0
    if key == "entropy":
        return -settings.get("entropy_coeff", 0.0) * losses.aggregate(x, settings.get("entropy_mode") or mode, scale)
    if role == "sft":
        return -losses.aggregate(x, "token-mean", 1)
    if role == "critic":
        error = functools.partial(losses.value_error, cliprange=settings.get("cliprange_value", 0.5))
        return losses.aggregate(each(error, x, field("old_values"), field("returns")), mode, scale)
    name = settings.get("policy_loss.loss_mode", "vanilla")
    terms = losses.policy_losses(
        name, x, frozen, field("old_log_probs"), field("advantages"), field("weights"), settings
    )
    clamps = settings.get("kl_clamps", USUAL["kl_clamps"])
    estimator = functools.partial(losses.kl, settings.get("kl_loss_type", "k3"), clamps=clamps)
    kl = each(estimator, x, frozen, field("ref_log_probs"))
    weight = settings.get("kl_loss_coef", 0.001) if settings.get("use_kl_loss") else 0.0
    return losses.aggregate(terms, mode, scale) + weight * losses.aggregate(kl, settings.get("kl_mode") or mode, scale)


def _distillation_term(
    key: str, samples: list[dict[str, Any]], settings: dict[str, Any], x: Rows, frozen: Rows
) -> float:
    """The forward KL on the teacher's likeliest tokens, or an estimate of the reverse KL at the sampled one."""
    name, mode = settings["distillation"]["loss_mode"], settings["loss_agg_mode"]
    if key != ("forward_kl" if name == "forward_kl_topk" else "log_probs"):
        return 0.0
    if key == "forward_kl":
        return losses.aggregate(x, mode, 1)

    def estimates(rows: Rows) -> Rows:
        found = []
        for sample, row, fixed in zip(samples, rows, frozen, strict=True):
            over_response = sample["teacher"]["log_probs"][len(sample["prompt"]) - 1 :]
            teacher = [given[0] for given, live in zip(over_response, sample["mask"], strict=True) if live]
            found.append([losses.kl(name, *token) for token in zip(row, fixed, teacher, strict=True)])
        return found

    if not settings["distillation"]["use_policy_gradient"]:
        return losses.aggregate(estimates(x), mode, 1)
    advantages = [[-estimate for estimate in row] for row in estimates(frozen)]
    old, ones = [sample["old_log_probs"] for sample in samples], [[1.0] * len(row) for row in x]
    clips = dict.fromkeys(("clip_ratio", "clip_ratio_low", "clip_ratio_high"), 0.2) | {"clip_ratio_c": 3.0}
    return losses.aggregate(losses.policy_losses("vanilla", x, frozen, old, advantages, ones, clips), mode, 1)


@functools.cache
def _model(path: str) -> Model:
    return Model(path)


@torch.no_grad()
def forward(path: str, samples: list[dict[str, Any]], temperature: float, suppress: bool) -> dict[str, Rows]:
    outputs = [_model(path).score(sample, temperature, suppress) for sample in samples]
    return {key: [output[key].tolist() for output in outputs] for key in outputs[0]}


def update(
    path: str, role: str, samples: list[dict[str, Any]], settings: dict[str, Any], suppress: bool, parts: Any = None
) -> dict[str, Any]:
    """With `parts`, each a list of rows, the sum over those of the loss of each alone."""
    (model := _model(path)).clear_gradient()
    batches = [[samples[row] for row in part] for part in parts] if parts else [samples]
    loss = sum(model.backward(role, batch, settings, suppress) for batch in batches)
    return {"loss": loss, "gradient": summarise_gradient(model.trained)}
