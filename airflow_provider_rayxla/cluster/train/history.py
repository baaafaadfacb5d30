"""Everything that a run logs: whole in the store, and thinned for the UI."""

import math
import threading
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from airflow_provider_rayxla.checkpoints.checkpoint import plain_metrics
from airflow_provider_rayxla.checkpoints.runs import Run
from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.errors import ConfigurationError, StoreError
from airflow_provider_rayxla.store.models.curves import Curves, Point

_MOST_MARKS = 100


class History:
    """Rank 0's. It continues the curves of the run's earlier attempts."""

    def __init__(self, run: Run, attempt: int) -> None:
        self.run, self.attempt = run, attempt
        self.curves = Curves()
        self.open = True
        self.marks: dict[str, list[int]] = {"checkpoints": [], "resumes": []}
        self.latest: dict[str, float | None] = {}
        # The `seconds` of the run by activity, and the time up to which they count, `updated_at`.
        self.spent: Json = {}
        self._start_step = self._chunks = 0
        self._unwritten: dict[str, list[Point]] = {}
        self._failed: list[tuple[str, Json]] = []
        self._lock = threading.Lock()
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="rayxla-history")

    def begin(self, step: int) -> None:
        self._start_step = step
        earlier = self.run.curves() or {}
        self.spent = {key: earlier[key] for key in ("seconds", "updated_at") if key in earlier}
        if step and earlier:
            self.curves = Curves(earlier["curves"], until=step)
            self.marks = {kind: [at for at in steps if at <= step] for kind, steps in earlier["marks"].items()}
        if step:
            self.mark("resumes", step)

    def mark(self, kind: str, step: int) -> None:
        with self._lock:
            self.marks[kind] = [*self.marks[kind], step][-_MOST_MARKS:]

    def add(self, name: str, points: list[tuple[int, float | None]]) -> None:
        plain: list[Point] = [
            (step, value if value is None or math.isfinite(value) else None) for step, value in points
        ]
        if plain:
            with self._lock:
                self._unwritten.setdefault(name, []).extend(plain)
                self.curves.extend(name, plain)
                self.latest[name] = plain[-1][1]

    def add_logged(self, metrics: Mapping[str, Any], step: int) -> None:
        # A logger may be given text or tables too. The loss of every step is recorded already.
        for name, value in metrics.items():
            with suppress(ConfigurationError):
                # TensorBoard's logger writes an `hp_metric` of -1, to have a column for it.
                if name != "epoch" and (name != "hp_metric" or value != -1):
                    self.add("loss (logged)" if name == "loss" else name, [(step, plain_metrics({name: value})[name])])

    def view(self) -> Json:
        with self._lock:
            return {
                "curves": self.curves.bounded(),
                "curves_omitted": len(self.curves.omitted),
                "marks": {**self.marks},
            }

    def write(self) -> Future[None]:
        with self._lock:
            series, self._unwritten = self._unwritten, {}
        self._chunks += 1
        chunk = self.run.history_uri(self.attempt, self._chunks), {"start_step": self._start_step, "series": series}
        return self._writer.submit(self._write, [chunk] if series else [], self.view() | self.spent)

    def _write(self, chunks: list[tuple[str, Json]], view: Json) -> None:
        self._failed += chunks
        # What an outage holds back goes out with the next chunk.
        with suppress(StoreError):
            while self._failed:
                self.run.store.write(self._failed[0][0], "history", self._failed[0][1])
                self._failed.pop(0)
            self.run.write_curves(view)

    def close(self) -> None:
        self.write()
        self.open = False
        self._writer.shutdown()
