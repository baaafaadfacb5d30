"""Watching a Ray job from the triggerer."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

from airflow.sdk import conf
from airflow.triggers.base import BaseTrigger, TriggerEvent

from airflow_provider_rayxla.execution.task_instance import open_job, open_watcher, stop_if_abandoned
from airflow_provider_rayxla.execution.watcher import Watcher
from airflow_provider_rayxla.protocol.codec import Json, from_json, to_json
from airflow_provider_rayxla.protocol.errors import ConfigurationError
from airflow_provider_rayxla.protocol.task import Watch
from airflow_provider_rayxla.triggers.threads import Threads

# Apart, so that polls which hang cannot keep a job from being stopped.
_POLLS, _STOPS = Threads("rayxla-poll"), Threads("rayxla-stop")
_STOP_SECONDS = 120
_KILL_SECONDS = 25
_SETTLE_SECONDS = 3
_LONGEST_SETTLE_SECONDS = 60
_CONNECT_ATTEMPTS = 10
_LINES_PER_SECOND = 1000


class RayJobTrigger(BaseTrigger):
    """Fires once with the outcome of the job, at `not_before` at the earliest. `watch` is a `Watch` as a dict."""

    @classmethod
    def of(cls, watch: Watch) -> RayJobTrigger:
        # A worker can take one heartbeat to report that the deferring process has exited. If the task is queued again
        # by then, the scheduler takes that report for the new process's, and fails the task.
        return cls(to_json(watch), time.time() + conf.getfloat("workers", "min_heartbeat_interval") + _SETTLE_SECONDS)

    def __init__(self, watch: Json, not_before: float = 0, **of_a_later_release: Any) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.watch = watch
        self.not_before = not_before
        self._fired = False

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return f"{type(self).__module__}.{type(self).__name__}", {"watch": self.watch, "not_before": self.not_before}

    async def run(self) -> AsyncIterator[TriggerEvent]:
        watcher = await self._connect()
        while (outcome := await _POLLS.run(watcher.poll)) is None:
            await asyncio.sleep(watcher.delay())
        self._fired = True
        # The triggerer drops the lines that it has not yet written when a trigger ends, and does not say when it has.
        writing = watcher.last_line_count / _LINES_PER_SECOND
        await asyncio.sleep(max(writing, min(self.not_before - time.time(), _LONGEST_SETTLE_SECONDS)))
        yield TriggerEvent({"watch": self.watch, "outcome": to_json(outcome)})

    async def _connect(self) -> Watcher:
        # A connection that was there a moment ago can look missing while Airflow's database is busy.
        for attempt in range(1, _CONNECT_ATTEMPTS):
            try:
                return await _POLLS.run(open_watcher, from_json(Watch, self.watch), self.log)
            except ConfigurationError:
                await asyncio.sleep(attempt)
        return await _POLLS.run(open_watcher, from_json(Watch, self.watch), self.log)

    async def on_kill(self) -> None:
        watch = from_json(Watch, self.watch)
        if not watch.owned or self._fired:
            return
        stop = _STOPS.run(lambda: stop_if_abandoned(watch, open_job(watch, self.log), _STOP_SECONDS))
        stopping, until = asyncio.ensure_future(stop), time.monotonic() + _KILL_SECONDS
        # The triggerer cancels again every second. The thread would go on, but its confirmation would miss the log.
        while not stopping.done() and time.monotonic() < until:
            with suppress(asyncio.CancelledError):
                await asyncio.wait([stopping], timeout=1)
        if stopping.done():
            stopping.result()
