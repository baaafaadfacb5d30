"""`null_values` gives the same rows from every format, in training, evaluation and prediction."""

import json
from datetime import date
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from airflow_provider_rayxla.data.readers import read_file
from tests.support.predicting import Models
from tests.support.tables import Delta

OPTIONS = {"null_values": ["-999", "?"]}
ROWS = pd.DataFrame({"t": [-999.0, 1.5], "n": [2, -999], "c": ["UA", "?"]})
TRANSFORM = "{'x': f.t.fillna(0) + 10 * f.n.fillna(0) + 100 * f.c.isna()}"


@pytest.fixture(params=["csv", "parquet", "jsonl", "json of strings", "frame", "records", "delta"])
def source(request, raw, s3):
    forms = {
        "csv": lambda: raw("new.csv", ROWS.to_csv(index=False).encode()),
        "parquet": lambda: raw("new.parquet", ROWS.to_parquet()),
        "jsonl": lambda: raw("new.jsonl", ROWS.to_json(orient="records", lines=True).encode()),
        "json of strings": lambda: raw("new.json", json.dumps(ROWS.astype({"n": str}).to_dict("records")).encode()),
        "frame": lambda: ROWS,
        "records": lambda: ROWS.to_dict("records"),
        "delta": lambda: Delta(s3, pa.table(ROWS)).root,
    }
    return forms[request.param]()


def test_the_same_rows_give_the_same_prediction_and_evaluation_from_any_format(preprocess, raw, source):
    models = Models(preprocess)
    checkpoint = models.train(raw("t.csv", b"t,n,c\n5.5,1,UA\n-999,-999,?\n"), TRANSFORM, read_options=OPTIONS)
    dataset = preprocess(source=source, read_options=OPTIONS)

    assert models.batch(checkpoint, source=source).prediction.tolist() == [20, 101.5]
    assert checkpoint.predictor().predict(ROWS).prediction.tolist() == [20, 101.5]
    assert models.evaluated_rows(checkpoint, dataset, "train").to_arrow()["x"].to_pylist() == [20, 101.5]


def test_a_training_source_of_several_formats_has_the_nulls_in_all(preprocess, raw):
    files = [raw("a.csv", b"n\n1\n-999\n"), raw("b.parquet", ROWS[["n"]].to_parquet()), raw("c.jsonl", b'{"n": -999}')]

    result = preprocess(source=files, read_options=OPTIONS)

    assert preprocess.open(result).to_arrow()["n"].to_pylist() == [1, None, 2, None, None]


@pytest.mark.parametrize(
    "values, word",
    [
        (pa.array([-999.9, 1], pa.float32()), "-999.9"),
        (pa.array([2**63 - 1, 2**63 - 2]), str(2**63 - 1)),
        (pa.array([255, 0], pa.uint8()), "255"),
        (pa.array([Decimal("-999.00"), Decimal(0)]), "-999"),
        (pa.array([date(9999, 12, 31), date(2024, 1, 1)]), "9999-12-31"),
        (pa.array([date(1900, 1, 1), date(2024, 1, 1)]).cast(pa.timestamp("ms")), "1900-01-01"),
        (pa.array([" ? ", "x"]), "?"),
        (pa.array(["?", "x"]).dictionary_encode(), "?"),
        (pa.array([False, True]), "false"),
    ],
)
def test_a_null_value_is_found_in_any_type_and_no_other_value_is(tmp_path, values, word):
    pq.write_table(pa.table({"a": values, "flag": [False, True], "n": [0, 1]}), tmp_path / "0")

    (table,) = read_file(tmp_path / "0", "a.parquet", None, {"null_values": [word, "00", "-1.5", "no"]})

    assert table["a"].to_pylist() == [None, values[1].as_py()]
    assert (table["a"].type, table["n"].null_count, table["flag"].null_count) == (values.type, 0, word == "false")


def test_null_values_apply_to_folders_and_before_declared_types(tmp_path):
    (tmp_path / "0").write_text('{"a": "?"}\n{"a": 1.5}')

    (table,) = read_file(tmp_path / "0", "n=-999/a.jsonl", None, {**OPTIONS, "column_types": {"a": "float64"}})

    assert table.to_pydict() == {"a": [None, 1.5], "n": [None, None]}
