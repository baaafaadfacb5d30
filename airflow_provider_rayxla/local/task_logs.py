"""Airflow's task logs, read from their files.

The API would first ask the worker's and the triggerer's log servers, which the local instance does not run.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class LogRecord:
    """One message. `error` is the traceback that came with it, if any."""

    timestamp: str
    message: str
    error: str

    def __str__(self) -> str:
        return "\n".join(filter(None, [self.message, self.error]))


def read_attempt(task_folder: Path, try_number: int) -> list[LogRecord]:
    """The records of one try, the task's own and its triggers', oldest first."""
    records = [
        _parse(line)
        for path in sorted(task_folder.glob(f"attempt={try_number}.log*"))
        # What follows the last newline is still being written.
        for line in path.read_text(errors="replace").split("\n")[:-1]
    ]
    return sorted(records, key=lambda record: record.timestamp)


def _parse(line: str) -> LogRecord:
    try:
        fields = json.loads(line)
    except ValueError:
        return LogRecord("", line, "")
    error = "\n".join(_traceback(detail) for detail in reversed(fields.get("error_detail") or []))
    return LogRecord(fields.get("timestamp", ""), str(fields.get("event", "")), error)


def _traceback(detail: dict[str, Any]) -> str:
    frames = [f'  File "{frame["filename"]}", line {frame["lineno"]}, in {frame["name"]}' for frame in detail["frames"]]
    return "\n".join([*frames, f"{detail['exc_type']}: {detail['exc_value']}"])
