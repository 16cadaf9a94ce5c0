"""verl's weight sync as it is, between the trainer and stand-ins for the inference engine and for the wire."""

import asyncio
import sys
import threading
import types
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, ClassVar

from rlconform.backends.journal import HeldWeights
from rlconform.backends.verl import samplers
from rlconform.backends.verl.checkout import VerlCheckout
from rlconform.backends.verl.engines import import_with_the_stand_in, installed
from rlconform.standins import ENGINE_MEMORY, StandIn, do_nothing, tap
from rlconform.standins.actors import Result, in_process
from rlconform.standins.hardware import redirected

PASSES_BLAME = True

NO_NCCL = StandIn("weight transport", "a queue in place of NCCL, and small buckets")
WIRE = "rlconform"  # The name under which the stand-in for NCCL is registered as a checkpoint engine.
BUCKETS = "verl.workers.rollout.vllm_rollout.bucketed_weight_transfer"
# In bytes, since the config's smallest bucket holds a whole fixture. verl's sender to a colocated engine needs room for
# the largest tensor. Its checkpoint engines cut a tensor into chunks.
BUCKET_SIZE, CHUNK_SIZE = 160 * 1024, 20 * 1024

ADAPTER = "verl.workers.rollout.vllm_rollout.vllm_rollout"
FAILURES: list[Exception] = []  # Of the receiver's threads.

Tensors = list[tuple[str, Any]]


class Receiver(samplers.Engine):
    """The trainer's handle on an inference engine. Where verl's own for vLLM can be had, that sends the weights."""

    held: ClassVar[HeldWeights]
    of_verl: ClassVar[Any] = None  # The module that has that handle.
    newest: ClassVar["Receiver"]
    sleep_level = 2

    def __init__(self, config: Any = None, **others: Any) -> None:
        super().__init__(config, **others)
        Receiver.newest, self.adapter = self, None
        if "dummy" not in config.load_format:
            self.held.load_checkpoint()
        if self.of_verl:
            with installed("vllm"):
                self.adapter = self.of_verl.ServerAdapter(config=config, **others)
            self.adapter.server_handle, self.adapter.use_shm = _ServerHandle(self), True

    async def resume(self, tags: list[str]) -> None:
        self.held.freed -= set(tags)

    async def update_weights(self, weights: Any, **options: Any) -> None:
        if self.adapter:
            await self.adapter.update_weights(weights, **options)
            return
        if hasattr(weights, "__aiter__"):
            weights = [(name, tensor.detach().clone()) async for name, tensor in weights]
        self.load([(name, tensor.detach().clone()) for name, tensor in weights], **options)
        self.held.clear_cache()

    def load(self, tensors: Tensors, peft_config: Any = None, base_sync_done: bool = False, **_: Any) -> None:
        if peft_config and base_sync_done:
            self.held.load_adapter(tensors, peft_config)
        else:
            self.held.load(tensors)


class _ServerHandle:
    """What verl's handle asks of a server. Weights arrive through verl's receiver of buckets."""

    def __init__(self, receiver: Receiver) -> None:
        self._receiver = receiver

    def __getattr__(self, name: str) -> Any:
        methods: Any = {"collective_rpc": self._receive, "clear_kv_cache": self._receiver.held.clear_cache}
        method = methods.get(name, do_nothing)
        return types.SimpleNamespace(remote=lambda *args, **kwargs: _in_a_thread(lambda: method(*args, **kwargs)))

    def _receive(self, method: str, kwargs: Any = None, **_: Any) -> None:
        import torch

        class OutOfTheBuffer(torch.overrides.TorchFunctionMode):
            """A move to an accelerator copies, after which the receiver may let the sender fill the buffer again."""

            def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
                result = function(*args, **kwargs or {})
                return result.clone() if function is torch.Tensor.to else result

        received: Tensors = []
        adapter: Any = self._receiver.adapter
        end = self._receiver.of_verl.BucketedWeightSender.__init__.__globals__["BucketedWeightReceiver"]
        with OutOfTheBuffer():
            end(zmq_handle=adapter.zmq_handle, device=torch.device("cpu"), use_shm=True).receive_weights(
                lambda bucket, *_: received.extend((name, tensor.clone()) for name, tensor in bucket)
            )
        self._receiver.load(received, **kwargs)


class Replica(samplers.Server):
    """Beside the trainer it sleeps between steps. Apart from it, it has a worker that receives the weights."""

    worker_class: ClassVar[Any] = None
    trainer: Any = None

    def __init__(self, config: Any, model_config: Any, **others: Any) -> None:
        super().__init__(**others)
        self.workers = [self.worker_class(config, model_config)] if self.worker_class else []
        self.config, self.sleeps = config, config.free_cache_engine and not self.workers
        lora = model_config.get("lora", {})
        self.has_adapter = bool(model_config.get("lora_rank") or lora.get("rank")) and not lora.get("merge")

    async def init_hybrid(self, worker_group: Any) -> None:
        self.trainer = worker_group

    async def _tell_the_trainer(self, name: str) -> None:
        """Up to verl 0.7.0, its worker then changes its mode, and sends the weights as it wakes."""
        for result in getattr(self.trainer, name, list)():
            await result

    async def sleep(self) -> None:
        await self._tell_the_trainer("sleep")
        if self.sleeps:  # Under an adapter the base weights wait in the host's memory. SGLang leaves them in place.
            stay = self.config.name == "sglang" and Receiver.newest.sleep_level == 1
            Receiver.held.sleep({"kv_cache"} if stay else {"weights", "kv_cache"}, not (self.has_adapter or stay))

    async def wake_up(self) -> None:
        await self._tell_the_trainer("wake_up")
        Receiver.held.freed = set()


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


def _verls_handle(stack: VerlCheckout) -> Any:
    """Its module, with a sender whose buckets are small."""
    with installed("vllm"):
        module = import_with_the_stand_in(stack, ADAPTER, "vllm")
    sender = module.BucketedWeightSender
    NO_NCCL.install(sender, bucket_size=property(lambda _: BUCKET_SIZE, do_nothing))
    return module


def _in_a_thread(function: Callable[[], object]) -> Result:
    """One that nothing waits for at exit: when one end of a socket raises, the other stays blocked."""
    future = Result()

    def run() -> None:
        try:
            with redirected():
                future.set_result(function())
        except Exception as error:
            FAILURES.append(error)
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


@contextmanager
def not_waiting_in_vain(errors: list[Exception]) -> Iterator[None]:
    """When an engine raises while it takes weights, verl's sender waits for ever. Here it raises instead."""
    errors.clear()
    if "zmq" not in sys.modules:
        yield
        return
    import zmq

    def unless_failed(call: Any, ready: int) -> Any:
        def wait_and_call(socket: Any, *args: Any, **kwargs: Any) -> Any:
            while socket.type == zmq.REQ and not socket.poll(50, ready):
                if errors:
                    raise RuntimeError(f"the job would hang, since its engine failed to take the weights: {errors[0]}")
            return call(socket, *args, **kwargs)

        return wait_and_call

    send, receive = unless_failed(zmq.Socket.send, zmq.POLLOUT), unless_failed(zmq.Socket.recv, zmq.POLLIN)
    with tap(zmq.Socket, send=send, recv=receive):
        yield


@contextmanager
def syncing(stack: VerlCheckout, route: str, held: HeldWeights) -> Iterator[None]:
    """Inside a `local_cluster` that leaves verl's `CheckpointEngineManager` as it is."""
    of_verl = stack.once(ADAPTER, lambda: _verls_handle(stack)) if route == "colocated" and stack.has(BUCKETS) else None
    worker_class = in_process(stack.public("CheckpointEngineWorker")) if route == "apart" else None
    engines = stack.public("_ROLLOUT_REGISTRY")
    wires = stack.public("CheckpointEngineRegistry")._registry if route == "apart" else None
    with (
        ENGINE_MEMORY.patch(Receiver, held=held, of_verl=of_verl, create=True),
        not_waiting_in_vain(FAILURES),
        ENGINE_MEMORY.patch(Replica, worker_class=worker_class),
        ENGINE_MEMORY.patch_items(engines, dict.fromkeys(engines, f"{__name__}.Receiver")),
        ENGINE_MEMORY.patch(stack.public("RolloutReplicaRegistry"), get=lambda *_: Replica),
        nullcontext() if wires is None else NO_NCCL.patch_items(wires, {WIRE: _wire(stack)}),
    ):
        yield
