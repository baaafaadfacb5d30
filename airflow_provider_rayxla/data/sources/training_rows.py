"""Real raw rows that a model was trained on, read again from its dataset's source files."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import pyarrow as pa

from airflow_provider_rayxla.data.sources.raw import RawReader
from airflow_provider_rayxla.protocol.contract import RawColumn, of_source
from airflow_provider_rayxla.protocol.dataset import Splitting
from airflow_provider_rayxla.protocol.errors import RayXLAError
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.store.datasets.dataset import Dataset

# A prediction service does this while it starts, so the reading is limited.
_MOST_FILES = 8
_ENOUGH_BYTES = 64 << 20


def training_rows(storage: Storage, dataset_uri: str | None, raw: list[RawColumn]) -> Iterator[pa.Table]:
    """Yield the first batch of a few files spread over the dataset, last file first. Skip files that are gone."""
    manifest = None
    with suppress(RayXLAError):
        manifest = Dataset.open(storage, dataset_uri).record if dataset_uri else None
    if manifest is None:
        return
    files = [file for listed in manifest.sources.values() for file in listed]
    reader, read = RawReader(storage, replace(manifest.recipe, splitting=Splitting())), 0
    for file in files[:: -max(1, len(files) // _MOST_FILES)][:_MOST_FILES]:
        first = []
        with suppress(RayXLAError):
            first = [next(pieces, None) for _, pieces in reader.files([file], of_source(raw))]
            read += file.size
        yield from (piece[1] for piece in first if piece)
        if read > _ENOUGH_BYTES:
            return
