"""Parquet files on their whole way into the cache: large ones, and those with unusual columns."""

import io
import json
import subprocess
import sys
from datetime import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from airflow_provider_rayxla.data.sources import stretches
from airflow_provider_rayxla.errors import DataError, SourceError
from airflow_provider_rayxla.store.datasets import parts
from tests.support import data
from tests.support.tables import Delta

CODE = """
import numpy as np
def fit(rows):
    return rows.to_pandas()["user"].tolist()
def shapes(batch):
    return {name: [repr(np.shape(row)) for row in batch[name]] for name in ("image", "ragged")}
def same(frame):
    return frame
def look_up(frame):
    return {"k": [dict(pairs or {}).get("k") for pairs in frame["m"]]}
"""
ROWS = 4000
RAY_WRITES = """
import sys, numpy as np, pyarrow as pa, pyarrow.parquet as pq
from ray.data.extensions import ArrowTensorArray, ArrowVariableShapedTensorArray as Ragged
images = ArrowTensorArray.from_numpy(np.arange(24, dtype=np.float32).reshape(4, 2, 3))
ragged = Ragged.from_numpy([np.ones((n, 2)) for n in (1, 2, 3, 1)])
pq.write_table(pa.table({"image": images, "ragged": ragged}), sys.argv[1])
from airflow_provider_rayxla.data.readers import read_file
from pathlib import Path
print(next(read_file(Path(sys.argv[1]), "a.parquet", None, {})).to_pylist())
"""


def parquet(table, **options):
    pq.write_table(pa.table(table) if isinstance(table, dict) else table, buffer := io.BytesIO(), **options)
    return buffer.getvalue()


@pytest.fixture(autouse=True)
def code(preprocess):
    data.write_files(preprocess.folder / "code", {"f.py": CODE})


@pytest.fixture
def fetched(preprocess, monkeypatch):
    """Makes a file of 200 KB a large one, and lists the sizes of the ranges that are read."""
    monkeypatch.setattr(stretches, "STRETCH_BYTES", 50_000)
    monkeypatch.setattr(parts, "_LARGEST_BUILD", 50_000)
    sizes, read = [], preprocess.storage.read_range

    def read_range(uri, start, end, etag):
        sizes.append(end - start)
        return read(uri, start, end, etag)

    monkeypatch.setattr(preprocess.storage, "read_range", read_range)
    return sizes


def test_a_large_file_is_read_in_stretches_each_byte_once_and_is_one_file_to_the_cache(preprocess, raw, fetched):
    frame = data.points(ROWS).set_axis(pd.RangeIndex(7, 7 + ROWS, name="user"))
    source = raw("a.parquet", content := frame.to_parquet(row_group_size=300))

    result = preprocess(source=source)

    assert len(fetched) >= 4 and 0.8 * len(content) < sum(fetched) < len(content)
    pd.testing.assert_frame_equal(preprocess.frame(result), frame.reset_index()[[*frame, "user"]])
    raw("b.parquet", frame[:1].to_parquet())
    again = preprocess(source=raw.prefix)
    assert (result["files_processed"], again["files_processed"], again["rows_by_split"]) == (1, 1, {"train": ROWS + 1})


def test_stretches_give_the_types_splits_and_fit_of_the_whole_file(preprocess, raw, fetched, monkeypatch):
    kinds = pd.Categorical(np.arange(ROWS) // 500).rename_categories(str)
    frame = data.points(ROWS).assign(user=range(ROWS), kind=kinds, late=pd.array([1] * (ROWS - 1) + [None], "Int64"))
    arguments = {"source": raw("a.parquet", frame.to_parquet(row_group_size=300)), "fit": "f:fit", "refresh": True}
    spread = preprocess.open(preprocess(**arguments, splits={"train": 0.5, "val": 0.5}))
    assert fetched

    monkeypatch.setattr(stretches, "STRETCH_BYTES", 10**9)
    whole = preprocess.open(preprocess(**arguments, splits={"train": 0.5, "val": 0.5}))

    assert (spread.state, spread.record.raw) == (whole.state, whole.record.raw)
    assert all(spread.to_arrow(split) == whole.to_arrow(split) for split in whole.splits)


def test_deleted_rows_are_counted_from_the_files_start_in_every_stretch(preprocess, s3, fetched):
    import deltalake

    table = Delta(s3, data.points(1, first_id=-1), **{"delta.enableDeletionVectors": "true"})
    table.append(data.points(ROWS), writer_properties=deltalake.WriterProperties(max_row_group_size=300))
    table.delete_positions(deleted := [0, 1500, ROWS - 1])

    ids = preprocess.frame(preprocess(source=table.root))["id"]

    assert len(fetched) > 2 and set(range(ROWS)) - set(ids) == set(deleted) and len(ids) == ROWS - 2


def test_a_large_file_that_changes_after_its_listing_is_an_error(preprocess, raw, fetched):
    job = preprocess.submit(source=raw("a.parquet", data.points(ROWS).to_parquet(row_group_size=300)))
    raw("a.parquet", data.points(ROWS, 1).to_parquet(row_group_size=300))

    with pytest.raises(SourceError, match="changed after it was listed"):
        job()


def test_a_far_int96_time_in_one_file_gives_all_files_microseconds(preprocess, raw):
    times = [datetime(2026, 1, 1), datetime(9999, 12, 31), datetime(2026, 1, 2)]
    for index, time in enumerate(times):
        raw(f"{index}.parquet", parquet({"until": [time]}, use_deprecated_int96_timestamps=True))

    assert preprocess.open(preprocess(source=raw.prefix)).to_arrow()["until"].to_pylist() == times


def test_ray_datas_tensors_have_their_shapes_with_and_without_ray(preprocess, raw, tmp_path):
    written = subprocess.run([sys.executable, "-c", RAY_WRITES, tmp_path / "a"], capture_output=True, check=True)
    source = raw("a.parquet", (tmp_path / "a").read_bytes())

    rows = preprocess.open(preprocess(source=source, splits={"train": 1})).to_arrow().to_pylist()
    seen = preprocess.frame(preprocess(source=source, transform="f:shapes", batch_format="numpy"))

    assert rows[1] == {"image": [[6, 7, 8], [9, 10, 11]], "ragged": [[1, 1], [1, 1]]}
    assert repr(rows) == written.stdout.decode().strip() and set(seen["image"]) == {"(2, 3)"}


def test_a_tensor_whose_shape_is_pickled_is_refused(preprocess, raw):
    metadata = {"ARROW:extension:name": "ray.data.arrow_tensor_v2", "ARROW:extension:metadata": b"\x80\x04K\x02\x85."}
    table = pa.table([[[1, 2]]], pa.schema([pa.field("t", pa.large_list(pa.int64()), metadata=metadata)]))

    with pytest.raises(DataError, match="never unpickled"):
        preprocess(source=raw("a.parquet", parquet(table)))


@pytest.mark.parametrize("batch_format", ["pandas", "numpy"])
def test_a_map_column_is_split_stored_and_transformed(preprocess, raw, batch_format):
    maps = [[("k", 2**60 + 1), ("j", None)], None, []]
    for name, rows in (("a", maps), ("b", [None])):
        raw(f"{name}.parquet", parquet({"m": pa.array(rows, pa.map_(pa.string(), pa.int64()))}))

    stored = preprocess.open(preprocess(source=raw.prefix, splits={"train": 1})).to_arrow()
    found = preprocess.open(preprocess(source=raw.prefix, transform="f:look_up", batch_format=batch_format)).to_arrow()

    assert stored["m"].to_pylist() == [*maps, None]
    assert found["k"].to_pylist() == [2**60 + 1, None, None, None]
    passed = preprocess.open(preprocess(source=raw.prefix, transform="f:same", batch_format=batch_format)).to_arrow()
    assert [row and [tuple(pair.values()) for pair in row] for row in passed["m"].to_pylist()] == [*maps, None]


def test_an_empty_json_object_stays_one_in_the_cache(preprocess, raw):
    records = [{"m": {}, "in": [{"a": {}}]}, {"m": None, "in": None}]
    raw("a.jsonl", "\n".join(map(json.dumps, records)).encode())
    assert preprocess.open(preprocess(source=raw.prefix)).to_arrow().to_pylist() == records

    raw("b.jsonl", b'{"m": {"k": 1}}')
    assert preprocess.open(preprocess(source=raw.prefix)).to_arrow()["m"].to_pylist() == [{"k": None}, None, {"k": 1}]
