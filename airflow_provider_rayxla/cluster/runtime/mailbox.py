"""How workers talk to their driver: an actor that holds their messages until the driver collects them."""

import math
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

import ray

from airflow_provider_rayxla.distributed import process
from airflow_provider_rayxla.protocol.errors import RayXLAError
from airflow_provider_rayxla.protocol.progress import Progress, takes_fields_of
from airflow_provider_rayxla.usercode.building import is_users

_HEARTBEAT_SECONDS = 1.0
_SILENT_SECONDS = 10.0
_LAST_REPORT_SECONDS = 5.0

Message = tuple[int, str, Any]


class Mailbox:
    def __init__(self) -> None:
        self._messages: list[Message] = []
        self._payload: list[Any] = []
        self._ending = False
        self._unsaved: dict[int, float] = {}

    def post(self, rank: int, kind: str, content: Any) -> bool:
        """Keep a message for the driver. Returns True once the job is about to fail."""
        self._messages.append((rank, kind, content))
        if kind == "position":
            self._unsaved[rank] = time.monotonic() if content.get("unsaved") else -math.inf
        return self._ending

    def wind_up(self) -> bool:
        """Tell the workers that the job is failing. Returns True once no live worker has files left to save."""
        self._ending = True
        return all(time.monotonic() - seen > _SILENT_SECONDS for seen in self._unsaved.values())

    def payload(self) -> list[Any]:
        """A reference to the workers' input, once the driver has it."""
        return self._payload

    def collect(self, payload: list[Any]) -> list[Message]:
        """Take the messages. The driver passes the payload on every call, in case this actor was restarted."""
        self._payload = payload
        messages, self._messages = self._messages, []
        return messages


class Link:
    """A worker's connection to the mailbox. Its reports wait neither for the device nor, but the last, for Ray."""

    def __init__(self, mailbox: Any, rank: int) -> None:
        self.mailbox, self.rank = mailbox, rank
        self.step = 0
        # Saves what would be lost if the job failed now, whichever rank or limit is the cause.
        self.on_exit: Callable[[], None] | None = None
        self.last_report: Callable[[], None] | None = None
        self._ticks = 0
        self._thread = threading.get_ident()
        self.post("started", None)
        threading.Thread(target=self._send_heartbeats, daemon=True).start()

    def post(self, kind: str, content: Any) -> Any:
        return self.mailbox.post.remote(self.rank, kind, content)

    def payload(self) -> Any:
        while not (references := ray.get(self.mailbox.payload.remote())):
            time.sleep(0.1)
        return ray.get(references[0])

    def say(self, text: str) -> None:
        """Write a line to the task's log. Only rank 0's lines are written."""
        if self.rank == 0:
            self.post("say", text)

    @takes_fields_of(Progress)
    def update(self, **fields: Any) -> None:
        if self.rank == 0:
            self.post("update", fields)

    def tick(self) -> None:
        """Count a point that every rank passes. The counts show progress, and which rank is behind in a stall."""
        self._ticks += 1

    def preempted(self) -> bool:
        """Whether Ray has notice that one of the workers' nodes will be taken away. All ranks must ask together."""
        from ray.train import get_preemption_info  # slow to import, and the mailbox's own process needs none of it

        notice = get_preemption_info()
        if notice and self.rank == 0:
            self.post("preempted", notice.preempted_ranks)
        return notice is not None

    def report_last(self) -> None:
        """Call `last_report` at most once. The wait is limited, because it reads from a device that may hang."""
        report, self.last_report = self.last_report, None
        if report:
            reporting = threading.Thread(target=report, daemon=True)
            reporting.start()
            reporting.join(_LAST_REPORT_SECONDS)

    def finish(self, result: Any) -> None:
        ray.get(self.post("result", result))

    def fail(self, error: RayXLAError) -> NoReturn:
        """Report the error and block. If this rank exited, the others would fail too and Ray would restart them."""
        ray.get(self.post("error", error.to_json()))
        while True:
            time.sleep(60)

    def _send_heartbeats(self) -> None:
        saving: threading.Thread | None = None
        while True:
            unsaved = saving.is_alive() if saving else self.on_exit is not None
            unsaved = unsaved or self.last_report is not None
            position = {"ticks": self._ticks, "exchanges": process.exchanges_entered, "unsaved": unsaved}
            with suppress(ray.exceptions.RayError):
                if ray.get(self.post("position", {**position, **self._where()})):
                    if self.on_exit and not saving:
                        saving = threading.Thread(target=self.on_exit, daemon=True)
                        saving.start()
                    self.report_last()
            if saving and saving.is_alive():
                saving.join(_HEARTBEAT_SECONDS)
            else:
                time.sleep(_HEARTBEAT_SECONDS)

    def _where(self) -> dict[str, Any]:
        frames = [(f.f_code, line) for f, line in traceback.walk_stack(sys._current_frames().get(self._thread))]
        code, line = next((frame for frame in frames if is_users(frame[0].co_filename)), frames[0])
        return {"step": self.step, "where": f"{code.co_name} ({code.co_filename.rpartition('/')[2]}:{line})"}
