"""Watching a Ray job from the triggerer."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Any

from airflow.triggers.base import BaseTrigger, TriggerEvent

from airflow_provider_rayxla.execution import xcom
from airflow_provider_rayxla.protocol.codec import Json, from_json, to_json
from airflow_provider_rayxla.protocol.errors import ConfigurationError
from airflow_provider_rayxla.protocol.task import Watch
from airflow_provider_rayxla.triggers.threads import POLLS, STOPS
from airflow_provider_rayxla.triggers.timing import despite_cancelling, earliest_firing, seconds_until

if TYPE_CHECKING:
    from airflow_provider_rayxla.execution.watcher import Watcher

_STOP_SECONDS = 120
_CONNECT_ATTEMPTS = 10
_LINES_PER_SECOND = 1000


class RayJobTrigger(BaseTrigger):
    """Fires once with the outcome of the job, at `not_before` at the earliest. `watch` is a `Watch` as a dict."""

    @classmethod
    def of(cls, watch: Watch) -> RayJobTrigger:
        return cls(to_json(watch), earliest_firing())

    def __init__(self, watch: Json, not_before: float = 0, **of_a_later_release: Any) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.watch = watch
        self.not_before = not_before
        self._fired = False

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return f"{type(self).__module__}.{type(self).__name__}", {"watch": self.watch, "not_before": self.not_before}

    async def run(self) -> AsyncIterator[TriggerEvent]:
        watcher = await self._connect()
        while (outcome := await POLLS.run(watcher.poll)) is None:
            await asyncio.sleep(watcher.delay())
        self._fired = True
        # When a trigger ends, the triggerer drops the log lines that it has not written yet. There is no way to ask
        # whether it has finished, so wait in proportion to the number of lines.
        writing = watcher.last_line_count / _LINES_PER_SECOND
        await asyncio.sleep(max(writing, seconds_until(self.not_before)))
        yield TriggerEvent({"watch": self.watch, "outcome": xcom.masked(to_json(outcome))})

    async def _connect(self) -> Watcher:
        # A connection that was there a moment ago can look missing while Airflow's database is busy.
        for attempt in range(1, _CONNECT_ATTEMPTS):
            try:
                return await POLLS.run(self._open_watcher)
            except ConfigurationError:
                await asyncio.sleep(attempt)
        return await POLLS.run(self._open_watcher)

    def _open_watcher(self) -> Watcher:
        """This runs in a thread, so that the imports do not block the triggerer's event loop."""
        from airflow_provider_rayxla.execution.task_instance import open_watcher

        return open_watcher(from_json(Watch, self.watch), self.log)

    async def on_kill(self) -> None:
        from airflow_provider_rayxla.execution.task_instance import open_job, stop_if_abandoned

        watch = from_json(Watch, self.watch)
        if not watch.owned or self._fired:
            return
        await despite_cancelling(STOPS.run(lambda: stop_if_abandoned(watch, open_job(watch, self.log), _STOP_SECONDS)))
