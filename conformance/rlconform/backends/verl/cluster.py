"""A cluster of one process. verl's trainers, workers and agent loops run on it."""

import copy
import gc
import os
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from rlconform.backends.verl import samplers
from rlconform.backends.verl.checkout import VerlCheckout
from rlconform.standins import SAMPLER, StandIn, do_nothing
from rlconform.standins.actors import RAY, copy_of, in_process, ray_in_process, submit
from rlconform.standins.queue import Queue, in_memory_queue

PASSES_BLAME = True

NO_SYNC = StandIn("no weight sync", "the sampler gets weights only in the cases that are about them")
NO_COLLECTION = StandIn("no garbage collection", "verl asks for it to free device memory, at a second each time")
UPDATES = ("update_actor", "update_critic", "train_mini_batch")
SYNCS = ("update_weights", "execute_checkpoint_engine", "wake_up", "sleep")


@dataclass
class Cluster:
    stack: VerlCheckout
    queue: Queue | None = None
    # Gets the role and the tensors of each batch that a worker is about to train on, and may change them.
    before_update: Callable[[str, Any], None] = lambda role, tensors: None
    groups: dict[str, "WorkerGroup"] = field(default_factory=dict)


class WorkerGroup:
    """The workers of one role. Of several ranks, each runs the same trainer and its own share of each call."""

    def __init__(self, cluster: Cluster, role: str, worker: Any, actor: Any = None) -> None:
        """Colocated roles share an `actor`, which passes each call on to the role's worker."""
        self._cluster, self._role, self._worker, self._actor = cluster, role, worker, actor
        self._dispatch_info = dict[str, Any]()
        self.world_size, self._rank = int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"])

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For a trainer that asks what it has."""
        return self._cluster.stack.public("RayWorkerGroup")

    @property
    def workers(self) -> list[Any]:
        """Their handles, through which a real inference server learns of their devices."""
        on_it = types.SimpleNamespace(remote=lambda function: submit(function, self._worker))
        return [types.SimpleNamespace(__ray_call__=on_it)] * self.world_size

    def _of_all_ranks(self, value: Any) -> list[Any]:
        import torch.distributed as dist

        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value)
        return values

    def _query_dispatch_info(self, mesh: str | None) -> list[int]:
        """Each rank's share of a batch. Without a mesh, each has its own."""
        if self.world_size == 1 or not mesh:
            return list(range(self.world_size))
        return self._of_all_ranks(self._worker._query_dispatch_info(mesh))

    def _method(self, name: str) -> Any:
        return getattr(self._actor, f"{self._role}_{name}", getattr(self._worker, name, None))

    def __getattr__(self, name: str) -> Any:
        method = self._method(name)
        registration = getattr(method, self._cluster.stack.public("MAGIC_ATTR"), None)
        if registration is None:
            raise AttributeError(f"a worker group has no attribute {name!r}", name=name, obj=self)

        def call(*args: Any, **kwargs: Any) -> Any:
            if name == "execute_checkpoint_engine":  # Each argument has a value for each rank.
                args, kwargs = tuple(arg[self._rank] for arg in args), {key: kwargs[key][self._rank] for key in kwargs}
            if name in SYNCS:
                return [submit(method, *args, **kwargs)]
            if args and any(hasattr(args[0], mark) for mark in ("meta_info", "batch_size", "partition_id")):
                result = self._on_batch(name, *args, **kwargs)
            else:
                result = [method(*args, **kwargs)] * self.world_size
            return result if registration["blocking"] else types.SimpleNamespace(get=lambda: result, futures=[])

        return call

    def _on_batch(self, name: str, batch: Any, *others: Any, **options: Any) -> Any:
        queue = self._cluster.queue if hasattr(batch, "partition_id") else None
        data = batch
        if queue:
            data = queue.kv_batch_get(batch.keys, batch.partition_id)
            self._cluster.stack.public("assign_non_tensor")(data, **batch.extra_info)
        if name in UPDATES:
            role = "critic" if "critic" in self._role else "actor"
            self._cluster.before_update(role, data.batch if hasattr(data, "meta_info") else data)
        method = self._method(name)
        mode = getattr(method, self._cluster.stack.public("MAGIC_ATTR"))["dispatch_mode"]
        mesh = next(iter(getattr(mode["dispatch_fn"], "args", ())), None) if isinstance(mode, dict) else None
        data = data if queue else copy_of(data)
        output = self._on_all_ranks(lambda part: method(part, *others, **options), data, mesh)
        if queue and output.batch_size:
            queue.kv_batch_put(batch.keys, batch.partition_id, output.exclude("metrics"))
            return batch
        return output

    def _on_all_ranks(self, method: Any, data: Any, mesh: str | None) -> Any:
        """Of the ranks that have one share, the mesh says whose answer counts."""
        if self.world_size == 1:
            return method(data)
        public, shares = self._cluster.stack.public, self._query_dispatch_info(mesh)
        chunk = type(data).chunk if hasattr(data, "meta_info") else public("chunk_tensordict")
        output = method(chunk(data, max(shares) + 1)[shares[self._rank]])
        counts = not mesh or self._worker._query_collect_info(mesh)
        outputs = [each for each in self._of_all_ranks(output if counts else None) if each is not None]
        if hasattr(data, "meta_info"):
            return type(data).concat(outputs)
        return public("concat_tensordict")(outputs) if outputs[0].batch_size else outputs[0]


def _give_an_engine(worker: Any, builder: str) -> None:
    """Up to verl 0.5, a worker builds its own, whether its class is verl's or a project's."""

    def build(*_: Any, **__: Any) -> Any:
        model_config = types.SimpleNamespace(tokenizer=worker.tokenizer)
        return samplers.Engine(worker.config.rollout, model_config), samplers.Resharding()

    SAMPLER.install(worker, **{builder: build})


def _worker_groups(cluster: Cluster) -> Iterator[Any]:
    public = cluster.stack.public
    keep_arguments = public("RayClassWithInitArgs").__init__

    def send_arguments(holder: Any, /, cls: Any, *args: Any, **kwargs: Any) -> None:
        """Workers change their config, and must have a copy of it."""
        keep_arguments(holder, cls, *copy.deepcopy(args), **copy.deepcopy(kwargs))

    def start(group: Any, ray_cls_with_init: Any = None, worker_handles: Any = None, **_: Any) -> None:
        if worker_handles:  # Those of a sampler on devices of its own, which are there already.
            group.__class__ = WorkerGroup
            WorkerGroup.__init__(group, cluster, "rollout", *worker_handles)
        else:
            group.local = in_process(ray_cls_with_init.cls)()
            for role, worker in group.local.worker_dict.items():
                if "rollout" in role and not cluster.stack.has("_ROLLOUT_REGISTRY"):
                    _give_an_engine(worker, cluster.stack.member(worker, "_build_rollout"))

    def spawn(group: Any, prefix_set: Any) -> dict[str, WorkerGroup]:
        spawned = {role: WorkerGroup(cluster, role, group.local.worker_dict[role], group.local) for role in prefix_set}
        cluster.groups |= spawned
        return spawned

    yield RAY.patch(public("RayClassWithInitArgs"), __init__=send_arguments)
    yield RAY.patch(public("RayWorkerGroup"), __init__=start, spawn=spawn)
    yield RAY.patch(public("ResourcePoolManager"), _check_resource_available=do_nothing, create=True)


def emptied(stand_in: StandIn, manager: type) -> Any:
    """A patch under which the class's constructor and public methods do nothing."""
    return stand_in.patch(
        manager, **{name: do_nothing for name in vars(manager) if name == "__init__" or name[0] != "_"}
    )


def _inference(stack: VerlCheckout, syncs: bool) -> Iterator[Any]:
    if "vllm" in stack.adapter.engines:
        return
    if stack.has("_ROLLOUT_REGISTRY"):
        engines = stack.public("_ROLLOUT_REGISTRY")
        yield SAMPLER.patch_items(engines, dict.fromkeys(engines, f"{samplers.__name__}.Engine"))
    if stack.has("RolloutReplicaRegistry"):
        yield SAMPLER.patch(stack.public("RolloutReplicaRegistry"), get=lambda *_: samplers.Server)
    if stack.has("CheckpointEngineManager") and not syncs:
        yield emptied(NO_SYNC, stack.public("CheckpointEngineManager"))
    if stack.has("_agent_loop_registry"):
        loop = {"_target_": f"{samplers.__name__}.WholeEpisodes"}
        yield SAMPLER.patch_items(stack.public("_agent_loop_registry"), {"scripted": loop})


def forget_the_users_files() -> None:
    """Some generations load a reward's file once in a process, and a real job has its own."""
    sys.modules.pop("custom_module", None)


@contextmanager
def local_cluster(stack: VerlCheckout, entrypoint: str, dtype: str, syncs: bool = False) -> Iterator[Cluster]:
    from rlconform.standins.hardware import training_hardware

    cluster = Cluster(stack)
    with ExitStack() as patches:
        hardware = training_hardware(dtype, stack.sees_kernels)
        for patch in (ray_in_process(), hardware, *_worker_groups(cluster), *_inference(stack, syncs)):
            patches.enter_context(patch)
        patches.enter_context(NO_COLLECTION.patch(gc, collect=do_nothing))
        patches.callback(forget_the_users_files)
        if entrypoint == "v1":
            cluster.queue = patches.enter_context(in_memory_queue())
        yield cluster
