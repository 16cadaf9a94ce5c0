"""verl's batch types: `DataProto`, and the `TensorDict` of nested tensors that its model engine takes."""

import ast
import pickle
from collections.abc import Callable
from typing import Any

from rlconform.backends.verl.source import Source
from rlconform.backends.verl_like.checkout import Part
from rlconform.protocol import Unsupported
from rlconform.protocol.jobs import Rearranged

TENSORS = ("tokens", "positions")
PROTOCOL, NESTED = "verl.protocol", "verl.utils.tensordict_utils"

# An operation gets the batch type's module, a batch and the request's argument. It returns a batch, or several.
Operation = Callable[[Any, Any, Any], Any]


def _tensor(values: Any) -> Any:
    import torch

    return torch.tensor(values)


def _reorder(module: Any, batch: Any, order: list[int]) -> Any:
    """It works in place, by design."""
    (copy := pickle.loads(pickle.dumps(batch))).reorder(_tensor(order))
    return copy


def _union(module: Any, batch: Any, _: Any) -> Any:
    shared = batch.select(["tokens"], ["name", "about", "parts"], deepcopy=True)
    return shared.union(batch.select(["tokens", "positions"], ["about", "parts"], deepcopy=True))


def _pickled(module: Any, batch: Any, _: Any) -> Any:
    return pickle.loads(pickle.dumps(batch))


# For each, the name in the module without which the stack does not have it.
OPERATIONS: dict[str, dict[str, tuple[str, Operation]]] = {
    "DataProto": {
        "split": ("chunk", lambda m, b, parts: b.chunk(parts)),
        "split-by-size": ("split", lambda m, b, size: b.split(size)),
        "join": ("concat", lambda m, b, parts: m.DataProto.concat(b.chunk(parts))),
        "select": ("select_idxs", lambda m, b, rows: b.select_idxs(rows)),
        "mask": ("select_idxs", lambda m, b, mask: b.select_idxs(_tensor(mask))),
        "slice": ("slice", lambda m, b, bounds: b[slice(*bounds)]),
        "reorder": ("reorder", _reorder),
        "repeat": ("repeat", lambda m, b, times: b.repeat(times, interleave=True)),
        "tile": ("repeat", lambda m, b, times: b.repeat(times, interleave=False)),
        "repeat-each": ("sample_level_repeat", lambda m, b, counts: b.sample_level_repeat(counts)),
        "pad": ("pad_dataproto_to_divisor", lambda m, b, size: m.pad_dataproto_to_divisor(b, size)[0]),
        "unpad": ("unpad_dataproto", lambda m, b, size: m.unpad_dataproto(*m.pad_dataproto_to_divisor(b, size))),
        "union": ("union", _union),
        "mini-batches": ("make_iterator", lambda m, b, size: list(b.make_iterator(size, 1))),
        "pickle": ("__getstate__", _pickled),
        "convert": ("from_tensordict", lambda m, b, _: m.DataProto.from_tensordict(b.to_tensordict())),
    },
    "TensorDict": {
        "split": ("chunk_tensordict", lambda m, b, parts: m.chunk_tensordict(b, parts)),
        "join": ("chunk_tensordict", lambda m, b, parts: m.concat_tensordict(m.chunk_tensordict(b, parts))),
        "select": ("index_select_tensor_dict", lambda m, b, rows: m.index_select_tensor_dict(b, rows)),
        "mini-batches": ("make_iterator", lambda m, b, size: list(m.make_iterator(b, size, 1))),
        "collate": ("list_of_dict_to_tensordict", lambda m, b, _: b),
    },
}


def batch_operations(code: Source) -> list[str]:
    modules = {"DataProto": PROTOCOL, "TensorDict": NESTED if code.defines("chunk_tensordict") else ""}
    return [
        f"{container}.{name}"
        for container, operations in OPERATIONS.items()
        for name, (needed, _) in operations.items()
        if f"def {needed}(" in code.texts.get(modules[container], "")
    ]


class Containers(Part):
    def rearrange(self, container: str, name: str, argument: Any, rows: list[dict[str, Any]]) -> Rearranged:
        if (container, name) == ("TensorDict", "join") and self.stack.code.body_has("concat_nested_tensors", ast.Eq):
            raise Unsupported("the stack joins only nested tensors of two dimensions")
        module = self.stack.public(PROTOCOL if container == "DataProto" else NESTED)
        items = [row | {key: _tensor(row[key]) for key in TENSORS} for row in rows]
        if container == "DataProto":
            batch = module.DataProto.from_single_dict(self.stack.public("collate_fn")(items))
        elif name == "collate":
            batch = module.list_of_dict_to_tensordict(items)
        else:
            batch = _nested(module, items)
        result = OPERATIONS[container][name][1](module, batch, argument)
        batches = list(result) if isinstance(result, list | tuple) else [result]
        return {"batches": [_rows_of(each, rows[0]) for each in batches], "input_afterwards": _rows_of(batch, rows[0])}


def _nested(module: Any, items: list[dict[str, Any]]) -> Any:
    import torch

    nest = getattr(module, "nested_tensor_from_tensor_list", None)
    columns: dict[str, Any] = {key: [item[key] for item in items] for key in items[0]}
    for key in TENSORS:
        columns[key] = nest(columns[key]) if nest else torch.nested.as_nested_tensor(columns[key], layout=torch.jagged)
    return module.get_tensordict(columns)


def _rows_of(batch: Any, keys: Any) -> list[dict[str, Any]]:
    if hasattr(batch, "non_tensor_batch"):
        fields = {**batch.batch, **batch.non_tensor_batch}
    else:
        fields = {key: batch.get(key) for key in keys}
    columns = {key: fields[key].unbind() if key in TENSORS else fields[key].tolist() for key in keys if key in fields}
    count = max(map(len, columns.values()))
    return [{key: column[row] for key, column in columns.items() if row < len(column)} for row in range(count)]
