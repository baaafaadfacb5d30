"""Refusing a transform whose result for a row depends on the other rows of its batch.

Batches follow the files and the splits, and a service sends single rows. So a lag or a mean over the batch would differ
between training and prediction. The check transforms some real rows together and apart, and compares.
"""

from collections.abc import Callable
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_rayxla.data.prepare import comparing
from airflow_provider_rayxla.data.prepare.comparing import SHAPE, Feature, differing, differing_in_any_order
from airflow_provider_rayxla.data.schema.arrays import is_list
from airflow_provider_rayxla.protocol.errors import ConfigurationError
from airflow_provider_rayxla.usercode.seeding import seeded

Transform = Callable[[pa.Table], pa.Table]

_SAMPLE_ROWS = 1024
_SAMPLE_BYTES = 256 << 10
_FEWEST_ROWS = 8
# A worker checks its first batches, and later ones as far as that adds about a twentieth to its work.
_FIRST_CHECKS = 8
_ROWS_PER_CHECK = 100
_REPEATS = 4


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

    def __init__(self, transform: Transform) -> None:
        self._transform = transform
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

    def __call__(self, rows: pa.Table) -> None:
        self._credit += max(1, len(rows) / _sample_size(rows)) / _ROWS_PER_CHECK
        with_nulls = _first_nulls(rows).keys()
        if self._credit < 1 and with_nulls <= self._checked_with_nulls:
            return
        self._credit = max(0, self._credit - 1)
        self._checked_with_nulls.update(with_nulls)
        if found := dependent_features(self._transform, self.remember(rows)):
            raise ConfigurationError(
                f"The transform depends on the other rows of its batch: {comparing.named(found)} changes when the same "
                "rows come in other batches, as they do at prediction. For lags and windows, pass group_by and "
                "order_by. Compute statistics in fit. If that dependence does no harm, pass "
                "allow_batch_dependence=True."
            )


def _divisions(rows: pa.Table) -> list[list[pa.Table]]:
    """Ways to divide the rows. Single rows and a small part differ most from the whole, but not all code takes them."""
    order = np.random.default_rng(0).permutation(len(rows))
    nulls = np.array(sorted(set(_first_nulls(rows).values())), np.int64)
    order = np.concatenate([nulls, order[~np.isin(order, nulls)]])
    cuts = [1, 2, 2 + len(rows) // 8 + len(nulls)], [max(1, len(rows) // 3)]
    return [[rows.take(np.sort(part)) for part in np.split(order, ends) if len(part)] for ends in cuts]


def dependent_features(transform: Transform, rows: pa.Table) -> set[Feature]:
    """The features whose values depend on other rows. There are none if the transform fails on a sample."""
    for parts in _divisions(rows) if len(rows) > 1 else []:
        with suppress(Exception):
            found = _repeatable_differences(transform, rows, parts)
            break
    else:
        return set()
    for is_harmless in (_depends_on_position_alone, _packs):
        with suppress(Exception):
            if not found or is_harmless(transform, rows, found):
                return set()
    return found


def _repeatable_differences(transform: Transform, rows: pa.Table, parts: list[pa.Table]) -> set[Feature]:
    """What differs between the rows together and apart every time, and is not random."""

    def results() -> tuple[pa.Table, pa.Table | None]:
        return transform(rows), comparing.concatenated([transform(part) for part in parts])

    together, apart = results()
    if apart is None:
        return {SHAPE}
    found = differing_in_any_order(together, apart)
    for _ in range(_REPEATS if found else 0):
        together_again, apart_again = results()
        if apart_again is None:
            continue
        random = differing_in_any_order(together, together_again) | differing_in_any_order(apart, apart_again)
        if SHAPE in random or random >= comparing.varying(together) > set():
            return set()
        found = (found & differing_in_any_order(together_again, apart_again)) - random
    return found


def _depends_on_position_alone(transform: Transform, rows: pa.Table, found: set[Feature]) -> bool:
    """Whether a row keeps its result as long as it keeps its position, as with noise or a sample from a fixed seed.

    To see that, two batches of one size trade some of their rows.
    """

    def result(positions: np.ndarray) -> pa.Table:
        with seeded(0):
            return transform(rows.take(positions))

    half, chance = len(rows) // 2, np.random.default_rng(0)
    first, second = np.arange(half), np.arange(half) + half
    one = result(first)
    before = comparing.concatenated([one, result(second)])
    if before is None or not len(before):
        return False
    is_sampled = len(before) != 2 * half
    # A row counter or the batch's size depends on the position alone too, but is no noise.
    if not is_sampled and (SHAPE in found or any(_is_evenly_spaced(one[name], at) for name, at in found)):
        return False
    for traded in (first % 2 == 0, *(chance.permutation(half) % 2 == 0 for _ in range(_REPEATS))):
        mixed = np.where(traded, second, first), np.where(traded, first, second)
        after = comparing.concatenated([result(positions) for positions in mixed])
        if after is None or (
            differing_in_any_order(before, after)
            if is_sampled
            else differing(before.take(np.concatenate(mixed)), after)
        ):
            return False
    return True


def _is_evenly_spaced(values: pa.ChunkedArray, at: int) -> bool:
    steps = np.diff(comparing.as_matrix(values)[:, at].astype(float), 2)
    return len(steps) > 0 and np.allclose(steps, 0)


def _lengthened(values: pa.ChunkedArray, times: int) -> pa.ChunkedArray | pa.Array:
    if values.type in (pa.string(), pa.large_string()):
        return pa.array([text and " ".join([text] * times) for text in values.to_pylist()], values.type)
    if is_list(values.type) and not pa.types.is_fixed_size_list(values.type):
        return pa.array([items and items * times for items in values.to_pylist()], values.type)
    return values


def _packs(transform: Transform, rows: pa.Table, found: set[Feature]) -> bool:
    """Whether it packs texts or tokens into blocks: its rows are not the raw ones, and longer texts give more blocks.

    If it joins a fixed number of texts, the blocks get longer instead.
    """
    times = max(4, (64 << 10) // max(rows.nbytes, 1))
    usual = transform(rows)
    longer = transform(pa.table([_lengthened(values, times) for values in rows.columns], rows.column_names))
    grown = [longer[name].nbytes > 1.5 * usual[name].nbytes for name in usual.column_names]
    return len(longer) > len(usual) or (len(usual) != len(rows) and all(grown))
