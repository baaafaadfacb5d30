"""Waiting for a run's cluster from the triggerer."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from airflow.triggers.base import BaseTrigger, TriggerEvent

from airflow_provider_rayxla.execution import xcom
from airflow_provider_rayxla.protocol.codec import Json, from_json, to_json
from airflow_provider_rayxla.protocol.errors import RayXLAError
from airflow_provider_rayxla.protocol.task import ClusterEvent, ClusterStart
from airflow_provider_rayxla.triggers.threads import POLLS, STOPS
from airflow_provider_rayxla.triggers.timing import despite_cancelling, seconds_until


class RayClusterTrigger(BaseTrigger):
    """Fires once with a `ClusterEvent`, at `not_before` at the earliest. `start` is a `ClusterStart` as a dict."""

    def __init__(self, start: Json, not_before: float = 0, **of_a_later_release: Any) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.start = start
        self.not_before = not_before
        self._fired = False

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return f"{type(self).__module__}.{type(self).__name__}", {"start": self.start, "not_before": self.not_before}

    async def run(self) -> AsyncIterator[TriggerEvent]:
        from airflow_provider_rayxla.execution.cluster_waits import Startup

        startup = Startup(from_json(ClusterStart, self.start), self.log)
        try:
            while (ready := await POLLS.run(startup.poll)) is None:
                await asyncio.sleep(startup.delay())
            event = ClusterEvent(ready)
        except RayXLAError as error:
            event = ClusterEvent(startup.start.ref, xcom.masked(error.to_json()))
        await asyncio.sleep(seconds_until(self.not_before))
        self._fired = True
        yield TriggerEvent(to_json(event))

    async def on_kill(self) -> None:
        from airflow_provider_rayxla.execution.cluster_waits import remove_if_abandoned

        if not self._fired:
            await despite_cancelling(STOPS.run(remove_if_abandoned, from_json(ClusterStart, self.start), self.log))
