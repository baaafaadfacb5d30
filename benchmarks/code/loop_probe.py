"""A trigger that records how late the triggerer's event loop wakes it. As a script, it defers tasks."""

import asyncio
import json
import sys
import time
from dataclasses import asdict
from pathlib import Path

import psutil
from airflow.triggers.base import BaseTrigger

PAUSE = 0.02


class LoopProbe(BaseTrigger):
    def __init__(self, file):
        super().__init__()
        self.file = file

    def serialize(self):
        return "loop_probe.LoopProbe", {"file": self.file}

    async def run(self):
        with Path(self.file).open("a", buffering=1) as file:
            while True:
                until, longest = time.monotonic() + 1, 0
                while (before := time.monotonic()) < until:
                    await asyncio.sleep(PAUSE)
                    longest = max(longest, time.monotonic() - before - PAUSE)
                print(json.dumps([time.time(), longest, psutil.Process().memory_info().rss]), file=file)
        yield


def defer(store, probe_file=None):
    """Write what the tasks would have written on deferring. Starting them for real would take most of the time."""
    from airflow.models import TaskInstance, Trigger
    from airflow.utils.session import create_session

    from airflow_provider_rayxla.protocol.task import Watch
    from airflow_provider_rayxla.triggers.job import RayJobTrigger

    with create_session() as session:
        instances = session.query(TaskInstance).filter_by(state=None).all()
        for index, instance in enumerate(instances[: 1 if probe_file else 500]):
            task = {key: getattr(instance, key) for key in ("dag_id", "run_id", "task_id", "map_index")}
            watch = Watch(f"t{index}", "ray_default", task, time.time() - 3600, store, "aws_default")
            row = Trigger.from_object(LoopProbe(probe_file) if probe_file else RayJobTrigger(asdict(watch)))
            session.add(row)
            session.flush()
            instance.state, instance.try_number, instance.trigger_id = "deferred", 1, row.id


if __name__ == "__main__":
    defer(*sys.argv[1:])
    print("{}")
