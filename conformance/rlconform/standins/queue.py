"""TransferQueue's key-value interface over a dict. The real one needs Ray and sockets."""

import copy
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

from rlconform.standins import StandIn, do_nothing

QUEUE = StandIn("TransferQueue", "a dict in this process")


class Queue:
    def __init__(self) -> None:
        self.rows: dict[tuple[str, str], dict[str, Any]] = {}
        self.tags: dict[str, dict[str, dict[str, Any]]] = {}
        self.after_put: Callable[[dict[str, Any]], None] = lambda row: None  # It may change the row.

    def meta(self, keys: list[str], partition_id: str) -> Any:
        from transfer_queue import KVBatchMeta

        return KVBatchMeta(
            partition_id=partition_id, keys=list(keys), tags=[dict(self.tags[partition_id][key]) for key in keys]
        )

    def kv_batch_put(self, keys: list[str], partition_id: str, fields: Any = None, tags: Any = None, **_: Any) -> Any:
        import torch

        for name, column in () if fields is None else fields.items():
            values = column.unbind(0) if isinstance(column, torch.Tensor) else column.tolist()
            for key, value in zip(keys, values, strict=True):
                self.rows.setdefault((partition_id, key), {})[name] = _copied(value)
        for key, tag in zip(keys, tags or [{}] * len(keys), strict=True):
            self.tags.setdefault(partition_id, {}).setdefault(key, {}).update(copy.deepcopy(tag))
            self.after_put(self.rows.get((partition_id, key), {}))
        return self.meta(keys, partition_id)

    def kv_put(self, key: str, partition_id: str, fields: Any = None, tag: Any = None, **_: Any) -> Any:
        self.rows.setdefault((partition_id, key), {}).update(
            {name: _copied(value) for name, value in (fields or {}).items()}
        )
        return self.kv_batch_put([key], partition_id, tags=[tag or {}])

    def kv_batch_get(self, keys: list[str] | str, partition_id: str, select_fields: Any = None) -> Any:
        """As the real one, it leaves out a field that is not there, and nests tensors."""
        import torch
        from tensordict import NonTensorStack, TensorDict

        keys, select_fields = _listed(keys), _listed(select_fields)
        rows, columns = [self.rows[partition_id, key] for key in keys], {}
        for name in (name for name in select_fields or rows[0] if all(name in row for row in rows)):
            values = [row[name] for row in rows]
            if not all(isinstance(value, torch.Tensor) for value in values):
                columns[name] = NonTensorStack.from_list([_wrapped(value) for value in values])
            else:
                columns[name] = (
                    torch.nested.as_nested_tensor(values, layout=torch.jagged)
                    if values[0].dim()
                    else torch.stack(values)
                )
        return TensorDict(columns, batch_size=len(keys))

    def kv_list(self, partition_id: str | None = None) -> dict[str, Any]:
        return {
            name: {key: dict(tag) for key, tag in tags.items()}
            for name, tags in self.tags.items()
            if partition_id in (None, name)
        }

    def kv_clear(self, keys: list[str] | str, partition_id: str) -> None:
        for key in _listed(keys):
            self.rows.pop((partition_id, key), None)
            self.tags.get(partition_id, {}).pop(key, None)

    def save_checkpoint(self, folder: str, **_: Any) -> None:
        Path(folder).mkdir(parents=True, exist_ok=True)
        Path(folder, "queue").write_bytes(pickle.dumps((self.rows, self.tags)))

    def load_checkpoint(self, folder: str) -> None:
        self.rows, self.tags = pickle.loads(Path(folder, "queue").read_bytes())


def _listed(names: Any) -> Any:
    return [names] if isinstance(names, str) else names


def _copied(value: Any) -> Any:
    """The real one keeps its values in another process."""
    return value.detach().clone() if hasattr(value, "detach") else copy.deepcopy(value)


def _wrapped(value: Any) -> Any:
    from tensordict import NonTensorData

    return NonTensorData(_copied(value))


@contextmanager
def in_memory_queue() -> Iterator[Queue]:
    import transfer_queue

    queue = Queue()
    methods = {name: getattr(queue, name) for name in vars(Queue) if name.startswith(("kv_", "save_", "load_"))}
    methods |= {f"async_{name}": mock.AsyncMock(side_effect=method) for name, method in methods.items()}
    with QUEUE.patch(transfer_queue, init=do_nothing, close=do_nothing, create=True, **methods):
        yield queue
