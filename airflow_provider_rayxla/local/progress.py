"""Follow one DAG run on the terminal."""

import time
from collections.abc import Callable
from typing import Any

from airflow_provider_rayxla.local.stack import Stack
from airflow_provider_rayxla.local.task_logs import LogRecord

_PREFIX = "[rayxla] "
_FAILED_STATES = ("failed", "up_for_retry")
_TAIL_RECORDS = 20
_LONGEST_SILENCE_SECONDS = 20
_ENDED_STATES = ("success", "failed", "skipped", "upstream_failed")


class RunFollower:
    """Prints each task's changes of state, its progress lines and its errors, once each."""

    def __init__(self, stack: Stack, dag_id: str, run_id: str, say: Callable[[str], None]) -> None:
        self._stack = stack
        self._run = (dag_id, run_id)
        self._say = say
        self._states: dict[str, str | None] = {}
        self._relayed: set[LogRecord] = set()
        self._said_at = time.monotonic()

    def follow(self) -> bool:
        """Return, once the run has ended, whether it succeeded."""
        while True:
            self._stack.check()
            # Read the run's state before the tasks', so that their last changes are printed before this returns.
            state = self._stack.airflow.run_state(*self._run)
            tasks = self._stack.airflow.task_instances(*self._run)
            for task in sorted(tasks, key=lambda task: (task["try_number"] == 0, task["start_date"] or "~")):
                self._report(task)
            if state in ("success", "failed"):
                return state == "success"
            if time.monotonic() - self._said_at > _LONGEST_SILENCE_SECONDS:
                self._say_what_is_awaited([task for task in tasks if task["state"] not in (None, *_ENDED_STATES)])
            time.sleep(1)

    def _say_what_is_awaited(self, active: list[dict[str, Any]]) -> None:
        self._said_at = time.monotonic()
        if not active:
            self._say("Waiting for Airflow's scheduler to start the next task.")
        for task in active:
            progress = self._stack.airflow.xcom(*self._run, task["task_id"], "rayxla_progress") or {}
            waits_for = f"its Ray job: {progress['phase']}" if progress.get("phase") else f"still {task['state']}"
            self._say(f"{task['task_id']:<14} ... {waits_for}")

    def _report(self, task: dict[str, Any]) -> None:
        task_id, state = task["task_id"], task["state"]
        records = self._stack.airflow.task_log_records(*self._run, task_id, task["try_number"])
        lines = [record.message.removeprefix(_PREFIX) for record in records if self._is_news(record)]
        if state and state != self._states.get(task_id):
            # A task logs after it has begun to run, and before it enters any other state.
            lines.insert(0 if state == "running" else len(lines), f"-> {state}")
            if state in _FAILED_STATES:
                lines.append(_error(records))
        self._states[task_id] = state
        self._relayed.update(records)
        for line in lines:
            self._said_at = time.monotonic()
            self._say(f"{task_id:<14} {line}")

    def _is_news(self, record: LogRecord) -> bool:
        return record.message.startswith(_PREFIX) and record not in self._relayed


def _error(records: list[LogRecord]) -> str:
    """The last exception, or the end of the log of a task that died without one."""
    errors = [record for record in records if record.error]
    return "\n".join(map(str, errors[-1:] or records[-_TAIL_RECORDS:]))
