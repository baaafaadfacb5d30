"""The subsets of a split on which the metrics are measured again: its slices, and random blocks of it and of those.

They depend only on the rows, so two models get the same ones, in any job and on any number of workers.
"""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from airflow_provider_rayxla.protocol.checkpoint import Metrics
from airflow_provider_rayxla.protocol.dataset import CARRIED
from airflow_provider_rayxla.protocol.errors import ConfigurationError
from airflow_provider_rayxla.protocol.evaluate import ScoredModel
from airflow_provider_rayxla.protocol.evidence import Evidence, Measurement
from airflow_provider_rayxla.store.backends.storage import in_parallel
from airflow_provider_rayxla.store.datasets.dataset import Dataset

MOST_SLICES = 250
# More blocks measure the noise more exactly, but a metric such as AUROC needs enough rows in each.
_FEWEST_BLOCKS, _MOST_BLOCKS, _UNITS_IN_A_BLOCK = 16, 64, 80
# A slice with fewer rows, or groups of rows, gets no interval.
_FEWEST_UNITS_IN_A_SLICE = 10

# Positions of rows in the split, in ascending order.
Rows = Any


@dataclass(frozen=True)
class Subset:
    """All rows, or the slice in which `column` has `value`."""

    rows: Rows
    units: int
    blocks: list[Rows]
    column: str | None = None
    value: str | None = None


def _grouped(rows: Rows, codes: Any) -> list[Rows]:
    """The rows for each code from 0 on."""
    return np.split(rows[np.argsort(codes, kind="stable")], np.cumsum(np.bincount(codes))[:-1])


def _dealt(rows: Rows, ranks: Any, *, is_slice: bool) -> Subset:
    """Deal the units into blocks in the order of their `ranks`."""
    distinct, places = np.unique(ranks[rows], return_inverse=True)
    units = len(distinct)
    count = min(
        units, _FEWEST_BLOCKS if is_slice else np.clip(units // _UNITS_IN_A_BLOCK, _FEWEST_BLOCKS, _MOST_BLOCKS)
    )
    has_blocks = units >= (_FEWEST_UNITS_IN_A_SLICE if is_slice else 2)
    return Subset(rows, units, _grouped(rows, places % count) if has_blocks else [])


def _encoded(keys: pa.Table, name: str) -> tuple[Any, list[str | None]]:
    """A code for each row, and each code's value as text. The text is the same for 7 and 7.0."""
    try:
        text = keys[name].cast(pa.large_string()).combine_chunks()
    except pa.ArrowException:
        raise ConfigurationError(
            f"The column {name!r} is {keys[name].type}, by which rows cannot be grouped."
        ) from None
    encoded = pc.dictionary_encode(text, null_encoding="encode")
    return encoded.indices.to_numpy(), encoded.dictionary.to_pylist()


def _ranks(count: int, keys: pa.Table | None, resample_by: Sequence[str]) -> Any:
    """A random number for each row, which the rows of one group share."""
    if keys is None or not resample_by:
        return np.random.RandomState(0).permutation(count)
    ranks = np.zeros(count, np.uint64)
    for name in resample_by:
        codes, values = _encoded(keys, name)
        hashes = b"".join(hashlib.blake2b(ascii([name, value]).encode(), digest_size=8).digest() for value in values)
        ranks += np.frombuffer(hashes, "<u8")[codes]
    return ranks


def choose(
    count: int, keys: pa.Table | None = None, slice_by: Sequence[str] = (), resample_by: Sequence[str] = ()
) -> list[Subset]:
    """All `count` rows first, and then each slice. `keys` has the columns that are named."""
    columns = {name: _encoded(keys, name) for name in slice_by}
    if sum(len(values) for _, values in columns.values()) > MOST_SLICES:
        found = ", ".join(f"{name!r} has {len(values):,} values" for name, (_, values) in columns.items())
        raise ConfigurationError(f"slice_by may give {MOST_SLICES} slices, but {found}. Slice by a coarser column.")
    rows, ranks = np.arange(count, dtype=np.min_scalar_type(count)), _ranks(count, keys, resample_by)
    subsets = [_dealt(rows, ranks, is_slice=False)]
    for name, (codes, values) in columns.items():
        for value, own in zip(values, _grouped(rows, codes), strict=True):
            subsets.append(replace(_dealt(own, ranks, is_slice=True), column=name, value=value))
    return subsets


def of_dataset(dataset: Dataset, spec: ScoredModel) -> list[Subset]:
    names, split = list(dict.fromkeys([*spec.slice_by, *spec.resample_by])), spec.asked.split
    stored = [CARRIED + name if CARRIED + name in dataset.columns else name for name in names]
    for name in set(stored) - set(dataset.columns):
        raise ConfigurationError(
            f"The transform of {spec.checkpoint_uri} returns no column {name!r}. Slice and resample by raw columns."
        )

    def read(uri: str) -> pa.Table:
        return pq.ParquetFile(pa.py_buffer(dataset.store.storage.read(uri))).read(stored).select(stored)

    keys = pa.concat_tables(in_parallel(read, dataset.files(split), threads=4)).rename_columns(names) if names else None
    subsets = choose(dataset.rows(split), keys, spec.slice_by, spec.resample_by)
    return subsets if spec.intervals else [replace(subset, units=0, blocks=[]) for subset in subsets]


def to_measure(subsets: Sequence[Subset]) -> list[Rows]:
    """The rows of each further measurement. The first subset's own metrics are the evaluation's."""
    return [rows for subset in subsets for rows in ([subset.rows] if subset.column else []) + subset.blocks]


def evidence(spec: ScoredModel, subsets: Sequence[Subset], overall: Metrics, measured: Iterable[Metrics]) -> Evidence:
    """`measured` has the metrics for each entry of `to_measure`. They are empty where the model's code failed."""
    waiting, found = iter(measured), []
    for subset in subsets:
        own = next(waiting) if subset.column else overall
        blocks = [next(waiting) for _ in subset.blocks]
        found.append(
            Measurement(
                len(subset.rows),
                {name: own.get(name) for name in overall},
                subset.units,
                [len(rows) for rows in subset.blocks],
                {name: [block.get(name) for block in blocks] for name in overall},
                subset.column,
                subset.value,
            )
        )
    reason = None if spec.intervals else "the evaluation had intervals=False"
    if found[0].block_rows and all(value is None for values in found[0].blocks.values() for value in values):
        reason = "the model gave no metric on any part of the rows"
    return Evidence(found[0], found[1:], spec.slice_by, spec.resample_by, reason)
