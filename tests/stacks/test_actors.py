"""The stand-in for Ray's actors."""

import asyncio
import threading
import time

from rlconform.standins.actors import Actor


class Worker:
    async def order_of(self, delays):
        ended = []

        async def wait(delay):
            await asyncio.to_thread(time.sleep, delay)
            ended.append(delay)

        await asyncio.gather(*map(wait, delays))
        return ended

    async def meet(self):
        barrier = threading.Barrier(2, timeout=60)
        return await asyncio.gather(asyncio.to_thread(barrier.wait), asyncio.to_thread(barrier.wait))


def test_calls_in_threads_end_in_the_order_in_which_they_began():
    assert Actor(Worker).order_of.remote([0.05, 0.02, 0]).result() == [0.05, 0.02, 0]


def test_calls_in_threads_may_wait_for_each_other():
    assert sorted(Actor(Worker).meet.remote().result()) == [0, 1]
