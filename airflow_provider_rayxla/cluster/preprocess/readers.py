"""Source files as Arrow tables."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from airflow_provider_rayxla.specs import Json


def read_file(path: Path, name: str, format: str | None, options: Json) -> Iterator[pa.Table]:
    """The rows of the local file `path`, in tables of bounded size. `name` is the source's own name."""
    if (format or name.rpartition(".")[2]) == "parquet":
        yield from (pa.Table.from_batches([batch]) for batch in pq.ParquetFile(path).iter_batches())
    else:
        yield pyarrow.csv.read_csv(path)
