"""Within a dataset, the transform and the fit see a column in one type, whichever file a row is from."""

import shutil

import pandas as pd
import pytest

from airflow_provider_rayxla.errors import DataError
from airflow_provider_rayxla.store.datasets import parts
from tests.support.data import points, write_files

pytestmark = pytest.mark.directory_store

CODE = """
import numpy as np
def seen(batch, state=None):
    values = batch["v"]
    return {"type": [str(values.dtype)] * len(values), "text": [str(value) for value in values]}
def fit(rows):
    return sorted(map(repr, rows.to_pandas().v))
def same(batch):
    return batch
"""
HALVES = {"train": 0.5, "test": 0.5}
BIG = 2**60 + 1


@pytest.fixture(autouse=True)
def code(tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "_SMALLEST_BUILD", 1)
    write_files(tmp_path / "code", {"t.py": CODE})


@pytest.fixture
def file(raw):
    return lambda name, *values: raw(f"{name}.csv", "".join(f"{v},k\n" for v in ("v", *values)).encode())


@pytest.mark.parametrize(
    ("one", "other", "text"),
    [
        ("10115", "01234", ["10115", "01234"]),
        ("1.50", "A1", ["1.50", "A1"]),
        ("31.01.2024", "soon", ["31.01.2024", "soon"]),
        ("7", "0.5", ["7.0", "0.5"]),
        ("7", "", ["7.0", "nan"]),
        (str(BIG), "", [str(BIG), "<NA>"]),
        (str(BIG), "0.5", [str(BIG), "0.5"]),
        ("true", "", ["True", "None"]),
    ],
)
def test_a_later_file_that_widens_a_type_widens_it_for_all_until_it_leaves(preprocess, file, one, other, text):
    first, second = file("a", one), file("b", other)
    alone = preprocess(source=first, transform="t:seen")

    both = preprocess(source=[first, second], transform="t:seen")

    rows = preprocess.frame(both)
    assert (rows.text.tolist(), rows.type.nunique(), both["files_reused"]) == (text, 1, 0)
    assert preprocess(source=[first, second, file("c", one)], transform="t:seen")["files_reused"] == 2
    again = preprocess(source={"train": first, "val": file("d", one)}, transform="t:seen")
    assert preprocess.frame(again).equals(preprocess.frame(alone)) and again["files_reused"] == 1


@pytest.mark.parametrize("batch_format", ["pandas", "numpy", "pyarrow"])
def test_long_ids_with_a_null_pass_through_a_transform_whole(preprocess, raw, batch_format):
    source = raw(
        "a.jsonl", f'{{"id": {BIG}, "user": {{"id": {BIG}}}}}\n{{"id": null, "user": {{"id": null}}}}'.encode()
    )

    result = preprocess(source=source, transform="t:same", batch_format=batch_format)

    assert preprocess.open(result).to_arrow().to_pydict() == {"id": [BIG, None], "user": [{"id": BIG}, {"id": None}]}


def test_the_fit_runs_again_when_another_split_changes_the_types_of_its_rows(preprocess, file):
    def state(val):
        return preprocess.open(
            preprocess(source={"train": file("t", 1), "val": val}, fit="t:fit", transform="t:seen")
        ).state

    assert [state(file("a", 2)), state(file("b", "02")), state(file("c", 3))] == [["1"], ["'1'"], ["1"]]


def test_a_reused_state_keeps_the_types_that_it_was_fitted_on(preprocess, file):
    def seen(fitted_on, *values, **options):
        fitted = preprocess(source=file("old", *fitted_on), fit="t:fit", transform="t:seen")
        result = preprocess(source=file("new", *values), state_from=fitted, transform="t:seen", **options)
        return preprocess.frame(result).text.tolist()

    assert seen(["01234"], "1.50") == ["1.50"]
    assert seen([7, ""], 7) == ["7.0"]
    assert seen([7], 7, "") == ["7", "<NA>"]
    assert seen([7], "07", read_options={"column_types": {"v": "string"}}) == ["07"]
    with pytest.raises(DataError, match="'v' is text now, but was int64"):
        seen([7], "07")


def test_a_row_keeps_its_split_when_another_file_makes_its_column_text(preprocess, file):
    numbers = file("a", *(f"{n}.50" for n in range(50)))
    before = preprocess.frame(preprocess(source=numbers, splits=HALVES), "test").v

    after = preprocess.frame(preprocess(source=[numbers, file("b", "none")], splits=HALVES), "test").v

    assert [f"{value:.2f}" for value in before] == [text for text in after if text != "none"]


def test_rows_that_daily_snapshots_repeat_are_in_one_split(preprocess, raw):
    for day in ("2026-01-01", "2026-01-02", "2026-01-03"):
        raw(f"dt={day}/part.csv", points(100))

    result = preprocess(source=raw.prefix, splits=HALVES)

    train, test = (preprocess.frame(result, split) for split in HALVES)
    assert not set(train.id) & set(test.id) and set(test.groupby("id").dt.nunique()) == {3}
    by_day = preprocess(source=raw.prefix, splits=HALVES, split_hash_by=["dt", "id"])
    assert set(preprocess.frame(by_day).id) & set(preprocess.frame(by_day, "test").id)


def test_a_files_own_column_counts_in_the_split_hash_even_if_a_folder_has_its_name(preprocess, raw):
    inside, outside = (raw(f"{folder}/part.csv", points(100)) for folder in ("id=1", "plain"))

    one, other = (preprocess.frame(preprocess(source=source, splits=HALVES)).id for source in (inside, outside))

    assert one.tolist() == other.tolist()


@pytest.mark.parametrize("format", ["csv", "bytes"])
@pytest.mark.parametrize("relative", [True, False])
def test_the_same_local_files_under_another_absolute_path_are_a_hit(preprocess, tmp_path, format, relative):
    write_files(tmp_path / "a1", {f"data/{n % 2}/{n}.csv": f"v\n{n}\n" for n in range(20)})
    shutil.copytree(tmp_path / "a1", tmp_path / "b2")

    def run(commit, **options):
        preprocess.folder = tmp_path / commit if relative else tmp_path / "code"
        source = "data" if relative else str(tmp_path / commit / "data/*/*.csv")
        return preprocess(source=source, format=format, splits=HALVES, **options)

    first, second = run("a1"), run("b2")
    write_files(tmp_path / "b2", {"data/0/new.csv": "v\n99\n"})

    assert (second["cache"], second["dataset_uri"]) == ("hit", first["dataset_uri"])
    assert run("b2")["files_reused"] == 20 and "1 new" in preprocess.log and "removed" not in preprocess.log
    (tmp_path / "b2/data/0/new.csv").unlink()
    anew = preprocess.frame(run("b2", refresh=True), "test")
    assert anew.iloc[:, -1].tolist() == preprocess.frame(first, "test").iloc[:, -1].tolist()


def test_a_local_file_that_moves_to_a_folder_which_its_rows_show_is_read_again(preprocess, tmp_path):
    write_files(
        tmp_path / "x", {"cats/train/1.png": "1", "dogs/train/2.png": "2", "day=1/a.csv": "v\n1", "copy/a.csv": "v\n1"}
    )
    preprocess.folder = tmp_path / "code"
    images = {"source": [str(tmp_path / f"x/{kind}/train") for kind in ("cats", "dogs")], "format": "bytes"}
    preprocess(**images, missing_ok=True)
    preprocess(source=str(tmp_path / "x/day=*"))
    (tmp_path / "x/cats/train/1.png").rename(tmp_path / "x/dogs/train/1.png")
    (tmp_path / "x/day=1").rename(tmp_path / "x/day=2")

    assert all("/dogs/" in path for path in preprocess.frame(preprocess(**images, missing_ok=True)).path)
    assert preprocess.frame(preprocess(source=str(tmp_path / "x/day=*"))).day.tolist() == [2]
    twice = preprocess(
        source=[str(tmp_path / f"x/{folder}") for folder in ("day=2", "copy")], read_options={"columns": ["v"]}
    )
    assert twice["rows_by_split"] == {"train": 2}


@pytest.mark.parametrize(
    ("one", "other", "kind", "text"),
    [
        ([True], [0], "int64", ["1", "0"]),
        ([pd.Timestamp("2024-01-01", tz="UTC")], [pd.Timestamp("2024-01-01", tz="Europe/Berlin")], "datetime64", None),
        ([{"a": 1}], [{"a": "x"}], "str", ['{"a": 1}', '{"a": "x"}']),
        ([[BIG, None]], [[1]], "object", [f"[{BIG} None]", "[1]"]),
    ],
    ids=["flags and numbers", "two zones", "unlike structs", "long ids in lists"],
)
def test_parquet_files_of_unlike_types_give_one(preprocess, raw, one, other, kind, text):
    files = [raw(f"{number}.parquet", pd.DataFrame({"v": v}).to_parquet()) for number, v in enumerate((one, other))]

    seen = preprocess.frame(preprocess(source=files, transform="t:seen"))

    assert seen.type[0] == seen.type[1] and seen.type[0].startswith(kind)
    assert seen.text.tolist() == (text or ["2024-01-01 00:00:00+00:00", "2023-12-31 23:00:00+00:00"])


@pytest.mark.parametrize("value", ["{}.25", "2024-01-{:02}", "2024-01-{:02}T10:00:00Z", "true", "NA"])
def test_a_stray_word_in_one_snapshot_moves_no_repeated_row(preprocess, raw, value):
    rows = "id,v\n0,\n" + "".join(f"{n},{value.format(n)}\n" for n in range(1, 29))
    raw("dt=1/a.csv", rows.encode())
    raw("dt=2/a.csv", f"{rows}98,2024-02-31\n99,unknown\n".encode())

    result = preprocess(source=raw.prefix, splits=HALVES)

    train, test = (set(preprocess.frame(result, split).id) for split in HALVES)
    assert train and test and not train & test
