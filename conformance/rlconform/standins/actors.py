"""Ray's actors and tasks, in this process. Ray is never started."""

import asyncio
import concurrent.futures
import copy
import functools
import inspect
import os
import pprint
import socket
import sys
import threading
import types
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any
from unittest import mock

from rlconform.devices.machine import VISIBLE
from rlconform.protocol import NotAdapted
from rlconform.standins import StandIn, do_nothing, tap

PASSES_BLAME = True

RAY = StandIn("Ray", "its actors and tasks run in this process, and reach no service")
NAMED: dict[str, "Actor"] = {}
NODE = {"NodeID": "0" * 54 + "01", "Alive": True, "Resources": {"CPU": 1}}
TURN = 1.0  # In seconds. A call in a thread that takes longer may be waiting for the event loop.


def in_process(actor_class: Any) -> Any:
    """The class under `@ray.remote`."""
    return getattr(actor_class, "__ray_actor_class__", actor_class)


class Result(concurrent.futures.Future):
    """Stands for an object reference."""

    def __await__(self) -> Any:
        return asyncio.wrap_future(self).__await__()


class _InTurn(concurrent.futures.ThreadPoolExecutor):
    """Calls within a `TURN` end in the order in which they began, so that no race decides a row's micro-batch."""

    def submit(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        future = super().submit(function, *args, **kwargs)
        concurrent.futures.wait([future], timeout=TURN)
        return future


@functools.cache
def _loop(name: str) -> asyncio.AbstractEventLoop:
    from rlconform.standins.hardware import redirected

    def serve() -> None:
        asyncio.set_event_loop(loop)
        with redirected() if name == "actors" else nullcontext():
            loop.run_forever()

    loop = asyncio.new_event_loop()
    if name == "actors":
        loop.set_default_executor(_InTurn())
    threading.Thread(target=serve, name=name, daemon=True).start()
    return loop


os.register_at_fork(after_in_child=_loop.cache_clear)


def _among_the_actors() -> bool:
    return threading.current_thread().name == "actors"


async def _answer_of(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Ray awaits a method only if it is declared `async`, and has to pickle what any other returns."""
    value = function(*args, **kwargs)
    if inspect.iscoroutinefunction(function):
        return await value
    if inspect.iscoroutine(value):
        value.close()
        raise TypeError(f"cannot pickle 'coroutine' object: {function.__qualname__} returns one, and is not async")
    return value


def submit(function: Any, /, *args: Any, **kwargs: Any) -> Result:
    """Run it in the actors' event loop. A caller from outside gets its result once the tasks it started are done."""
    outside, result = not _among_the_actors(), Result()

    async def run() -> None:
        try:
            earlier = asyncio.all_tasks()
            value = await _answer_of(function, *args, **kwargs)
            while outside and (started := asyncio.all_tasks() - earlier):
                await asyncio.wait(started)
            result.set_result(value)
        except BaseException as error:
            result.set_exception(error)

    asyncio.run_coroutine_threadsafe(run(), _loop("actors"))
    return result


def _serve(function: Any, /, *args: Any, **kwargs: Any) -> Result:
    """An inference server has an event loop of its own, and answers while a worker waits for it in a socket."""
    result = Result()

    async def run() -> None:
        try:
            result.set_result(await _answer_of(function, *args, **kwargs))
        except BaseException as error:
            result.set_exception(error)

    asyncio.run_coroutine_threadsafe(run(), _loop("servers"))
    return result


def _call(function: Any, /, *args: Any, **kwargs: Any) -> Result:
    result = Result()
    result.set_result(function(*args, **kwargs))
    return result


def copy_of(data: Any) -> Any:
    """A batch as another process gets it. Not through pickle, which changes the original in some generations."""
    if not hasattr(data, "meta_info"):
        return copy.deepcopy(data)
    tensors = None if data.batch is None else data.batch.clone()
    return type(data)(tensors, copy.deepcopy(data.non_tensor_batch), copy.deepcopy(data.meta_info))


class Actor:
    """As in Ray, one with an asynchronous method lives in an event loop."""

    def __init__(self, actor_class: Any, args: Any = (), kwargs: Any = None, **options: Any) -> None:
        plain = in_process(actor_class)
        self._run = submit if inspect.getmembers(plain, inspect.iscoroutinefunction) else _call
        create = _call if _among_the_actors() else self._run
        if hasattr(plain, "launch_server"):
            create, self._run, kwargs = _serve, _serve, {**kwargs, **copy.deepcopy({"config": kwargs["config"]})}
        if options.get("name"):
            NAMED[options["name"]] = self
        self._instance = create(plain, *args, **kwargs or {}).result()

    def __getattr__(self, name: str) -> Any:
        method = getattr(self._instance, name)

        def remote(*args: Any, **kwargs: Any) -> Result:
            args = tuple(arg.result() if isinstance(arg, Result) else arg for arg in args)
            kwargs = {name: copy.copy(arg) if type(arg) in (dict, list) else arg for name, arg in kwargs.items()}
            return self._run(method, *(copy_of(arg) if hasattr(arg, "meta_info") else arg for arg in args), **kwargs)

        return types.SimpleNamespace(remote=remote)


def _task(remote_function: Any, args: Any = (), kwargs: Any = None, **options: Any) -> Result:
    return _call(remote_function._function, *args, **kwargs or {})


def _put(value: Any) -> Result:
    return _call(lambda: value)


def _get(references: Any, **_: Any) -> Any:
    return [_get(reference) for reference in references] if isinstance(references, list) else references.result()


def connect_within_the_host(endpoint: socket.socket, address: Any) -> None:
    """A fork's tools and judges may cost money to call. A real engine's processes meet on the loopback address."""
    if endpoint.family != socket.AF_UNIX and not (address[0] == "127.0.0.1" and "vllm" in sys.modules):
        raise NotAdapted(f"the stack needs a service at {address}, and the adapter lets it reach none")
    super(socket.socket, endpoint).connect(address)


def _unless_vllm_asks() -> bool:
    """Inside a cluster, it would ask for a placement group."""
    return not sys._getframe(1).f_globals["__name__"].startswith("vllm.")


@functools.cache
def _callers_loop() -> asyncio.AbstractEventLoop:
    return asyncio.new_event_loop()


os.register_at_fork(after_in_child=_callers_loop.cache_clear)


@contextmanager
def ray_in_process() -> Iterator[None]:
    import huggingface_hub.constants
    import ray

    devices = {kind: [os.environ.get(VISIBLE[name]) or "0"] for kind, name in (("GPU", "cuda"), ("NPU", "npu"))}
    known = {"node_id": NODE["NodeID"], "job_id": f"rlconform{os.getpid()}", "actor_id": None}
    context = mock.Mock(**{f"get_{name}.return_value": known[name] for name in known})
    context.get_accelerator_ids.return_value = devices
    asyncio.set_event_loop(_callers_loop())  # A fresh process would have one.
    with (
        RAY.patch(ray.actor.ActorClass, _remote=lambda *args, **kwargs: Actor(*args, **kwargs)),
        RAY.patch(ray.remote_function.RemoteFunction, _remote=_task),
        RAY.patch(ray, get=_get, put=_put, nodes=lambda: [NODE], get_actor=lambda name, **_: NAMED[name]),
        RAY.patch(ray.util, get_node_ip_address=lambda: "127.0.0.1"),
        RAY.patch(ray, is_initialized=_unless_vllm_asks, get_runtime_context=lambda: context),
        RAY.patch(socket.socket, connect=connect_within_the_host),
        tap(huggingface_hub.constants, HF_HUB_OFFLINE=True),  # An oracle has fetched a model that is named by its id.
        tap(pprint.PrettyPrinter, pprint=do_nothing),  # It would print the whole config.
    ):
        yield
