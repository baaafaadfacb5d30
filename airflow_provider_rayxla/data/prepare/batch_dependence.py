"""Refusing a transform whose result for a row depends on the other rows of its batch.

Batches follow the files and the splits, and a service sends single rows. So a lag or a mean over the batch would differ
between training and prediction. The check transforms some real rows together and apart, and compares.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_rayxla.data.prepare import comparing
from airflow_provider_rayxla.data.prepare.comparing import SHAPE, Feature, differing, differing_in_any_order
from airflow_provider_rayxla.data.prepare.groups import RowNumbers
from airflow_provider_rayxla.data.prepare.origins import Trace, Tracer, TransformCall
from airflow_provider_rayxla.data.schema.arrays import is_list
from airflow_provider_rayxla.protocol.errors import ConfigurationError

Transform = Callable[[pa.Table], pa.Table]

_SAMPLE_ROWS = 1024
_SAMPLE_BYTES = 256 << 10
_FEWEST_ROWS = 8
# A worker checks its first batches, and later ones as far as that adds about a twentieth to its work.
_FIRST_CHECKS = 8
_BATCHES_PER_CHECK = 100
_REPEATS = 4
_COPIED_ROWS, _MOST_COPIES = 8, 512


def _first_nulls(rows: pa.Table) -> dict[str, int]:
    """By column, the first row where it is null or NaN. That is where a transform fills in from other rows."""
    found = {}
    for name, values in zip(rows.column_names, rows.columns, strict=True):
        if values.null_count or pa.types.is_floating(values.type):
            found[name] = pc.index(values.is_null(nan_is_null=True), True).as_py()
    return {name: row for name, row in found.items() if row >= 0}


def _sample_size(rows: pa.Table) -> int:
    return min(_SAMPLE_ROWS, max(_FEWEST_ROWS, _SAMPLE_BYTES * len(rows) // max(rows.nbytes, 1)))


class BatchCheck:
    """Call it with each batch that a worker transforms.

    The sample includes rows of earlier batches. A daily file may have only one row for each shop, and a lag then shows
    only when two files' rows meet.
    """

    def __init__(self) -> None:
        self._most_rows = 0
        self._earlier: pa.Table | None = None
        self._credit = float(_FIRST_CHECKS)
        self._checked_with_nulls: set[str] = set()

    def remember(self, rows: pa.Table) -> pa.Table:
        """Add a sample of these rows to those of earlier batches, and return them all."""
        size = _sample_size(rows)
        spread = np.linspace(0, len(rows) - 1, min(len(rows), size // 2)).astype(np.int64)
        nulls = np.array(list(_first_nulls(rows).values())[:size], np.int64)
        sample = rows.take(np.unique(np.concatenate([np.arange(min(len(rows), size // 2)), spread, nulls])))
        if self._earlier is not None and self._earlier.schema == sample.schema:
            sample = pa.concat_tables([self._earlier[-3 * size :], sample]).combine_chunks()
        self._earlier = sample
        return sample

    def __call__(self, call: TransformCall) -> None:
        rows, samples = call.given, []
        self._credit += max(1, len(rows) / _sample_size(rows)) / _BATCHES_PER_CHECK
        with_nulls = _first_nulls(rows).keys()
        if self._credit >= 1 or not with_nulls <= self._checked_with_nulls:
            self._credit = max(0, self._credit - 1)
            self._checked_with_nulls.update(with_nulls)
            samples.append(self.remember(rows))
        # A sample seldom has two rows of one customer among very many, so one large batch is checked whole.
        if len(rows) > max(_sample_size(rows), 16 * self._most_rows):
            self._most_rows = len(rows)
            samples.append(rows)
        for found in filter(None, (dependent_features(call, sample) for sample in samples)):
            raise ConfigurationError(
                f"The transform depends on the other rows of its batch: {comparing.named(found)} changes when the same "
                "rows come in other batches, as they do at prediction. For lags and windows, pass group_by and "
                "order_by. Compute statistics in fit. If that dependence does no harm, pass "
                "allow_batch_dependence=True."
            )


def _divisions(count: int, nulls: Iterable[int]) -> list[list[RowNumbers]]:
    """Ways to divide the rows. Single rows and a small part differ most from the whole, but not all code takes them."""
    order, first = np.random.default_rng(0).permutation(count), np.array(sorted(set(nulls)), np.int64)
    order = np.concatenate([first, order[~np.isin(order, first)]])
    cuts = [1, 2, 2 + count // 8 + len(first)], [max(1, count // 3)]
    return [[np.sort(part) for part in np.split(order, ends) if len(part)] for ends in cuts]


def dependent_features(call: TransformCall, rows: pa.Table) -> set[Feature]:
    """The features whose values depend on other rows. There are none if the transform fails on a sample."""
    transform = call.transformed
    for parts in _divisions(len(rows), _first_nulls(rows).values()) if len(rows) > 1 else []:
        with suppress(Exception):
            found, random = _differences(transform, rows, parts)
            break
    else:
        return set()
    with suppress(Exception):
        random |= _random_from_a_fixed_seed(transform, rows) if found - random else set()
    with suppress(Exception):
        # Twice, since a random sample of a few rows can grow by chance.
        if not found or all(_packs(transform, rows) for _ in range(2)):
            return set()
    if SHAPE not in random:
        return found - random
    # Which rows it returns is random, so only those that can be recognized by their index can be compared.
    with suppress(Exception):
        return _differences_by_row(call.by_index, rows, parts) - random
    return set()


def _differences(transform: Transform, rows: pa.Table, parts: list[RowNumbers]) -> tuple[set[Feature], set[Feature]]:
    """What differs every time between the rows together and apart, and what differs even between equal calls."""

    def results() -> tuple[pa.Table, pa.Table | None]:
        return transform(rows), comparing.concatenated([transform(rows.take(part)) for part in parts])

    together, apart = results()
    if apart is None:
        return {SHAPE}, set()
    found, random = differing_in_any_order(together, apart), set[Feature]()
    for _ in range(_REPEATS if found else 0):
        together_again, apart_again = results()
        if apart_again is not None:
            random |= differing_in_any_order(together, together_again) | differing_in_any_order(apart, apart_again)
            found &= differing_in_any_order(together_again, apart_again)
    # If every feature is random, so is presumably the choice of rows.
    is_sample = SHAPE in random or random >= comparing.varying(together) > set()
    return ({SHAPE}, {SHAPE}) if is_sample else (found, random)


def _differences_by_row(tracer: Tracer, rows: pa.Table, parts: list[RowNumbers]) -> set[Feature]:
    whole = Trace(rows, *tracer(rows), tracer)

    def changed(part: RowNumbers) -> set[Feature]:
        _, places, table = whole.again(part)
        return differing(whole.prepared.take(places[places >= 0]), table.filter(places >= 0))

    # Every second row, so that each has other neighbours and it does not matter which of them chance drops.
    found = set.intersection(*(changed(parts[-1][::2]) for _ in range(_REPEATS)))
    return found.difference(*(changed(np.arange(len(rows))) for _ in range(_REPEATS)))


def _random_from_a_fixed_seed(transform: Transform, rows: pa.Table) -> set[Feature]:
    """What is random although each call repeats it. Among copies of one row, only chance can tell them apart.

    Noise then goes up and down, which a lag, a sum or a counter does not. A sample keeps a share of the copies, where a
    filter keeps all or none, and a window all but a fixed number.
    """
    found: set[Feature] = set()
    count = min(_MOST_COPIES, 8 * _sample_size(rows))
    for row in np.unique(np.linspace(0, len(rows) - 1, _COPIED_ROWS).astype(np.int64)):
        with suppress(Exception):
            many, fewer = (transform(rows.take(np.full(copies, row))) for copies in (count, count // 2))
            if 2 <= len(many) - len(fewer) <= count // 2 - 2:
                found.add(SHAPE)
            for name, values in zip(many.column_names, many.columns, strict=True):
                steps = comparing.steps(values)
                found |= comparing.features_where(name, np.minimum((steps > 0).sum(0), (steps < 0).sum(0)) >= 2)
    return found


def _lengthened(values: pa.ChunkedArray, times: int) -> pa.ChunkedArray | pa.Array:
    if values.type in (pa.string(), pa.large_string()):
        return pa.array([text and " ".join([text] * times) for text in values.to_pylist()], values.type)
    if is_list(values.type) and not pa.types.is_fixed_size_list(values.type):
        return pa.array([items and items * times for items in values.to_pylist()], values.type)
    return values


def _packs(transform: Transform, rows: pa.Table) -> bool:
    """Whether it packs texts or tokens into blocks: longer texts give more rows, or longer rows if it joins a few.

    Both calls get lengthened texts, so that a filter on a text's value or length treats them alike.
    """
    short, long = (
        transform(pa.table([_lengthened(values, times) for values in rows.columns], rows.column_names))
        for times in (3, max(12, (64 << 10) // max(rows.nbytes, 1)))
    )
    grown = [long[name].nbytes > 1.5 * short[name].nbytes for name in short.column_names]
    has_sequences = any(is_list(kind) or kind in (pa.string(), pa.binary()) for kind in long.schema.types)
    return has_sequences and (len(long) > 1.5 * len(short) or (0 < len(short) < len(rows) and all(grown)))
