"""A cache of the first and last time in each source file. With it, Airflow can split files by time without a job."""

from dataclasses import astuple, replace
from itertools import islice

from airflow_provider_rayxla.protocol.dataset import READER_VERSION, Recipe, Request, SourceFile
from airflow_provider_rayxla.protocol.errors import DataError, name_some
from airflow_provider_rayxla.protocol.periods import DROP, Period, Times
from airflow_provider_rayxla.store import keys
from airflow_provider_rayxla.store.datasets.cache import read_entry
from airflow_provider_rayxla.store.root import Store

# Tasks with the same read options and time column share one document. It keeps this many files of other requests, the
# most recent first.
_MOST_OTHERS = 50_000


class FileTimes:
    """The known times of the files of a request that `lacks_times`.

    If two jobs write at once, one's entries are lost. That is harmless, since those files are then read again.
    """

    def __init__(self, store: Store, request: Request) -> None:
        assert request.recipe.splitting.by_time is not None
        self.store, self.request, self.rule = store, request, request.recipe.splitting.by_time
        reading = Recipe(request.recipe.reading, carried=[self.rule.column])
        self._uri = store.uri("index", "times", f"{keys.recipe_key(store, reading)}.json")
        body = read_entry(store, self._uri, "times") or {}
        stored = body["files"] if body.get("reader") == READER_VERSION else {}
        self._known = {key: Times(*values) for key, values in stored.items()}
        if request.refresh:
            for file in request.files:
                self._known.pop(file.id, None)

    @property
    def unknown(self) -> list[SourceFile]:
        return [file for file in self.request.files if file.id not in self._known]

    def add(self, found: dict[str, Times]) -> None:
        self._known |= found
        own = {file.id: self._known[file.id] for file in self.request.files}
        others = islice((pair for pair in self._known.items() if pair[0] not in own), _MOST_OTHERS)
        files = {key: astuple(times) for key, times in (*own.items(), *others)}
        self.store.write(self._uri, "times", {"files": files, "reader": READER_VERSION})

    def applied(self) -> Request:
        """Return the request with its files assigned to splits, or unchanged if the times of some are unknown.

        A file whose times cross the boundary between two splits is listed in both, each time with the period to read.
        """
        if self.unknown:
            return self.request
        with_nulls = [file.name for file in self.request.files if self._known[file.id].nulls]
        if with_nulls and self.rule.nulls is None:
            raise DataError(
                f"The column {self.rule.column!r} of split_time_by has nulls, in {name_some(with_nulls, 3)}. "
                f"Pass split_null_times={DROP!r} to leave those rows out, or a split's name to put them there."
            )
        sources = {split: self._files_in(self.rule.period(split), self.request.files) for split in self.rule.starts}
        if not sources.get("train", any(sources.values())):
            wanted = self.rule.period("train") if "train" in sources else self.rule.column
            raise DataError(f"There is nothing to train on: no row has {wanted}. Check splits and split_end.")
        recipe = self.request.recipe
        splitting = replace(recipe.splitting, by_time=replace(self.rule, end=self._effective_end()))
        return replace(
            self.request, recipe=replace(recipe, splitting=splitting), sources=sources, history=self._history()
        )

    def _history(self) -> list[SourceFile]:
        """The rows before the first split, which the first rows of a rolling window look back on."""
        grouping, starts = self.request.recipe.preparation.grouping, self.rule.starts.values()
        if grouping is None or not grouping.order_by or None in starts:
            return []
        before = Period(self.rule.column, None, min(start for start in starts if start is not None))
        reach = before
        if grouping.lookback is not None and grouping.order_by[0] == self.rule.column and before.end is not None:
            reach = replace(before, start=before.end - 2 * grouping.lookback)
        return self._files_in(before, [file for file in self.request.files if reach.within(self._known[file.id])])

    def _effective_end(self) -> int | None:
        """Return the end of the last split as the dataset records it.

        The requested end moves with every DAG run. If it cuts off no row, it is not recorded, so that the same rows
        remain the same dataset.
        """
        end, lasts = self.rule.end, (self._known[file.id].last for file in self.request.files)
        last = max((time for time in lasts if time is not None), default=None)
        if end is None or last is None or last >= end:
            return end
        # If the training split comes last, later rows must not count as having been trained on.
        return last + 1 if "train" in self.rule.starts and self.rule.period("train").end == end else None

    def _files_in(self, period: Period, files: list[SourceFile]) -> list[SourceFile]:
        pairs = ((file, period.within(self._known[file.id])) for file in files)
        return [file if own.is_everything else replace(file, period=own) for file, own in pairs if own]
