"""How samples are laid out as a model's inputs."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from rlref.training.batch import Sample, padded

# A shared prompt needs an explicit mask, which the fastest attention kernels do not take. It must save this much.
WORTH_SHARING = 0.75


@dataclass
class Layout:
    inputs: dict[str, Any]
    # For each trained token, in the order of the samples: its id, and the row and the column that predict it.
    labels: list[int]
    rows: list[int]
    columns: list[int]


def placeholder_ids(config: Any) -> dict[int, int]:
    """The ids that stand for media, each with its value in `mm_token_type_ids`."""
    named = (getattr(config, f"{kind}_token_id", None) for kind in ("image", "video"))
    return {token_id: kind for kind, token_id in enumerate(named, start=1) if token_id is not None}


def padded_inputs(
    model: Any, streams: Sequence[list[int]], features: Sequence[dict[str, Any]], left: bool = False
) -> dict[str, Any]:
    """One row for each stream. Positions are always explicit: Qwen's vision models otherwise reuse the last batch's."""
    ids = padded(streams, torch.long, left)
    mask = padded([[1] * len(stream) for stream in streams], torch.long, left)
    inputs = {"input_ids": ids, "attention_mask": mask, "position_ids": (mask.cumsum(-1) - 1).clamp(min=0)}
    for key in dict.fromkeys(key for row in features for key in row):
        tensors = [torch.as_tensor(row[key]) for row in features if key in row]
        # SmolVLM has a batch of one with a varying number of tiles. It skips tiles of zeros.
        inputs[key] = torch.cat(tensors) if tensors[0].dim() < 4 else _padded_tiles(tensors)
    if any(features):
        kinds = sum(kind * (ids == token_id) for token_id, kind in placeholder_ids(model.config).items()) * mask
        if hasattr(model.base_model, "get_rope_index"):  # Image tokens get a position in time, height and width.
            grids = {key: value for key, value in inputs.items() if "grid" in key}
            positions, _ = model.base_model.get_rope_index(ids, mm_token_type_ids=kinds, attention_mask=mask, **grids)
            inputs |= {"position_ids": positions, "mm_token_type_ids": kinds}
        elif "token_type_ids" in inspect.signature(model.forward).parameters:
            inputs["token_type_ids"] = kinds
    return inputs


def _padded_tiles(tensors: list[Tensor]) -> Tensor:
    if all(tensor.shape[1:] == tensors[0].shape[1:] for tensor in tensors):
        return torch.cat(tensors)
    return torch.nn.utils.rnn.pad_sequence([tiles for tensor in tensors for tiles in tensor], batch_first=True)


def can_share_prompts(model: Any) -> bool:
    """Only plain attention obeys a mask between responses. A recurrent state would carry one into the next."""
    config = model.config.get_text_config()
    only_kind = "sliding" if getattr(config, "sliding_window", None) else "full_attention"
    kinds = getattr(config, "layer_types", None) or [only_kind]
    plain = set(kinds) == {"full_attention"} and not getattr(model, "_is_stateful", False)
    return plain and model._supports_attention_backend and config._attn_implementation == "sdpa"


def lay_out(model: Any, samples: Sequence[Sample], share: bool) -> Layout:
    """Padded on the right, where a causal model never looks.

    With `share`, a row is one prompt and all its responses.
    """
    groups = [list(group) for _, group in groupby(samples, lambda sample: sample.prompt)]
    shared_size = len(groups) * max(len(group[0].prompt) + sum(len(s.response) for s in group) for group in groups)
    share = share and shared_size <= WORTH_SHARING * len(samples) * max(map(len, samples))
    if not share or any(sample.features for sample in samples):
        groups = [[sample] for sample in samples]

    layout = Layout({}, [], [], [])
    streams, positions, owners = [], [], []  # A token's owner is its response, counted from 1, or 0 in the prompt.
    for row, group in enumerate(groups):
        start = len(group[0].prompt)
        stream, position, owner = list(group[0].prompt), list(range(start)), [0] * start
        for number, sample in enumerate(group, start=1):
            trained = [index for index, live in enumerate(sample.mask) if live]
            layout.labels += [sample.response[index] for index in trained]
            layout.rows += [row] * len(trained)
            layout.columns += [len(stream) + index - 1 if index else start - 1 for index in trained]
            stream += sample.response
            position += range(start, len(sample))
            owner += [number] * len(sample.response)
        streams.append(stream)
        positions.append(position)
        owners.append(owner)

    layout.inputs = padded_inputs(model, streams, [group[0].features for group in groups])
    if len(groups) < len(samples):
        owner_of = padded(owners, torch.long, value=-1)
        visible = (owner_of[:, None, :] == 0) | (owner_of[:, None, :] == owner_of[:, :, None])  # [rows, query, key]
        layout.inputs |= {"attention_mask": visible.tril()[:, None], "position_ids": padded(positions, torch.long)}
    return layout
