"""Carrying raw columns, such as ids, past a transform: each is its own row's, or there is an error.

The values always come from the transform's ordinary run. Further runs on marked rows show where each row came from.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from airflow_provider_rayxla.protocol.errors import ConfigurationError, did_you_mean
from airflow_provider_rayxla.rows.columns import from_batch, same_values

Origins = NDArray[np.int64]

_MARK = "rayxla.row"
# No renumbering reaches these.
_FIRST_LABEL = 1 << 40
# So few rows could survive a shuffle by chance.
_ONE_BY_ONE = 16


def _same(one: pa.Table, other: pa.Table) -> bool:
    names = one.column_names
    return names == other.column_names and all(same_values(one[name], other[name]) for name in names)


@dataclass(frozen=True)
class Run:
    """`transform(to_batch(given))` returned `result`, which is `prepared` as a table."""

    given: pa.Table
    to_batch: Callable[[pa.Table], Any]
    transform: Callable[[Any], Any]
    result: Any
    prepared: pa.Table

    def _again(self, rows: pa.Table) -> pa.Table:
        return from_batch(self.transform(self.to_batch(rows)))

    def _by_index(self) -> Origins | None:
        """The result's index is the rows' own if it follows the labels that they are given."""
        if not isinstance(self.result, pd.DataFrame) or not isinstance(
            frame := self.to_batch(self.given), pd.DataFrame
        ):
            return None
        frame.index = pd.Index(np.arange(len(frame)) + _FIRST_LABEL)
        origins: Origins = self.result.index.to_numpy(np.int64)
        return origins if np.array_equal(self.transform(frame).index, origins + _FIRST_LABEL) else None

    def _by_position(self) -> Origins | None:
        """The rows stay in their places if each gives the same values wherever it stands."""
        count = len(self.given)
        if len(self.prepared) != count:
            return None
        order = np.random.default_rng(count).permutation(count)
        groups = order.reshape(-1, 1) if count <= _ONE_BY_ONE else [order]
        stay = all(_same(self._again(self.given.take(rows)), self.prepared.take(rows)) for rows in groups)
        return np.arange(count) if stay else None

    def _by_mark(self) -> Origins | None:
        """A column of row numbers may come through, and change nothing else."""
        marked = self._again(self.given.append_column(_MARK, pa.array(np.arange(len(self.given)) + _FIRST_LABEL)))
        origins: Origins = marked[_MARK].to_numpy() - _FIRST_LABEL
        return origins if _same(marked.drop_columns(_MARK), self.prepared) else None

    def origins(self) -> Origins | None:
        """For each prepared row, its raw row."""
        if len(self.given) == 1:
            return np.zeros(len(self.prepared), np.int64)
        for trace in (self._by_index, self._by_position, self._by_mark):
            # The user's code may refuse marked rows.
            with suppress(Exception):
                found = trace()
                if found is not None and found.dtype == np.int64 and 0 <= found.min() <= found.max() < len(self.given):
                    return found
        return None


def _as_returned(raw: pa.ChunkedArray, returned: pa.ChunkedArray) -> Any:
    """The column that the transform returned, if it holds nothing but raw values."""
    with suppress(pa.ArrowException):
        raw = from_batch({"": raw})[0]
        # The cast refuses ids that a float would round.
        places = pc.index_in(returned, raw.cast(returned.type).combine_chunks())
        return None if places.null_count else raw.take(places)
    return None


def kept_columns(names: Sequence[str], raw: pa.Table, prepared: pa.Table, run: Run | None) -> dict[str, Any]:
    """For the prepared rows, each named raw column, or else prepared one. Without a `run` there was no transform."""
    traced = run and any(name in raw.column_names for name in names)
    origins = run.origins() if run and traced else np.arange(len(raw))
    kept = {}
    for name in names:
        if name not in raw.column_names:
            if name not in prepared.column_names:
                near = did_you_mean(name, {*raw.column_names, *prepared.column_names})
                raise ConfigurationError(
                    f"keep_columns names {name!r}, which is neither a raw nor a prepared column.{near}"
                )
            kept[name] = prepared[name]
        elif origins is not None:
            kept[name] = from_batch({name: raw[name].take(origins)})[name]
        elif name in prepared.column_names and (returned := _as_returned(raw[name], prepared[name])) is not None:
            kept[name] = returned
        else:
            raise ConfigurationError(
                f"keep_columns names {name!r}, but the transform's rows cannot be traced to the raw ones. Let it "
                f"return {name!r} unchanged, or a DataFrame that keeps its index, which merge and reset_index replace."
            )
    return kept
