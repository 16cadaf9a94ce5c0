"""A cluster of one process. verl's trainers, workers and agent loops run as they are, and Ray is never started."""

import asyncio
import concurrent.futures
import copy
import functools
import inspect
import os
import threading
import types
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

from rlconform.backends.intercept import find
from rlconform.backends.verl.queue import Queue, in_memory_queue


class Result(concurrent.futures.Future):
    """Stands for an object reference."""

    def __await__(self) -> Any:
        return asyncio.wrap_future(self).__await__()


@functools.cache
def _actors_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="actors", daemon=True).start()
    return loop


def _submit(function: Any, *args: Any, **kwargs: Any) -> Result:
    """Run it among the actors. A caller from outside gets its result once the tasks that it started are done too."""
    outside, result = threading.current_thread().name != "actors", Result()

    async def run() -> None:
        try:
            earlier = asyncio.all_tasks()
            value = function(*args, **kwargs)
            value = await value if inspect.isawaitable(value) else value
            while outside and (started := asyncio.all_tasks() - earlier):
                await asyncio.wait(started)
            result.set_result(value)
        except BaseException as error:
            result.set_exception(error)

    asyncio.run_coroutine_threadsafe(run(), _actors_loop())
    return result


class Actor:
    def __init__(self, actor_class: Any, args: Any = (), kwargs: Any = None, **options: Any) -> None:
        self.instance = _submit(actor_class.__ray_actor_class__, *args, **kwargs or {}).result()

    def __getattr__(self, name: str) -> Any:
        return types.SimpleNamespace(remote=functools.partial(_submit, getattr(self.instance, name)))


def _get(references: Any, **_: Any) -> Any:
    return [_get(reference) for reference in references] if isinstance(references, list) else references.result()


class WorkerGroup:
    """The workers of one role. With two ranks, each process runs the same trainer and its own share of each call."""

    def __init__(self, worker: Any, queue: Queue) -> None:
        self._worker, self._queue, self._dispatch_info = worker, queue, dict[str, Any]()
        self.world_size, self._rank = int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"])

    def _query_dispatch_info(self, role: str) -> list[int]:
        return list(range(self.world_size))

    def __getattr__(self, name: str) -> Any:
        method = getattr(self._worker, name)
        blocking = getattr(method, find("dispatch", "verl.single_controller.base.decorator:MAGIC_ATTR"))["blocking"]

        def call(*args: Any, **kwargs: Any) -> Any:
            result = self._on_batch(method, args[0]) if args and hasattr(args[0], "keys") else method(*args, **kwargs)
            return result if blocking else types.SimpleNamespace(get=lambda: result, futures=[])

        return call

    def _on_batch(self, method: Any, batch: Any) -> Any:
        import torch.distributed as dist
        from verl.utils import tensordict_utils

        in_queue = hasattr(batch, "partition_id")
        data = self._queue.kv_batch_get(batch.keys, batch.partition_id) if in_queue else copy.deepcopy(batch)
        if in_queue:
            tensordict_utils.assign_non_tensor(data, **batch.extra_info)
        if self.world_size == 1:
            output = method(data)
        else:
            outputs: list[Any] = [None] * self.world_size
            dist.all_gather_object(
                outputs, method(tensordict_utils.chunk_tensordict(data, self.world_size)[self._rank])
            )
            output = tensordict_utils.concat_tensordict(outputs) if outputs[0].batch_size else outputs[0]
        if in_queue and output.batch_size:
            self._queue.kv_batch_put(batch.keys, batch.partition_id, output.exclude("metrics"))
            return batch
        return output


@contextmanager
def local_cluster(sampler: Any) -> Iterator[Queue]:
    import ray

    groups = find("worker group", "verl.single_controller.ray.base")
    servers = find(
        "manager of inference servers that a scripted sampler can replace",
        "verl.workers.rollout.llm_server:LLMServerManager",
    )
    weights = find("checkpoint engine", "verl.checkpoint_engine:CheckpointEngineManager")
    node = {"NodeID": "0" * 54 + "01", "Alive": True, "Resources": {"CPU": 1}}

    def start_workers(group: Any, ray_cls_with_init: Any = None, **_: Any) -> None:
        group.local = ray_cls_with_init.cls.__ray_actor_class__()

    with ExitStack() as stack:
        queue = stack.enter_context(in_memory_queue())

        def spawn(group: Any, prefix_set: Any) -> dict[str, WorkerGroup]:
            return {role: WorkerGroup(group.local.worker_dict[role], queue) for role in prefix_set}

        idle = {name: mock.Mock(return_value=None) for name in vars(weights) if name == "__init__" or name[0] != "_"}
        for patch in (
            mock.patch.object(ray.actor.ActorClass, "_remote", lambda *args, **kwargs: Actor(*args, **kwargs)),
            mock.patch.multiple(ray, get=_get, nodes=lambda: [node]),
            mock.patch.multiple(groups.RayWorkerGroup, __init__=start_workers, spawn=spawn),
            mock.patch.object(groups.ResourcePoolManager, "_check_resource_available"),
            mock.patch.object(servers, "create", return_value=mock.Mock(get_client=lambda **_: sampler)),
            mock.patch.multiple(weights, **idle),
            mock.patch("verl.workers.engine_workers.get_rollout_class"),
            mock.patch("gc.collect"),  # verl calls it to free device memory, at a cost of a second each time.
        ):
            stack.enter_context(patch)
        yield queue
