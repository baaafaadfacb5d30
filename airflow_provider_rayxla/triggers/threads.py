"""Blocking work for many triggers, kept from stalling the triggerer's event loop."""

import asyncio
import contextvars
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

T = TypeVar("T")

# The event loop competes with every busy thread for the GIL, so only this many calls may start at a time.
_NEW_CALLS = 3
# A call that has taken longer than this is probably waiting for a server, so it stops counting against that limit.
_NEW_SECONDS = 0.5


class Threads:
    """A pool of our own, so that a dashboard that hangs does not starve other providers' triggers."""

    def __init__(self, name: str) -> None:
        self._pool = ThreadPoolExecutor(32, thread_name_prefix=name)
        # One semaphore for each event loop, because `dag.test()` makes a new loop for each trigger.
        self._turns: WeakKeyDictionary[object, asyncio.Semaphore] = WeakKeyDictionary()

    async def run(self, function: Callable[..., T], *args: Any) -> T:
        # The context carries the trigger's id, by which Airflow routes log lines to the task.
        context, loop = contextvars.copy_context(), asyncio.get_running_loop()
        async with self._turns.setdefault(loop, asyncio.Semaphore(_NEW_CALLS)):
            call = loop.run_in_executor(self._pool, lambda: context.run(function, *args))
            try:
                await asyncio.wait([call], timeout=_NEW_SECONDS)
            except asyncio.CancelledError:
                call.cancel()
                raise
        return await call


# Two pools, so that polls that hang cannot keep a job from being stopped.
POLLS, STOPS = Threads("rayxla-poll"), Threads("rayxla-stop")
