"""Saying once that the device waits for its batches, and what to change."""

import time
from collections.abc import Callable

from airflow_provider_rayxla.protocol.train import TrainSpec

_MOST_SHARE = 0.1
# The first steps compile and fill the queues, and a short run is not worth tuning.
_WARM_UP_BATCHES = 5
_LEAST_BATCHES = 20
_LEAST_SECONDS = 3.0


def advice_for(spec: TrainSpec) -> str:
    if spec.global_batch_size is None:
        return "Raise your DataLoader's num_workers, or prepare the rows in a preprocessing task."
    if spec.model.collate:
        return "Raise collate_workers, or move what is the same in every epoch from collate into the transform."
    return "Give the nodes a faster link to the store, or a cache that holds the split (RAYXLA_FEED_CACHE_BYTES)."


class DataWait:
    def __init__(self, say: Callable[[str], None], advice: str, clock: Callable[[], float] = time.monotonic) -> None:
        self.say, self.advice, self.clock = say, advice, clock
        self._batches, self._waited, self._said = 0, 0.0, False
        self._since = self._asked_at = 0.0

    def asking(self) -> None:
        self._asked_at = self.clock()

    def received(self) -> None:
        now = self.clock()
        self._batches += 1
        if self._batches <= _WARM_UP_BATCHES:
            self._since = now
            return
        self._waited += now - self._asked_at
        seconds = now - self._since
        if (
            not self._said
            and self._batches >= _LEAST_BATCHES
            and seconds >= _LEAST_SECONDS
            and self._waited > _MOST_SHARE * seconds
        ):
            self._said = True
            self.say(f"WARNING: Training waits for data {self._waited / seconds:.0%} of the time. {self.advice}")
