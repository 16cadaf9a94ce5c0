"""verl's weight sync as it is, between the trainer and stand-ins for the inference engine and for the wire."""

import asyncio
import concurrent.futures
import functools
import importlib.util
import tempfile
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, ClassVar

from rlconform.backends.journal import HeldWeights
from rlconform.backends.verl import samplers
from rlconform.backends.verl.checkout import VerlCheckout
from rlconform.standins import ENGINE_MEMORY, StandIn
from rlconform.standins.actors import in_process
from rlconform.standins.hardware import redirected

PASSES_BLAME = True

NO_NCCL = StandIn("weight transport", "a queue in place of NCCL, and small buckets")
WIRE = "rlconform"  # The name under which the stand-in for NCCL is registered as a checkpoint engine.
BUCKETS = "verl.workers.rollout.vllm_rollout.bucketed_weight_transfer"
# In bytes, since the config's smallest bucket holds a whole fixture. verl's sender to a colocated engine needs room for
# the largest tensor. Its checkpoint engines cut a tensor into chunks.
BUCKET_SIZE, CHUNK_SIZE = 160 * 1024, 20 * 1024

Tensors = list[tuple[str, Any]]


class Receiver(samplers.Engine):
    """The trainer's handle on an inference engine."""

    held: ClassVar[HeldWeights]
    deliver: ClassVar[Callable[[Tensors], Tensors]]

    def __init__(self, config: Any = None, **others: Any) -> None:
        super().__init__(config, **others)
        if "dummy" not in config.load_format:
            self.held.load_checkpoint()

    async def resume(self, tags: list[str]) -> None:
        self.held.awake |= "kv_cache" in tags

    async def update_weights(
        self, weights: Any, peft_config: Any = None, base_sync_done: bool = False, **_: Any
    ) -> None:
        if hasattr(weights, "__aiter__"):
            tensors = [(name, tensor.detach().clone()) async for name, tensor in weights]
        else:
            tensors = type(self).deliver([(name, tensor.detach().clone()) for name, tensor in weights])
        if peft_config and base_sync_done:
            self.held.load_adapter(tensors, peft_config)
        else:
            self.held.load(tensors)


class Replica(samplers.Server):
    """Beside the trainer it sleeps between steps. Apart from it, it has a worker that receives the weights."""

    worker_class: ClassVar[Any] = None
    trainer: Any = None

    def __init__(self, config: Any, model_config: Any, **others: Any) -> None:
        super().__init__(**others)
        self.workers = [self.worker_class(config, model_config)] if self.worker_class else []
        self.sleeps = config.free_cache_engine and not self.workers

    async def init_hybrid(self, worker_group: Any) -> None:
        self.trainer = worker_group

    async def _tell_the_trainer(self, name: str) -> None:
        """Up to verl 0.7.0, its worker then changes its mode, and sends the weights as it wakes."""
        for result in getattr(self.trainer, name, list)():
            await result

    async def sleep(self) -> None:
        await self._tell_the_trainer("sleep")
        Receiver.held.awake = not self.sleeps

    async def wake_up(self) -> None:
        await self._tell_the_trainer("wake_up")
        Receiver.held.awake = True


def _wire(stack: VerlCheckout) -> type:
    """The smallest checkpoint engine. Like those that verl ships, it sends chunks if verl has the helpers for that."""
    base, chunks = stack.public("CheckpointEngine"), asyncio.Queue[Any]()
    in_chunks = stack.has("split_weight_chunks")

    class Wire(base):  # type: ignore[misc, valid-type]
        def __init__(self, **_: Any) -> None:
            pass

        def prepare(self, **_: Any) -> None:
            pass

        init_process_group = finalize = prepare

        @classmethod
        def build_topology(cls, *_: Any) -> tuple[Any, Any]:
            return {}, {}

        async def send_weights(self, weights: Any, **_: Any) -> None:
            try:
                if in_chunks:
                    async for about, chunk in stack.public("split_weight_chunks")(weights, CHUNK_SIZE):
                        chunks.put_nowait((about, chunk.clone()))
                else:
                    for name, tensor in weights:
                        chunks.put_nowait((name, tensor.clone()))
            finally:
                chunks.put_nowait(None)

        def receive_weights(self, **_: Any) -> AsyncIterator[Any]:
            async def arriving() -> AsyncIterator[Any]:
                while item := await chunks.get():
                    yield item

            return stack.public("merge_weight_chunks")(arriving(), CHUNK_SIZE) if in_chunks else arriving()

    return Wire


def _bucket_module(stack: VerlCheckout) -> Any:
    """By its path, since its package imports vLLM."""
    spec = importlib.util.spec_from_file_location(BUCKETS, stack.code.files[BUCKETS])
    assert spec
    assert spec.loader
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def _through_buckets(module: Any, device: str, tensors: Tensors) -> Tensors:
    """From verl's sender to its receiver, through shared memory."""
    import torch

    received: Tensors = []

    class OutOfTheBuffer(torch.overrides.TorchFunctionMode):
        """A move to an accelerator copies, after which the receiver may let the sender fill the buffer again."""

        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = function(*args, **kwargs or {})
            return result.clone() if function is torch.Tensor.to else result

    def receive() -> None:
        with OutOfTheBuffer():
            receiver.receive_weights(keep)

    def keep(bucket: Tensors, *_: Any) -> None:
        received.extend((name, tensor.clone()) for name, tensor in bucket)

    with tempfile.TemporaryDirectory() as folder:
        address = f"ipc://{folder}/socket"
        sender = module.BucketedWeightSender(zmq_handle=address, use_shm=True)
        sender.bucket_size = BUCKET_SIZE
        receiver = module.BucketedWeightReceiver(zmq_handle=address, device=torch.device(device), use_shm=True)
        ends = (
            _in_a_thread(lambda: asyncio.run(sender.async_send_weights(iter(tensors)))),
            _in_a_thread(receive),
        )
        for end in concurrent.futures.as_completed(ends):
            end.result()
    return received


def _in_a_thread(function: Callable[[], object]) -> concurrent.futures.Future[object]:
    """One that nothing waits for at exit: when one end of a socket raises, the other stays blocked."""
    future = concurrent.futures.Future[object]()

    def run() -> None:
        try:
            with redirected():
                future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


@contextmanager
def syncing(stack: VerlCheckout, route: str, held: HeldWeights) -> Iterator[None]:
    """Inside a `local_cluster` that leaves verl's `CheckpointEngineManager` as it is."""
    deliver: Any = list
    if route == "colocated" and stack.has(BUCKETS):
        deliver = functools.partial(_through_buckets, stack.once(BUCKETS, lambda: _bucket_module(stack)), stack.device)
    worker_class = in_process(stack.public("CheckpointEngineWorker")) if route == "apart" else None
    engines = stack.public("_ROLLOUT_REGISTRY")
    wires = stack.public("CheckpointEngineRegistry")._registry if route == "apart" else None
    with (
        ENGINE_MEMORY.patch(Receiver, held=held, deliver=deliver, create=True),
        ENGINE_MEMORY.patch(Replica, worker_class=worker_class),
        ENGINE_MEMORY.patch_items(engines, dict.fromkeys(engines, f"{__name__}.Receiver")),
        ENGINE_MEMORY.patch(stack.public("RolloutReplicaRegistry"), get=lambda *_: Replica),
        nullcontext() if wires is None else NO_NCCL.patch_items(wires, {WIRE: _wire(stack)}),
    ):
        yield
