"""`row_schema`, with real pandera."""

import sys

import pytest

from airflow_provider_rayxla import open_checkpoint
from airflow_provider_rayxla.errors import ConfigurationError, DataError
from tests.support import trips
from tests.support.data import write_files
from tests.support.predicting import Models
from tests.support.trips import upload, upload_days

pytestmark = pytest.mark.directory_store

CHECKS = """
import pandera.pandas as pa

class Flights(pa.DataFrameModel):
    id: int = pa.Field(unique=True)
    plane: str
    distance: int = pa.Field(gt=0)
    origin: str = pa.Field(isin=["EWR", "JFK", "LGA"])
    delay: float = pa.Field(coerce=True)

    @pa.dataframe_check
    def not_too_early(cls, f):
        return f.delay > -f.distance

    @pa.dataframe_check
    def as_an_expression(cls, f):
        return f.eval("delay > -distance")

    @pa.check("distance", groupby="plane")
    def by_plane(cls, groups):
        return bool(groups)

    @pa.dataframe_parser
    def filled(cls, f):
        return f.assign(delay=f.delay.fillna(0))

STRICT = pa.DataFrameSchema({"id": pa.Column(str), "seats": pa.Column(int)}, drop_invalid_rows=True)

def other(): ...
"""
SCHEMA = {"row_schema": "checks:Flights", "splits": {"train": 0.5, "val": 0.5}}


@pytest.fixture(autouse=True)
def code(preprocess):
    write_files(preprocess.folder / "code", {"checks.py": CHECKS, "t.py": "def f(b): return b[['id']]"})


@pytest.mark.parametrize("grouped", [{}, {"group_by": "plane", "transform": "t:f"}])
def test_the_error_has_the_file_each_rule_its_count_and_a_few_rows(preprocess, raw, grouped):
    upload_days(raw, [0])
    sound = preprocess(source=raw.prefix, **SCHEMA, **grouped)
    assert preprocess.frame(sound).equals(
        preprocess.frame(preprocess(source=raw.prefix, splits=SCHEMA["splits"], **grouped))
    )
    rows = trips.day(1).assign(delay=20)
    rows.loc[[3, 10, 20, 30, 40], "distance"], rows.loc[50, "id"], rows.loc[7, "delay"] = -5, 1000, -9000
    upload(raw, "flights/001.csv", rows)

    with pytest.raises(DataError, match=r"001\.csv do not meet the row_schema checks:Flights") as raised:
        preprocess(source=raw.prefix, **SCHEMA, **grouped)

    message = raised.value.message
    assert "greater_than(0) of 'distance' fails for 5 row(s), such as row 4 (distance=-5, id=1003" in message
    assert "row 21 " in message and "row 31 " not in message
    assert "field_uniqueness of 'id' fails for 2 row(s)" in message
    assert "not_too_early fails for 1 row(s), such as row 8 " in message


def test_a_schema_that_is_edited_is_applied_to_cached_files_too(preprocess, raw):
    upload_days(raw, [0])
    preprocess(source=raw.prefix, **SCHEMA)
    write_files(preprocess.folder / "code", {"checks.py": CHECKS.replace("gt=0", "gt=2000")})

    with pytest.raises(DataError, match=r"greater_than\(2000\)"):
        preprocess(source=raw.prefix, **SCHEMA)


@pytest.mark.parametrize(
    ("schema", "kind", "message"),
    [
        ("checks:STRICT", DataError, r"(?s)column_in_dataframe fails for 'seats'.*dtype\(.*of 'id'"),
        ("checks:other", ConfigurationError, "neither a DataFrameSchema nor a DataFrameModel"),
        ("check:Flights", ConfigurationError, "Did you mean 'checks'"),
    ],
)
def test_missing_columns_other_types_and_what_is_no_schema(preprocess, raw, schema, kind, message):
    with pytest.raises(kind, match=message):
        preprocess(source=upload(raw, "0.parquet", trips.day(0)), row_schema=schema)


def test_without_pandera_the_error_names_it(preprocess, raw, monkeypatch):
    monkeypatch.setitem(sys.modules, "pandera.pandas", None)

    with pytest.raises(ConfigurationError, match="needs the package pandera"):
        preprocess(source=upload(raw, "0.parquet", trips.day(0)), **SCHEMA)


@pytest.mark.parametrize("way", ["batch", "service", "export"])
def test_a_prediction_meets_the_models_schema_in_the_columns_that_it_needs(preprocess, raw, way, tmp_path):
    upload_days(raw, range(2))
    models = Models(preprocess)
    checkpoint = models.train(raw.prefix, "{'x': f.distance}", feature_columns=["distance", "origin"], **SCHEMA)
    write_files(preprocess.folder / "code", {"checks.py": "raise SystemExit"})
    checkpoint = open_checkpoint(checkpoint.export(tmp_path / "model")) if way == "export" else checkpoint

    def predict(rows, **arguments):
        return (
            models.batch(checkpoint, source=rows, **arguments)
            if way == "batch"
            else checkpoint.predictor(**arguments).predict(rows)
        )

    rows = trips.day(2).assign(delay=None)
    assert (
        predict(rows).prediction.tolist()
        == predict(rows[["distance", "origin"]]).prediction.tolist()
        == rows.distance.tolist()
    )
    with pytest.raises(DataError, match=r"isin.* of 'origin' fails for 60 row\(s\), such as row 1 \(origin='SFO'"):
        predict(rows.assign(origin="SFO"))
    assert len(predict(rows.assign(origin="SFO"), skip_row_schema=True)) == 60
