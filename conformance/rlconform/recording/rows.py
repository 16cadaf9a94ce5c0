"""From a trainer's batch to the rows of a record."""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

from rlconform.protocol.record import Row

# A trained row's fields, under verl's names.
FIELDS = {
    "scores": ("token_level_scores", "rm_scores"),
    "rewards": ("token_level_rewards", "rm_scores"),
    "advantages": ("advantages",),
    "returns": ("returns",),
    "values": ("values",),
    "old_log_probs": ("old_log_probs",),
    "ref_log_probs": ("ref_log_prob",),
    "rollout_log_probs": ("rollout_log_probs",),
}


@dataclass
class BatchRow:
    """A row as its trainer has it. `columns` are its tensors, in which the response begins at `start`."""

    prompt: Any
    response: Any
    columns: Mapping[str, Any]
    start: int = 0

    def row(self) -> Row:
        span = slice(self.start, self.start + len(self.response))
        row: Any = {"prompt": _ids(self.prompt), "response": _ids(self.response)}
        row["mask"] = self.columns["response_mask"][span].int().tolist()
        for field, names in FIELDS.items():
            if name := next((name for name in names if name in self.columns), None):
                row[field] = self.columns[name][span].float().tolist()
        return row


def _ids(ids: Any) -> list[int]:
    return ids if isinstance(ids, list) else ids.tolist()


def of_verl(tensors: Any) -> Iterator[BatchRow]:
    """The batch is padded, or nested."""
    import torch

    columns = {key: value.unbind() for key, value in tensors.items() if isinstance(value, torch.Tensor) and value.ndim}
    for row in range(len(columns["responses"])):
        own = {key: column[row] for key, column in columns.items()}
        response, start = own["responses"], 0
        if tensors["responses"].is_nested:
            prompt = own["prompts"]
        else:  # A project may give a whole conversation as the response, and pad that on the left.
            prompt = own["prompts"] if "prompts" in own else own["input_ids"][: -len(response)]
            in_prompt, in_response = own["attention_mask"].bool().split([len(prompt), len(response)])
            prompt, response = prompt[in_prompt], response[in_response]
            own.setdefault("response_mask", in_response)
            start = int(in_response.int().argmax())
        if len(response) and not len(prompt):  # Nothing predicts the first token.
            prompt, response, start = response[:1], response[1:], start + 1
        yield BatchRow(prompt, response, own, start)


def groups_of(rows: Sequence[BatchRow], labels: Sequence[Hashable] | None, size: int) -> list[int]:
    """The stack's `labels` tell apart two groups of one prompt, and join the steps of an agent.

    They do not count if they mix prompts of which each was sampled `size` times.
    """
    prompts = [hash(tuple(_ids(row.prompt))) for row in rows]
    whole = size > 1 and not any(count % size for count in Counter(prompts).values())
    mixed = labels is not None and len(set(zip(labels, prompts, strict=True))) > len(set(labels))
    numbers: dict[Hashable, int] = {}
    return [
        numbers.setdefault(key, len(numbers)) for key in (prompts if labels is None or (whole and mixed) else labels)
    ]


def whole_groups(rows: Sequence[BatchRow], groups: Sequence[int], tokens: int) -> list[Row]:
    """As many as have that many tokens, and at least one. Their prompts choose them, and so alike on two devices."""
    sizes, kept, lots = Counter[int](), set[int](), dict[int, int]()
    for row, group in zip(rows, groups, strict=True):
        sizes[group] += len(row.prompt) + len(row.response)
        lots.setdefault(group, hash(tuple(_ids(row.prompt))))
    for group in sorted(sizes, key=lots.__getitem__):
        if sizes[group] <= tokens or not kept:
            kept.add(group)
            tokens -= sizes[group]
    return [row.row() | {"group": group} for row, group in zip(rows, groups, strict=True) if group in kept]


def numbers_in(metrics: Mapping[str, Any]) -> dict[str, float]:
    plain = {key: value.item() if getattr(value, "ndim", None) == 0 else value for key, value in metrics.items()}
    return {key: float(value) for key, value in plain.items() if isinstance(value, Real)}
