"""Workarounds for Airflow's timing when a trigger fires and when it is killed."""

import asyncio
import time
from collections.abc import Awaitable
from contextlib import suppress

from airflow.sdk import conf

_SETTLE_SECONDS = 3
_LONGEST_SETTLE_SECONDS = 60
_KILL_SECONDS = 25


def earliest_firing() -> float:
    """The earliest time at which a trigger that is created now may fire.

    A worker can take one heartbeat to report that the process that deferred has exited. If the task is queued again
    before then, the scheduler applies that report to the new process, and fails the task.
    """
    return float(time.time() + conf.getfloat("workers", "min_heartbeat_interval") + _SETTLE_SECONDS)


def seconds_until(not_before: float) -> float:
    return min(not_before - time.time(), _LONGEST_SETTLE_SECONDS)


async def despite_cancelling(work: Awaitable[object]) -> None:
    """Wait for `work` even though the triggerer cancels `on_kill` every second.

    The work's thread would continue anyway, but its last lines would be missing from the task's log.
    """
    working, until = asyncio.ensure_future(work), time.monotonic() + _KILL_SECONDS
    while not working.done() and time.monotonic() < until:
        with suppress(asyncio.CancelledError):
            await asyncio.wait([working], timeout=1)
    if working.done():
        working.result()
