"""Watching a Ray job from the triggerer."""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from airflow.triggers.base import BaseTrigger, TriggerEvent

from airflow_provider_rayxla.errors import ConfigurationError
from airflow_provider_rayxla.hooks.job import open_job, open_watcher, stop_if_abandoned
from airflow_provider_rayxla.jobs.watch import Watch, Watcher
from airflow_provider_rayxla.specs import Json

T = TypeVar("T")

# Pools of our own: a dashboard that hangs must not starve other providers' triggers, nor polls a stop.
_POLLS = ThreadPoolExecutor(32, thread_name_prefix="rayxla-poll")
_STOPS = ThreadPoolExecutor(32, thread_name_prefix="rayxla-stop")
_STOP_SECONDS = 120
_CONNECT_ATTEMPTS = 10


async def _off_loop(pool: ThreadPoolExecutor, function: Callable[..., T], *args: Any) -> T:
    # The context carries the trigger's id, by which Airflow routes log lines to the task.
    context = contextvars.copy_context()
    return await asyncio.get_running_loop().run_in_executor(pool, lambda: context.run(function, *args))


class RayJobTrigger(BaseTrigger):
    """Fires once, with the outcome of the job. `watch` is a `Watch` as a dict."""

    def __init__(self, watch: Json) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.watch = watch
        self._fired = False

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return f"{type(self).__module__}.{type(self).__name__}", {"watch": self.watch}

    async def run(self) -> AsyncIterator[TriggerEvent]:
        watcher = await self._connect()
        while (outcome := await _off_loop(_POLLS, watcher.poll)) is None:
            await asyncio.sleep(watcher.delay())
        self._fired = True
        yield TriggerEvent({"watch": self.watch, "outcome": outcome})

    async def _connect(self) -> Watcher:
        # A connection that was there a moment ago can look missing while Airflow's database is busy.
        for attempt in range(1, _CONNECT_ATTEMPTS):
            try:
                return await _off_loop(_POLLS, open_watcher, Watch(**self.watch), self.log)
            except ConfigurationError:
                await asyncio.sleep(attempt)
        return await _off_loop(_POLLS, open_watcher, Watch(**self.watch), self.log)

    async def on_kill(self) -> None:
        watch = Watch(**self.watch)
        if watch.owned and not self._fired:
            await _off_loop(_STOPS, lambda: stop_if_abandoned(watch, open_job(watch, self.log), _STOP_SECONDS))
