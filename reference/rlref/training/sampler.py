"""Sampling in this process, on transformers.

Each distinct prompt is run once, and its cache is copied for its samples.
"""

import inspect
import random
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers.cache_utils import DynamicLayer

from rlref.config.schema import SamplingConfig
from rlref.training.layout import padded_inputs
from rlref.training.model import policy_logits, to_device


@dataclass
class Request:
    ids: list[int]
    features: dict[str, Any]
    limit: int
    rng: random.Random  # Its own, so that a sample does not depend on its batch or on the number of ranks.


Completion = tuple[list[int], list[float]]  # The sampled ids, and the log-probability of each.


class GrowingLayer(DynamicLayer):
    """transformers copies a layer's whole cache to append a token. This one keeps room for the next 64."""

    keys: Tensor
    values: Tensor
    room: tuple[Tensor, ...] = ()

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        held = self.keys, self.values
        length = held[0].shape[-2]
        if not self.room or self.room[0].shape[-2] == length:
            self.room = tuple(torch.nn.functional.pad(tensor, (0, 0, 0, 64)) for tensor in held)
        for buffer, token in zip(self.room, (keys, values), strict=True):
            buffer[..., length : length + 1, :] = token
        self.keys, self.values = (buffer[..., : length + 1, :] for buffer in self.room)
        return self.keys, self.values


def _keep_rows(cache: Any, rows: Tensor) -> None:
    cache.reorder_cache(rows)
    for layer in getattr(cache, "layers", ()):
        if type(layer) in (DynamicLayer, GrowingLayer):
            layer.__class__, layer.room = GrowingLayer, ()


class FewRows(TorchFunctionMode):
    """On a CPU, MKL multiplies a few dozen rows by a large matrix twice as fast if the matrix stands on the left."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.nn.functional.linear and args[2:] == (None,) and args[1].numel() > 2**16:
            rows, weight = args[0].flatten(0, -2), args[1]
            if rows.is_cpu and 8 <= len(rows) <= 48:
                return (weight @ rows.T).T.contiguous().unflatten(0, args[0].shape[:-1])
        return function(*args, **(kwargs or {}))


@torch.no_grad()
def sample(
    model: Any, requests: Sequence[Request], config: SamplingConfig, stop_ids: Collection[int]
) -> list[Completion]:
    device, parameters = model.device, inspect.signature(model.forward).parameters
    cache_name = "cache" if "cache" in parameters else "past_key_values"  # It was renamed in transformers 5.
    last_only = {"logits_to_keep": 1} if "logits_to_keep" in parameters else {}

    distinct: list[Request] = []
    sources = []
    for request in requests:
        if not distinct or request.ids != distinct[-1].ids or request.features is not distinct[-1].features:
            distinct.append(request)
        sources.append(len(distinct) - 1)
    streams, features = [request.ids for request in distinct], [request.features for request in distinct]
    inputs = to_device(padded_inputs(model, streams, features, left=True), device)
    output = model(**inputs, use_cache=True, **last_only)
    cache, logits, mask = output[cache_name], output.logits[:, -1], inputs["attention_mask"]
    # After an image, positions go on from the largest that it used, on any of its three axes.
    position = inputs["position_ids"].reshape(-1, *mask.shape).amax((0, 2))

    completions: list[Completion] = [([], []) for _ in requests]
    rows = list(range(len(requests)))  # The request in each row of the cache.
    kept = torch.tensor(sources).to(device)
    _keep_rows(cache, kept)
    logits, mask, position = logits[kept], mask[kept], position[kept]
    running = set(rows)
    while True:
        draws = torch.tensor([requests[row].rng.random() if row in running else 0.0 for row in rows]).to(device)
        tokens, log_probs = _choose(policy_logits(logits, config.temperature or 1.0, model), draws, config)
        for row, token, log_prob in zip(rows, tokens.tolist(), log_probs.tolist(), strict=True):
            if row in running:
                completions[row][0].append(token)
                completions[row][1].append(log_prob)
                if token in stop_ids or len(completions[row][0]) >= requests[row].limit:
                    running.remove(row)
        if not running:
            return completions
        if len(running) <= 0.75 * len(rows):  # Dropping a row copies the whole cache, so finished rows wait for others.
            kept = torch.tensor([index for index, row in enumerate(rows) if row in running]).to(device)
            _keep_rows(cache, kept)
            tokens, mask, position, rows = tokens[kept], mask[kept], position[kept], sorted(running)
        mask, position = torch.nn.functional.pad(mask, (0, 1), value=1), position + 1
        step = {"input_ids": tokens[:, None], "attention_mask": mask, "position_ids": position[:, None]}
        with FewRows():
            logits = model(**step, **{cache_name: cache}, use_cache=True).logits[:, -1]


def _choose(logits: Tensor, draws: Tensor, config: SamplingConfig) -> tuple[Tensor, Tensor]:
    """Each row's token, by inverting the distribution at its draw from [0, 1), and its untruncated log-probability."""
    log_probs = logits.log_softmax(-1)
    tokens = log_probs.argmax(-1, keepdim=True)
    if config.do_sample and config.temperature:
        weights = log_probs.exp()
        if 0 < config.top_k < weights.shape[-1]:
            weights = weights * (log_probs >= log_probs.topk(config.top_k).values[:, -1:])
        if config.top_p < 1:
            ordered = weights.sort(descending=True).values
            needed = (ordered.cumsum(-1) - ordered < config.top_p * ordered.sum(-1, keepdim=True)).sum(-1, keepdim=True)
            weights = weights * (weights >= ordered.gather(-1, (needed - 1).clamp(min=0)))
        cumulative = weights.cumsum(-1)
        passed = cumulative <= draws[:, None] * cumulative[:, -1:]
        drawn = passed.sum(-1, keepdim=True).clamp(max=weights.shape[-1] - 1)
        tokens = torch.where(weights.gather(-1, drawn) > 0, drawn, tokens)  # Rounding can land on an excluded token.
    return tokens[:, 0], log_probs.gather(-1, tokens)[:, 0]
