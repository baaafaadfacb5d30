"""What is reused, and that a dataset is whole whatever happened to the cache."""

import random
from concurrent.futures import ThreadPoolExecutor

import duckdb
import numpy as np
import pandas as pd
import pytest

from airflow_provider_rayxla.cluster.preprocess import shard_writer
from airflow_provider_rayxla.errors import DataError, SourceError, UserCodeError
from airflow_provider_rayxla.protocol.dataset import SourceFile
from airflow_provider_rayxla.store.datasets import parts
from airflow_provider_rayxla.store.datasets.parts import Build, Part, PartFile, plan
from tests.support.data import points, write_files


def day(number, rows=10):
    return points(rows, seed=number, first_id=100 * number)


def counts(result):
    return result["cache"], result["files_processed"], result["files_reused"]


@pytest.fixture
def one_file_a_part(monkeypatch):
    monkeypatch.setattr(parts, "_SMALLEST_BUILD", 1)


def test_added_and_changed_files_are_processed_removed_ones_drop_out_and_the_order_holds(preprocess, raw):
    for number in (1, 2, 3, 5):
        raw(f"{number}.csv", day(number))
    first = preprocess(source=raw.prefix)
    raw("4.csv", day(4))
    raw("2.csv", day(7))
    preprocess.storage.delete([f"{raw.prefix}/1.csv"])

    second = preprocess(source=raw.prefix)

    assert counts(second) == ("partial", 2, 2)
    assert all(words in preprocess.log for words in ("1 new", "1 changed", "1 removed"))
    pd.testing.assert_frame_equal(preprocess.frame(second), pd.concat(map(day, (7, 3, 4, 5)), ignore_index=True))
    pd.testing.assert_frame_equal(preprocess.frame(first), pd.concat(map(day, (1, 2, 3, 5)), ignore_index=True))


def test_a_file_that_moves_from_val_to_train_is_reused(preprocess, raw):
    days = [raw(f"{number}.csv", day(number)) for number in range(4)]
    preprocess(source={"train": days[:2], "val": days[2]})

    result = preprocess(source={"train": days[1:3], "val": days[3]})

    assert counts(result) == ("partial", 1, 2)
    assert preprocess.frame(result).id.tolist() == [*day(1).id, *day(2).id]
    assert preprocess.frame(result, "val").id.tolist() == day(3).id.tolist()


def test_a_subset_of_whole_parts_needs_no_job(preprocess, raw, one_file_a_part):
    days = [raw(f"{number}.csv", day(number)) for number in range(3)]
    preprocess(source=days)

    assert preprocess(source={"train": days[:1], "val": days[2:]})["job"] is False


def test_a_rows_split_never_moves_when_files_come_and_go(preprocess, raw):
    options = {"source": raw.prefix, "splits": {"train": 0.5, "test": 0.5}}
    for number in (1, 2):
        raw(f"{number}.csv", day(number, 50))
    before = set(preprocess.frame(preprocess(**options), "test").id)
    preprocess.storage.delete([f"{raw.prefix}/1.csv"])
    raw("0.csv", day(0, 50))

    after = set(preprocess.frame(preprocess(**options), "test").id)

    assert {row for row in before if row >= 200} == {row for row in after if row >= 200} != set()


def tiny(count):
    return [SourceFile(f"s3://b/{index:05}", f"s3://b/{index:05}", 1000, "etag") for index in range(count)]


def built(planned):
    return [Part([PartFile(f.id, f.name, {}, 0) for f in i.files], {}) if isinstance(i, Build) else i for i in planned]


def test_ten_thousand_tiny_files_do_not_become_ten_thousand_shards():
    assert len(plan(tiny(10_000), [])) == 10


def test_nor_does_one_tiny_file_a_day():
    files, known = tiny(300), []
    for count in range(1, 301):
        planned = plan(files[:count], known)
        assert [f for item in planned if isinstance(item, Build) for f in item.to_process] == [files[count - 1]]
        assert len(planned) <= 66
        known += [part for part in built(planned) if not any(part is other for other in planned)]


@pytest.mark.parametrize("seed", range(20))
def test_any_history_gives_each_file_once_in_order_and_processes_only_unseen_ones(seed):
    chance, known, seen = random.Random(seed), [], set()
    files = [SourceFile(str(index), str(index), chance.choice([10, 300_000, 5_000_000]), "e") for index in range(60)]
    for _ in range(10):
        wanted = [file for file in files if chance.random() < 0.7]
        planned = plan(wanted, known)
        assert [file.name for item in planned for file in item.files] == [file.name for file in wanted]
        assert {f.id for i in planned if isinstance(i, Build) for f in i.to_process} == {f.id for f in wanted} - seen
        known += built(planned)
        seen |= {file.id for file in wanted}


def test_a_huge_file_becomes_many_shards_whose_rows_can_be_copied(preprocess, raw, monkeypatch):
    monkeypatch.setattr(shard_writer, "SHARD_BYTES", 4000)
    files = [raw(f"{number}.csv", points(300, first_id=300 * number)) for number in range(3)]
    assert len(preprocess.open(preprocess(source=files)).files()) > 8

    result = preprocess(source=files[1])

    assert counts(result) == ("partial", 0, 1)
    assert preprocess.frame(result).id.tolist() == list(range(300, 600))


def test_a_writer_that_dies_halfway_leaves_no_hit_and_its_work_is_reused(preprocess, raw, tmp_path, one_file_a_part):
    code = (
        f"import os\ndef f(frame):\n    assert frame.id[0] < 200 or os.path.exists('{tmp_path}/ok')\n    return frame"
    )
    write_files(tmp_path / "code", {"t.py": code})
    options = {"source": [raw(f"{number}.csv", day(number)) for number in range(4)], "transform": "t:f"}
    with pytest.raises(UserCodeError, match=r"AssertionError in the transform of s3://.*/2.csv"):
        preprocess(**options)
    (tmp_path / "ok").touch()

    assert counts(preprocess(**options)) == ("partial", 2, 2)


def test_two_runs_that_build_the_same_key_both_end_with_a_whole_dataset(preprocess, raw, one_file_a_part):
    from tests.support.preprocessing import in_process_tasks

    source = [raw(f"{number}.csv", day(number)) for number in range(6)]
    runs = [preprocess.submit(source=source) for _ in range(2)]

    # Entered first, so that the threads' own patches are undone whatever their order.
    with in_process_tasks(preprocess.plan(source=source)[0].open_store()), ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda run: run(), runs))

    assert results[0]["dataset_uri"] == results[1]["dataset_uri"]
    assert len(preprocess.frame(results[0])) == 60


@pytest.mark.parametrize("damage", ["delete", "truncate"])
def test_a_damaged_shard_is_noticed_and_rebuilt(preprocess, raw, damage, one_file_a_part):
    source = [raw(f"{number}.csv", day(number)) for number in range(2)]
    first = preprocess(source=source)
    shard = preprocess.open(first).files()[1]
    preprocess.storage.delete([shard]) if damage == "delete" else preprocess.storage.write(shard, b"PAR1")

    second = preprocess(source=source)

    assert counts(second) == ("partial", 1, 1)
    assert "missing or damaged" in preprocess.log
    assert second["dataset_uri"] == first["dataset_uri"] and len(preprocess.frame(first)) == 20


def test_a_source_that_changes_during_the_run_is_never_cached_under_its_old_identity(preprocess, raw):
    run = preprocess.submit(source=raw("a.csv", day(1)))
    raw("a.csv", day(2))
    with pytest.raises(SourceError, match=r"a\.csv changed"):
        run()

    result = preprocess(source=raw("a.csv", day(1)))

    assert result["cache"] == "miss" and preprocess.frame(result).id[0] == 100


@pytest.mark.parametrize("apart", [False, True])
def test_columns_that_differ_between_files_get_one_type_that_duckdb_and_pandas_read(
    preprocess, raw, tmp_path, apart, request
):
    if apart:
        request.getfixturevalue("one_file_a_part")
    for name, text in {"1.csv": "a,b,c\n1,,x\n", "2.csv": "c,b,a\ny,2.5,0.5\n", "3.csv": "a,b,c\n,3,z\n"}.items():
        raw(name, text.encode())
    result = preprocess(source=raw.prefix, store=str(tmp_path / "store"))
    files = preprocess.open(result).files()

    assert duckdb.read_parquet(files).fetchall() == [(1, None, "x"), (0.5, 2.5, "y"), (None, 3, "z")]
    assert pd.read_parquet(files).b.tolist()[1:] == [2.5, 3]
    assert preprocess(source=raw.prefix, store=str(tmp_path / "store"))["cache"] == "hit"


def test_a_transform_that_goes_by_position_never_sees_reordered_columns(preprocess, raw, tmp_path):
    write_files(tmp_path / "code", {"t.py": "def f(frame):\n    return {'x': frame.to_numpy()}"})
    raw("1.csv", b"b,a\n1,2\n")
    preprocess(source=raw.prefix, transform="t:f")
    raw("2.csv", b"a,b\n2,1\n")

    assert np.stack(preprocess.frame(preprocess(source=raw.prefix, transform="t:f")).x).tolist() == [[1, 2], [1, 2]]


def test_files_that_cannot_be_one_table_are_named(preprocess, raw):
    with pytest.raises(DataError, match=r"\['b', 'c'\]"):
        preprocess(source=[raw("1.csv", b"a,b\n1,2\n"), raw("2.csv", b"a,c\n1,2\n")])


def test_a_class_is_built_once_and_arrays_keep_their_shape_and_type(preprocess, raw, tmp_path, one_file_a_part):
    code = """
import numpy as np
class Images:
    built = 0
    def __init__(self, side: int):
        self.side = side
        Images.built += 1
    def __call__(self, batch):
        rows = len(batch["id"]) * 2
        return {"image": np.ones((rows, 3, self.side, 2), np.uint8), "built": np.full(rows, self.built)}
"""
    write_files(tmp_path / "code", {"t.py": code})
    source = [raw(f"{number}.csv", day(number)) for number in range(3)]

    result = preprocess(source=source, transform="t:Images", transform_kwargs={"side": "4"}, batch_format="numpy")

    table = preprocess.open(result).to_arrow()
    assert np.array(table["image"].to_pylist()).shape == (60, 3, 4, 2)
    assert "uint8" in str(table["image"].type) and set(table["built"].to_pylist()) == {1}


@pytest.mark.parametrize(("label", "reused"), [("0.5", 0), ("0", 1)])
def test_a_removed_file_leaves_none_of_its_types_or_columns_behind(preprocess, raw, label, reused):
    good, bad = raw("1.jsonl", b'{"label": 1}'), raw("2.jsonl", f'{{"label": {label}, "extra": "x"}}'.encode())
    preprocess(source=[good, bad])

    result = preprocess(source=good)

    assert result["files_reused"] == reused
    assert preprocess.open(result).columns == {"label": {"type": "int64", "tensor": True, "nulls": 0}}
