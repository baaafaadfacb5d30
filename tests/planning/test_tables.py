import gzip
import json
import sys
import uuid
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from functools import partial

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat
from pyiceberg.typedef import Record as Partition
from pyiceberg.types import DoubleType

from airflow_provider_rayxla.errors import ConfigurationError, DataError, SourceError
from airflow_provider_rayxla.protocol.task import Record
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.store.datasets.dataset import Dataset
from tests.support.planning import plan_of
from tests.support.predicting import Models
from tests.support.tables import Delta, Iceberg

FIRST = date(2026, 1, 1)


def day(number, count=10):
    ids = range(100 * number, 100 * number + count)
    return pa.table(
        {
            "id": ids,
            "day": [FIRST + timedelta(number)] * count,
            "shop": [(None, "a b/%2F", "it's")[id % 3] for id in ids],
            "price": [(None, float("nan"), 0.1, 2.5)[id % 4] for id in ids],
            "at": [datetime(2026, 1, 1 + number, id % 24, tzinfo=UTC) for id in ids],
            "cost": pa.array([Decimal(id) / 4 for id in ids], pa.decimal128(9, 2)),
            "basket": [None if id % 5 == 0 else [{"item": id, "sizes": [1, None]}, None] for id in ids],
            "tags": pa.array([[("k", id)] if id % 2 else None for id in ids], pa.map_(pa.string(), pa.int64())),
        }
    )


@pytest.fixture(params=["delta", "iceberg"])
def make(request, s3, tmp_path):
    mapped = {"delta.columnMapping.mode": "name"}
    kinds = {"delta": partial(Delta, s3), "mapped": partial(Delta, s3, **mapped)}
    kinds["vectors"] = partial(Delta, s3, **{"delta.enableDeletionVectors": "true"})
    return {**kinds, "iceberg": partial(Iceberg, s3, folder=tmp_path)}[request.param]


def with_options(table, **options):
    return {**table.arguments, "read_options": {**table.arguments.get("read_options", {}), **options}}


def listed(rows):
    return [repr(row) for row in sorted(rows.to_pylist(), key=lambda row: row["id"])]


@pytest.fixture
def read(preprocess):
    """The result, once its rows are found to be the library's own."""

    def run(table, expected=None, **options):
        result = preprocess(**with_options(table, **options))
        assert listed(preprocess.open(result).to_arrow()) == listed(table.rows() if expected is None else expected)
        return result

    return run


def test_rows_that_were_deleted_or_compacted_count_once_or_not_at_all(s3, read):
    table = Delta(s3, pa.table({"id": range(500)}))
    table.append(pa.table({"id": range(500, 1000)}))
    table.delete("id < 23")
    table.table.optimize.compact()

    assert read(table)["rows_by_split"] == {"train": 977}


@pytest.mark.parametrize("make", ["delta", "mapped", "iceberg"], indirect=True)
@pytest.mark.parametrize("by", [["day"], ["shop", "at"], ["cost"]])
def test_partition_columns_and_nested_ones_are_the_librarys(make, read, by):
    table = make(day(0, 4), by)
    table.delete("id = 1")

    assert read(table)["rows_by_split"] == {"train": 3}


def with_hive_file(table, value, folder):
    """Add a file that lacks the partition column `x`, as the files of a table that came from Hive do."""
    table.table.update_spec().add_identity("x").commit()
    stored = pa.schema([pa.field("id", pa.int64(), metadata={"PARQUET:field_id": "1"})])
    pq.write_table(pa.table({"id": [1]}, stored), sink := pa.BufferOutputStream())
    table.storage.write(uri := f"{table.root}/data/{folder}/a.parquet", content := sink.getvalue().to_pybytes())
    facts = {"record_count": 1, "file_size_in_bytes": len(content), "partition": Partition(value)}
    file = DataFile.from_args(content=DataFileContent.DATA, file_path=uri, file_format=FileFormat.PARQUET, **facts)
    file.spec_id = table.table.spec().spec_id
    with table.table.transaction() as change, change.update_snapshot().fast_append() as snapshot:
        snapshot.append_data_file(file)


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (pa.binary(2), b"\xff\0"),
        (pa.binary(), b"\xff\0"),
        (pa.binary(), b""),
        (pa.uuid(), uuid.UUID(int=2**127 + 5).bytes),
        (pa.time64("us"), 3_723_456_789),
        (pa.timestamp("us"), -1),
        (pa.timestamp("us", "UTC"), 1_700_000_000_123_456),
        (pa.date32(), 19_000),
        (pa.decimal128(20, 10), Decimal("0.0000000007")),
        (pa.float32(), 0.1),
        (pa.float64(), 0.1),
        (pa.int64(), 2**62 + 1),
        (pa.bool_(), False),
        (pa.string(), "unknown"),
    ],
)
def test_a_file_that_lacks_its_iceberg_partition_column_gets_the_exact_value(s3, tmp_path, preprocess, kind, value):
    table = Iceberg(s3, pa.table({"id": [0], "x": pa.array([None], kind)}), folder=tmp_path)
    with_hive_file(table, value, "x=0.1")

    found = preprocess.open(preprocess(**table.arguments)).to_arrow().sort_by("id")["x"]

    assert found.to_pylist() == pa.array([None, value], getattr(kind, "storage_type", kind)).to_pylist()


def test_an_iceberg_partition_value_that_only_the_library_knows_rounded_is_refused(s3, tmp_path, preprocess):
    table = Iceberg(s3, pa.table({"id": [0], "x": [1.0]}), folder=tmp_path)
    with_hive_file(table, 0.1, "elsewhere")

    with pytest.raises(DataError, match="lacks the partition column 'x'"):
        preprocess(**table.arguments)


def ids_that_pass(preprocess, table, condition):
    return sorted(preprocess.open(preprocess(**with_options(table, filter=condition))).to_arrow()["id"].to_pylist())


def test_a_delta_tables_binary_and_empty_partition_values(s3, preprocess):
    table = Delta(s3, pa.table({"id": [0, 1], "b": [b"\xff\0", b"ab"], "s": ["", "x"]}), ["b", "s"])

    rows = preprocess.open(preprocess(**table.arguments)).to_arrow().sort_by("id")

    assert rows.to_pydict() == {"id": [0, 1], "b": [b"\xff\0", b"ab"], "s": [None, "x"]}
    assert ids_that_pass(preprocess, table, "s is null") == [0]
    assert ids_that_pass(preprocess, table, "s != 'y'") == ids_that_pass(preprocess, table, "b = 'ab'") == [1]


def test_a_uuid_is_written_as_text_in_a_filter(s3, tmp_path, preprocess):
    keys = [uuid.UUID(int=2**127 + number) for number in range(3)]
    rows = pa.table({"id": [0, 1, 2], "key": pa.array([key.bytes for key in keys], pa.uuid())})
    table = Iceberg(s3, rows, folder=tmp_path)

    assert ids_that_pass(preprocess, table, f"key = '{keys[1]}'") == [1]
    assert ids_that_pass(preprocess, table, f"key not in ('{keys[1]}', '{keys[0]}')") == [2]


NEARLY_ONE = Decimal("1.000000000000000001")


@pytest.mark.parametrize(
    ("values", "logged", "widened", "condition"),
    [
        (pa.array([3.4], pa.float32()), 3.4, "double", "x > 3.4"),
        (pa.array([3.4], pa.float32()), 3.4, "double", "x != 3.4"),
        (pa.array([0.7], pa.float32()), 0.7, "double", "x < 0.7 or id = 5"),
        (pa.array([7], pa.int32()), 7, "double", "x > 6.5"),
        (pa.array([7], pa.int32()), 7, "decimal(12,2)", "x > 6.99"),
        (pa.array([NEARLY_ONE], pa.decimal128(38, 18)), 1.0, None, "x > 1"),
        (pa.array([NEARLY_ONE], pa.decimal128(38, 18)), 1.0, None, f"x = {NEARLY_ONE}"),
        (pa.array([Decimal("7e-10")], pa.decimal128(15, 10)), 7e-10, None, "x = 0.0000000007"),
        (pa.array(["a" * 40]), "a" * 32, None, f"x > '{'a' * 35}'"),
        (
            pa.array([1999], pa.timestamp("us", "UTC")),
            "1970-01-01T00:00:00.001Z",
            None,
            "x > '1970-01-01 00:00:00.0015'",
        ),
    ],
)
def test_rounded_statistics_of_a_delta_file_lose_no_row(s3, preprocess, values, logged, widened, condition):
    table = Delta(s3, pa.table({"id": [0], "x": values}))
    added, metadata = table.actions("add")[0], table.actions("metaData")[0]
    statistics = {"numRecords": 1, "minValues": {"x": logged}, "maxValues": {"x": logged}, "nullCount": {"x": 0}}
    table.commit({"add": {**added, "stats": json.dumps(statistics)}})
    if widened:
        schema = json.loads(metadata["schemaString"])
        schema["fields"][1]["type"] = widened
        features = {"readerFeatures": ["typeWidening"], "writerFeatures": ["typeWidening"]}
        table.commit(
            {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **features}},
            {"metaData": {**metadata, "schemaString": json.dumps(schema)}},
        )

    assert ids_that_pass(preprocess, table, condition) == [0]


@pytest.mark.parametrize("by", [None, ["x"]])
def test_floats_and_doubles_of_an_iceberg_table_lose_no_row(s3, tmp_path, preprocess, by):
    table = Iceberg(s3, pa.table({"id": [0], "x": pa.array([3.4], pa.float32())}), by, folder=tmp_path)
    table.table.update_schema().update_column("x", DoubleType()).commit()
    table.append(pa.table({"id": [1], "x": [3.4]}))

    assert [ids_that_pass(preprocess, table, f"x {sign} 3.4") for sign in (">", "=", "<=")] == [[0], [1], [1]]


def test_a_filter_compares_times_of_day(s3, tmp_path, preprocess):
    table = Iceberg(s3, pa.table({"id": [0, 1], "x": [time(9), time(17)]}), folder=tmp_path)

    assert ids_that_pass(preprocess, table, "x > '12:00'") == [1]


@pytest.mark.parametrize(
    ("values", "limit"),
    [([FIRST, date(2026, 2, 2)], "2026-02-01"), ([time(9), time(17, 0, 0, 5)], "12:00"), ([b"\0a", b"\xff"], "b")],
)
def test_a_null_partition_of_an_iceberg_table_meets_no_comparison(s3, tmp_path, preprocess, read, values, limit):
    table = Iceberg(s3, rows := pa.table({"id": range(3), "x": [*values, None]}), ["x"], folder=tmp_path)

    read(table, rows)
    assert [ids_that_pass(preprocess, table, f"x {sign} '{limit}'") for sign in (">=", "<")] == [[1], [0]]


def test_an_append_processes_its_own_files_and_no_change_is_a_hit(make, read, preprocess):
    table = make(day(0), ["day"])
    table.append(day(1))
    first, versions = read(table), [table.version]
    assert read(table) == {**first, "cache": "hit", "job": False, "files_processed": 0, "files_reused": 2}

    table.append(day(2))
    second = read(table)

    assert (second["files_processed"], second["files_reused"], second["source_version"]) == (1, 2, table.version)
    assert preprocess.open(second).source_version == table.version != first["source_version"] == versions[0]
    earlier = read(table, preprocess.open(first).to_arrow(), version=str(versions[0]))
    assert (earlier["dataset_uri"], earlier["job"]) == (first["dataset_uri"], False)


def test_a_retry_reads_the_version_of_the_first_try(make, preprocess):
    table, record = make(day(0)), Record(0)
    operator, _ = preprocess.plan(**table.arguments)
    plan = partial(plan_of, operator, operator.read_environment(preprocess.folder, None, {}))
    first = plan(record)

    table.append(day(1))

    assert plan(record).identity == first.identity != plan(Record(0)).identity


@pytest.mark.parametrize("make", ["mapped", "iceberg"], indirect=True)
def test_columns_keep_their_values_when_their_names_are_swapped(make, read):
    table = make(day(0))
    read(table)
    for old, new in (("price", "was_price"), ("cost", "price"), ("item", "article")):
        table.rename(old, new)

    read(table)

    assert Decimal("0.25") in table.rows()["price"].to_pylist()


def test_an_added_column_is_null_in_old_files_and_no_miss_unless_it_is_read(make, read, preprocess):
    table = make(day(0))
    preprocess(**with_options(table, columns=["id"]))

    table.add_columns(day(1).append_column("new", [[7] * 10]))

    read(table)
    assert preprocess(**with_options(table, columns=["id"]))["files_processed"] == 1


def test_a_column_that_was_dropped_and_added_again_is_empty(s3, tmp_path, read):
    table = Iceberg(s3, day(0), folder=tmp_path)
    table.table.update_schema().delete_column("price").commit()
    table.table.update_schema().union_by_name(day(0).schema).commit()

    read(table)

    assert table.rows()["price"].null_count == 10


def test_files_from_hive_are_read_by_the_tables_name_mapping(s3, tmp_path, read):
    table = Iceberg(s3, day(0).select(["id", "shop"]), folder=tmp_path)
    pq.write_table(day(1).select(["id", "shop"]), sink := pa.BufferOutputStream())
    table.storage.write(uri := f"{table.root}-hive/a.parquet", sink.getvalue().to_pybytes())
    table.table.add_files([uri])
    table.rename("shop", "store")

    assert read(table)["rows_by_split"] == {"train": 20}


@pytest.mark.parametrize("make", ["vectors", "iceberg"], indirect=True)
def test_row_level_deletes_are_applied_and_cost_only_their_file(make, read, monkeypatch):
    monkeypatch.setattr("airflow_provider_rayxla.data.readers.source.BLOCK_BYTES", 500)
    table = make(day(0), ["day"])
    table.append(day(1, 20))
    read(table)

    table.delete_positions([0, 7, 19])
    result = read(table)

    assert (result["rows_by_split"], result["files_processed"], read(table)["job"]) == ({"train": 27}, 1, False)


def test_equality_deletes_and_unknown_features_are_refused_by_name(s3, tmp_path, preprocess):
    iceberg, delta = Iceberg(s3, day(0), folder=tmp_path), Delta(s3, day(0))
    iceberg.delete_positions([0], DataFileContent.EQUALITY_DELETES)
    features = {"readerFeatures": ["teleporting"], "writerFeatures": ["teleporting"]}
    delta.commit({"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **features}})

    for table, name in ((iceberg, "equality deletes"), (delta, "teleporting")):
        with pytest.raises(DataError, match=name):
            preprocess(**table.arguments)


FILTERS = [
    "day >= '2026-01-02'",
    "id between 5 and 104 AND shop IS NOT NULL",
    "not (shop = 'it''s' or \"id\" in (1, 4))",
    "shop not in ('x') and `at` < TIMESTAMP '2026-01-02 06:00:00+00:00'",
    "shop <> 'a b/%2F' or cost = 0.25 or shop is null",
    "price < 1",
]


def test_a_filter_gives_the_rows_that_sql_does(make, preprocess):
    table = make(day(0), ["day"])
    table.append(day(1))
    rows = table.rows().select(["id", "day", "shop", "price", "at", "cost"])

    for condition in FILTERS:
        result = preprocess(**with_options(table, filter=condition, columns=["id"]))
        expected = duckdb.from_arrow(rows).filter(condition.replace("`", '"').replace("TIMESTAMP", "TIMESTAMPTZ"))
        found = preprocess.open(result).to_arrow().sort_by("id").to_pydict()
        assert found == {"id": sorted(id for (id,) in expected.select("id").fetchall())}, condition


def test_a_moving_filter_reads_no_file_that_it_leaves_out_and_none_twice(make, preprocess):
    table = make(day(0), ["day"])
    for number in (1, 2):
        table.append(day(number))
    table.storage.delete([entry.uri for entry in table.storage.list(f"{table.root}/") if "day=2026-01-01" in entry.uri])
    assert preprocess(**with_options(table, filter="day > '2026-01-01'"))["files_processed"] == 2

    table.append(day(3))
    result = preprocess(**with_options(table, filter=[("day", ">", FIRST + timedelta(1)), ("id", ">=", 200)]))

    assert (result["files_processed"], result["files_reused"], result["rows_by_split"]) == (1, 1, {"train": 20})
    with pytest.raises(SourceError, match="vacuum"):
        preprocess(**table.arguments)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"filter": "dai = '2026-01-01'"}, "Did you mean 'day'"),
        ({"filter": "day = 'soon'"}, "which is date32"),
        ({"filter": "day >= '2026-01-01 12:00'"}, "time of day"),
        ({"filter": "shop = 7"}, "in quotes"),
        ({"filter": "id = 1.5"}, "which is int64"),
        ({"filter": "year(day) = 2026"}, "where a comparison should be"),
        ({"filter": "id = 1 id = 2"}, "where its end should be"),
        ({"filter": [("id", "like", 1)]}, "cannot test"),
        ({"columns": ["prize"]}, "Did you mean 'price'"),
        ({"version": 9}, "The latest is 0"),
    ],
)
def test_a_mistake_in_the_options_needs_no_job(s3, tmp_path, preprocess, options, message):
    with pytest.raises(ConfigurationError, match=message):
        preprocess.plan(**with_options(Delta(s3, day(0), root=str(tmp_path / "table")), **options))


def test_a_local_table_is_read_from_its_last_checkpoint(s3, tmp_path, read):
    table = Delta(s3, day(0), ["shop"], root=str(tmp_path / "my table"))
    table.append(day(1))
    table.table.create_checkpoint()
    table.delete("id = 3")
    (tmp_path / "my table" / "_delta_log" / f"{0:020}.json").unlink()

    assert read(table)["source_version"] == 2


def test_an_iceberg_table_without_a_catalog_is_named_by_its_metadata_file_or_its_hint(s3, tmp_path, read):
    table = Iceberg(s3, day(0), folder=tmp_path)
    table.arguments = {"source": table.root}
    with pytest.raises(ConfigurationError, match=r"Only its catalog .* \.metadata\.json"):
        read(table)

    table.storage.write(f"{table.root}/metadata/v3.metadata.json", table.storage.read(table.table.metadata_location))
    table.storage.write(f"{table.root}/metadata/version-hint.text", b"3\n")
    read(table)
    for version, name in ((4, "v4.gz.metadata.json"), (5, "v5.metadata.json.gz")):
        packed = gzip.compress(table.storage.read(table.table.metadata_location))
        table.storage.write(f"{table.root}/metadata/{name}", packed)
        table.storage.write(f"{table.root}/metadata/version-hint.text", b"%d" % version)
        read(table)
        table.storage.write(f"{table.root}/metadata/version-hint.text", name.encode())
        read(table)
    table.storage.write(f"{table.root}/metadata/{name}", packed[:-20])
    with pytest.raises(DataError, match="cannot be read: Compressed file ended"):
        read(table)
    table.arguments = {"source": table.table.metadata_location}
    assert read(table)["job"] is False


@pytest.mark.parametrize("source", ["{}/*/*.parquet", "{}/**/*.parquet", "{}/{folder}", "{above}"])
def test_a_tables_files_are_not_read_as_loose_ones(make, preprocess, source):
    table = make(day(0), ["day"])
    folder = "day=2026-01-01/" if isinstance(table, Delta) else "data/day=2026-01-01"
    pattern = source.format(table.root, folder=folder, above=table.root.rpartition("/")[0])

    with pytest.raises(ConfigurationError, match=f"Pass source='{table.root}'"):
        preprocess(source=pattern.replace("/*/", "/*/" if isinstance(table, Delta) else "/data/*/"))


@pytest.mark.parametrize(("log", "name"), [(".hoodie/hoodie.properties", "Hudi"), ("snapshot/snapshot-1", "Paimon")])
@pytest.mark.parametrize("below", ["", "/2026/01", "/2026/*/*.parquet"])
def test_another_table_format_is_refused(raw, preprocess, log, name, below):
    raw(log, b"x")
    raw("2026/01/a.parquet", day(0).select(["id"]).to_pandas())

    with pytest.raises(ConfigurationError, match=f"{name} table {raw.prefix}"):
        preprocess(source=raw.prefix + below)


def test_a_folder_of_notes_named_metadata_makes_no_table(raw, preprocess):
    raw("metadata/a.metadata.json", b"{}")
    raw("rows/a.parquet", day(0).select(["id"]).to_pandas())

    assert preprocess(source=f"{raw.prefix}/rows/")["rows_by_split"] == {"train": 10}


def test_table_options_without_a_table_and_a_missing_library_are_named(s3, raw, preprocess, monkeypatch):
    with pytest.raises(ConfigurationError, match="source is no table"):
        preprocess(source=raw("a.csv", b"a\n1"), read_options={"filter": "a = 2"})
    with pytest.raises(SourceError, match="no _delta_log"):
        preprocess(source=raw.prefix, format="delta")
    monkeypatch.setitem(sys.modules, "deltalake", None)
    monkeypatch.delitem(sys.modules, "airflow_provider_rayxla.data.sources.tables.delta")
    with pytest.raises(ConfigurationError, match=r"rayxla\[delta\]"):
        preprocess(source=raw.prefix, format="delta")


def test_a_catalogs_properties_are_stored_nowhere(s3, tmp_path, store, preprocess):
    table = Iceberg(s3, day(0), folder=tmp_path)
    table.arguments["read_options"]["catalog"]["credential"] = "very-secret"
    preprocess(**table.arguments)

    storage = Storage(s3.client)
    assert not [entry for entry in storage.list(f"{store}/") if b"very-secret" in storage.read(entry.uri)]


def test_a_model_from_a_table_predicts_on_todays_table_and_on_plain_files(s3, raw, preprocess):
    table, models = Delta(s3, day(0).select(["id", "day"]), ["day"]), Models(preprocess)
    checkpoint = models.train(table.root, '{"x": f["id"] * 2}', format="delta", read_options={"filter": "id < 5"})
    table.delete("id < 7")

    assert models.batch(checkpoint, source=table.root)["prediction"].tolist() == [14, 16, 18]
    assert models.batch(checkpoint, source=raw("a.csv", b"id,day\n1,2026-02-01"))["prediction"].tolist() == [2]
    assert Dataset.open(table.storage, checkpoint.record.dataset_uri).rows() == 5
