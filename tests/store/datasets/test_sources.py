import gzip

import pandas as pd
import pytest

from airflow_provider_rayxla.errors import ConfigurationError, DataError, SourceError
from airflow_provider_rayxla.store.backends.storage import Storage, in_parallel
from airflow_provider_rayxla.store.datasets.sources import list_sources
from airflow_provider_rayxla.store.root import Store
from tests.support import data
from tests.support.data import points, write_files

ODD = "d/it's a+b%20c#?é [1].csv"
NAMES = ["a.csv", "b.tsv", "d/1.csv", "d/2.csv", ODD, "d/e/3.csv", "d2/4.csv", "p/_day=1/5.csv"]
MARKERS = ["_SUCCESS", "d/_SUCCESS", "d/.1.csv.crc", "d/_temporary/0.csv", "d_$folder$", "d/"]


@pytest.fixture(scope="module")
def listed(s3):
    prefix = data.raw_prefix()
    for name in (*NAMES, *MARKERS):
        data.put(s3, f"{prefix}/{name}", b"" if name.endswith("/") else b"x")

    def names(*patterns, missing_ok=False):
        store = Store(Storage(s3.client), "s3://mlops/unused")
        files = list_sources(store, [f"{prefix}/{pattern}" for pattern in patterns], None, missing_ok=missing_ok)
        return [file.name.removeprefix(f"{prefix}/") for file in files]

    return names


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        ([""], NAMES),
        (["d"], ["d/1.csv", "d/2.csv", "d/e/3.csv", ODD]),
        (["*.csv"], ["a.csv"]),
        (["d/[!2].csv"], ["d/1.csv"]),
        (["d?/*"], ["d2/4.csv"]),
        (["**/[3a].csv"], ["a.csv", "d/e/3.csv"]),
        (["p/_day=*/"], ["p/_day=1/5.csv"]),
        ([ODD], [ODD]),
        (["b.tsv", "a.csv", "*.csv"], ["b.tsv", "a.csv"]),
    ],
)
def test_objects_prefixes_globs_and_lists_without_markers(listed, patterns, expected):
    assert listed(*patterns) == (expected if len(patterns) > 1 else sorted(expected))


def test_an_entry_that_matches_nothing_is_named_unless_missing_ok(listed):
    with pytest.raises(SourceError, match=r"/\*.parquet matches no file"):
        listed("a.csv", "*.parquet")

    assert listed("a.csv", "*.parquet", missing_ok=True) == ["a.csv"]


def test_more_than_a_thousand_files_with_odd_names_as_bytes(preprocess, raw, s3):
    storage = Storage(s3.client)
    names = [f"{raw.prefix}/cat/{index:04} +é%.png" for index in range(1010)]
    in_parallel(lambda name: storage.write(name, name.encode()), names)

    result = preprocess(source=raw.prefix, format="bytes")

    frame = preprocess.frame(result)
    assert frame.path.tolist() == names and frame.bytes.tolist() == [name.encode() for name in names]
    assert len(preprocess.open(result).files()) == 2


def test_a_path_on_the_worker_is_uploaded_and_known_by_its_content(preprocess, tmp_path):
    write_files(tmp_path, {"in/day=7/a.csv.gz": gzip.compress(b"x,y\n1,2\n")})
    run = preprocess.submit(source="in/**/*.gz")
    (tmp_path / "in").rename(tmp_path / "unseen")

    assert preprocess.frame(run())[["x", "y"]].values.tolist() == [[1, 2]]
    (tmp_path / "unseen").rename(tmp_path / "in")
    (tmp_path / "in/day=7/a.csv.gz").touch()
    assert preprocess(source="in/**/*.gz")["cache"] == "hit"


@pytest.mark.parametrize("form", [lambda frame: frame, lambda frame: frame.to_dict("records")])
def test_a_dataframe_or_records_from_upstream_are_uploaded(preprocess, form):
    pd.testing.assert_frame_equal(preprocess.frame(preprocess(source=form(points(5)))), points(5))

    assert [preprocess(source=form(points(rows)))["cache"] for rows in (5, 6)] == ["hit", "miss"]


def test_hive_columns_come_from_the_full_path(preprocess, raw):
    source = raw("country=se/year=2026/part-0.parquet", points(2))

    assert preprocess.frame(preprocess(source=source))[["country", "year"]].values.tolist() == [["se", 2026]] * 2


def test_an_empty_training_split_names_the_pattern(preprocess, raw):
    with pytest.raises(SourceError, match="train-"):
        preprocess(source={"train": f"{raw.prefix}/train-*", "val": raw("v.csv", points(2))}, missing_ok=True)
    with pytest.raises(DataError, match=r"training split has no rows.*empty.csv"):
        preprocess(source=raw("empty.csv", b"a,b\n"))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"source": "abfs://bucket/a"}, "must be s3://"),
        ({"store": "https://host/a"}, "must be s3://"),
        ({"source": 3}, "source is 3"),
        ({"splits": {"train": 0.5, "val": 0.3}}, "add up to 0.8"),
        ({"splits": {"train": 0.5, "val": 0.5}, "split_hash_by": "idd"}, "Did you mean 'id'"),
        ({"source": {"train": "*.csv", "val": "a.csv"}}, "in both 'train' and 'val'"),
        ({"format": "xlsx"}, "one of parquet"),
    ],
)
def test_bad_arguments_are_refused(preprocess, tmp_path, arguments, words):
    points(3).to_csv(tmp_path / "a.csv")

    with pytest.raises(ConfigurationError, match=words):
        preprocess(**{"source": "a.csv", **arguments})
