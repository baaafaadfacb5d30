"""What a footer tells of a Parquet file's columns is what reading the file would tell."""

import datetime
import decimal
import gzip
import io

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from airflow_provider_rayxla.data.sources.raw import RawReader
from airflow_provider_rayxla.errors import SourceError
from airflow_provider_rayxla.protocol.dataset import Reading, Recipe
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.store.datasets.sources import list_sources
from airflow_provider_rayxla.store.root import Store

ROWS = {
    "small": [1, 2, 3, 4],
    "gaps": [1, 2, None, None],
    "low": [1, None, 2, -(2**60)],
    "unsigned": pa.array([1, 2, 2**64 - 1, None], pa.uint64()),
    "byte": pa.array([200, 1, 2, 3], pa.uint8()),
    "never": pa.nulls(4, pa.int32()),
    "nothing": pa.nulls(4),
    "flag": [True, False, True, None],
    "text": ["a", None, "c", "d"],
    "at": pa.array([datetime.datetime(2024, 1, 1)] * 4, pa.timestamp("ms", "Europe/Oslo")),
    "price": [decimal.Decimal("1.50")] * 4,
    "nested": [{"ids": [1, None]}] * 4,
    "__index_level_0__": [5, 6, 7, 8],
}


def parquet(rows, **options):
    pq.write_table(pa.table(rows), buffer := io.BytesIO(), row_group_size=2, **options)
    return buffer.getvalue()


@pytest.fixture
def listed(s3, store, raw, tmp_path):
    def put(content, **options):
        storage, uri = Storage(s3.client), raw("day=3/a.parquet", content)
        (file,) = list_sources(Store(storage, store), [uri], tmp_path, missing_ok=False)
        return RawReader(storage, Recipe(Reading(None, options))), file

    return put


@pytest.mark.parametrize(
    ("rows", "options"),
    [(ROWS, {}), (ROWS, {"columns": ["day", "gaps"]}), ({f"column {n}": [n, None, 1] for n in range(600)}, {})],
    ids=["every type", "chosen columns", "a long footer"],
)
def test_the_footer_gives_the_columns_of_the_rows(listed, rows, options):
    reader, file = listed(parquet(rows), **options)

    assert reader.known_columns(file) == reader.survey([file])[file.id] != []


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (parquet(ROWS, write_statistics=False), {}),
        (parquet({"color": pa.array(["red"]).dictionary_encode()}), {}),
        (parquet({"a": pa.array([], pa.int64())}), {}),
        (parquet(ROWS), {"column_types": {"small": "string"}}),
        (parquet(ROWS), {"columns": ["unknown"]}),
        (gzip.compress(parquet(ROWS)), {}),
        (parquet(ROWS)[-30:], {}),
        (b"", {}),
    ],
    ids=["no statistics", "categories", "no rows", "declared types", "no such column", "gzip", "damaged", "empty"],
)
def test_a_file_whose_footer_does_not_tell_is_left_to_be_read(listed, content, options):
    reader, file = listed(content, **options)

    assert reader.known_columns(file) is None


def test_the_footer_of_a_later_version_is_not_taken(listed):
    reader, file = listed(parquet(ROWS))
    listed(parquet({"other": [1]}))

    with pytest.raises(SourceError, match="changed after it was listed"):
        reader.known_columns(file)
