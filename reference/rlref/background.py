"""Running users' tools and rewards: in one event loop, and in threads that do not hold up the end of a run."""

import asyncio
import functools
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    """A connection belongs to the loop that opened it."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def result_of(future: Future) -> Any:
    """Once a process has trained on a GPU, Ctrl-C no longer interrupts a wait that has no end."""
    while not wait([future], timeout=0.2).done:
        pass
    return future.result()


def awaited(result: Any) -> Any:
    """Of a function that may be asynchronous."""

    async def finish() -> Any:
        try:
            return await result
        except (SystemExit, asyncio.CancelledError) as error:  # The first would end the loop.
            raise RuntimeError(repr(error)) from error

    return result_of(asyncio.run_coroutine_threadsafe(finish(), _loop())) if inspect.isawaitable(result) else result


def in_a_thread(function: Callable[..., Any], *arguments: Any) -> Future:
    future: Future = Future()

    def run() -> None:
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    _loop()  # Before two threads could each make one.
    threading.Thread(target=run, daemon=True).start()
    return future
