"""A model sees rows as it did in training, in a batch job and in a service alike."""

import datetime
import decimal
from unittest import mock

import pandas as pd
import pytest

from airflow_provider_rayxla.errors import DataError
from tests.support.data import write_files

pytestmark = pytest.mark.directory_store

BY_POSITION = "{'x': f.iloc[:, :3].to_numpy(float) @ np.array([100., 10, 1])}"
ABCY = b"a,b,c,y\n1,2,3,0\n4,5,6,1\n"
BIG = 2**60 + 1


def frame(**columns):
    return pd.DataFrame(columns)


def test_columns_come_in_the_order_of_training_and_others_are_left_out(models, raw, predict):
    checkpoint = models.train(raw("t.csv", ABCY), BY_POSITION, feature_columns=["c", "a", "b"])

    result = predict(checkpoint, frame(note=["n", "m"], c=[3, 9], a=[1, 7], b=[2, 8]), ["note"])

    assert result.values.tolist() == [["n", 123], ["m", 789]]


def test_without_a_transform_the_batch_has_the_order_and_types_of_training(models, raw, predict):
    seen = "[str([(name, str(values.dtype)) for name, values in batch.items()])]"
    checkpoint = models.train(raw("t.csv", b"b,a\n0.5,1\n"), predict=seen)

    result = predict(checkpoint, frame(a=[1.0], extra=[1], b=[2]))

    assert result.prediction[0] == "[('b', 'torch.float64'), ('a', 'torch.int64')]"


def test_postcodes_are_text_even_if_none_of_these_has_a_leading_zero(models, raw, predict):
    checkpoint = models.train(raw("t.csv", b"zip\n01234\n10115\n"), "{'x': f.zip.map({'01234': 1, '10115': 2})}")

    assert predict(checkpoint, frame(zip=[10115, 10115])).prediction.tolist() == [2, 2]


def test_a_file_keeps_the_spelling_of_what_was_text_in_training(models, raw):
    source = raw("t.csv", b"code,n\nA1,1\nN/A,2\n")
    checkpoint = models.train(source, "{'x': f.n}")

    files = [
        raw(f"new/{at}.csv", f"code,n\n{code},1\n".encode()) for at, code in enumerate(("1.50", "01/02/2024", "N/A"))
    ]

    assert models.batch(checkpoint, source=files, keep_columns="code").code.fillna("-").tolist() == [
        "1.50",
        "01/02/2024",
        "-",
    ]


def test_dates_flags_and_whole_numbers_with_nulls_have_the_form_of_training(models, raw, predict):
    source = raw(
        "t.csv", b"day,at,ok,n,m\n2024-01-31,2024-01-31T10:00:00Z,true,7,1\n2024-02-01,2024-02-01T10:00:00Z,,,2\n"
    )
    forms = "f.dtypes.astype(str).tolist() == ['object', 'datetime64[us, UTC]', 'object', 'float64', 'int64']"
    checkpoint = models.train(source, f"{{'x': np.full(len(f), {forms}) * f.day.map(lambda d: d.day).to_numpy()}}")

    rows = frame(day=["2024-03-05"], at=["2024-03-05T10:00:00+02:00"], ok=[True], n=[7], m=[2.0])

    assert predict(checkpoint, rows).prediction.tolist() == [5]


def test_categories_have_the_codes_of_training(models, raw, predict):
    rows = frame(color=pd.Categorical(["red", "blue"], categories=["red", "green", "blue"]))
    checkpoint = models.train(rows, "{'x': f.color.cat.codes}")

    assert predict(checkpoint, frame(color=["blue", "pink"])).prediction.tolist() == [2, 3]


def test_categories_have_one_code_across_files_and_too_many_are_not_made_up(models, preprocess, raw):
    files = [
        raw(f"{number}.parquet", frame(c=pd.Categorical(["b"], categories=list(words))).to_parquet())
        for number, words in enumerate(("ab", "cb"))
    ]
    checkpoint = models.train(files, "{'x': f.c.cat.codes}")

    assert models.dataset.to_arrow()["x"].to_pylist() == [1, 1]
    assert checkpoint.predictor().predict({"c": ["c", "b"]}).prediction.tolist() == [2, 1]
    many = frame(c=pd.Categorical(map(str, range(1001))))
    predictor = models.train(many, "{'x': f.c.cat.codes}").predictor()
    assert predictor.predict(many[900:902]).prediction.tolist() == many.c.cat.codes[900:902].tolist()
    with pytest.raises(AttributeError, match=r"Can only use \.cat"):
        predictor.predict({"c": "900"})


@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        ("np.where(f.a > 1, 5, 6)", [5, 6]),
        ("f[['a', 'b']].fillna(1.5).to_numpy('float32')[:, 0]", [7, 1.5]),
        ("f.a.astype(str).map({'7': 3}).fillna(0)", [3, 0]),
    ],
)
def test_a_first_null_among_whole_numbers_changes_no_other_row(models, raw, predict, transform, expected):
    checkpoint = models.train(raw("t.csv", b"a,b\n7,1\n"), f"{{'x': {transform}}}")

    assert predict(checkpoint, frame(a=[7, None], b=[1, 1])).prediction.tolist() == expected


def test_what_stood_for_a_null_in_training_is_null_in_rows_that_come_as_values(models, raw, predict):
    source, options = raw("t.csv", b"t,c\n5.5,UA\n-999,?\n"), {"null_values": ["-999", "?"]}
    checkpoint = models.train(source, "{'x': f.t.fillna(0) + 100 * f.c.isna()}", read_options=options)

    assert predict(checkpoint, frame(t=[-999, 1], c=["UA", "?"])).prediction.tolist() == [0, 101]


def test_long_codes_that_pandas_made_floats_keep_their_digits_or_are_refused(models, raw):
    source = raw("t.csv", f"code,id\n012,{BIG}\n".encode())
    predictor = models.train(source, "{'x': f.code.fillna('').str.len()}").predictor()

    assert predictor.predict(frame(code=[12345678901, None], id=1)).prediction.tolist() == [11, 0]
    with pytest.raises(DataError, match="column 'id' does not fit"):
        predictor.predict(frame(code="1", id=[BIG, None]))


def test_a_decimal_takes_whole_numbers_and_rounds_nothing(models, predict):
    checkpoint = models.train(frame(price=[decimal.Decimal("120.50")]), "{'x': f.price.astype(float)}")

    assert predict(checkpoint, frame(price=[20])).prediction.tolist() == [20]
    with pytest.raises(DataError, match=r"1\.239 in the column 'price'"):
        predict(checkpoint, frame(price=[1.239]))


def test_records_with_times_and_mixed_values_are_the_same_text_in_batch_and_in_a_service(models):
    rows = [{"at": datetime.datetime(2024, 1, 31, 10), "v": value} for value in (True, "a")]
    checkpoint = models.train(rows, "{'x': (f['at'] + f.v).map(lambda text: sum(text.encode()))}")

    assert checkpoint.predictor().predict(rows).prediction.tolist() == models.dataset.to_arrow()["x"].to_pylist()


@pytest.mark.parametrize(
    ("trained", "given"),
    [
        ("1", "many"),
        ("1", 1.5),
        ("true", 2),
        ("2024-01-31", 20240131),
        ("2024-01-31", datetime.datetime(2024, 1, 31, 9)),
    ],
)
def test_a_value_that_does_not_fit_is_named(models, raw, predict, trained, given):
    checkpoint = models.train(raw("t.csv", f"v,x\n{trained},1\n".encode()), "{'x': f.x}")

    with pytest.raises(DataError, match=r"('many'|1\.5|2|2024.*) in the column 'v' does not fit"):
        predict(checkpoint, frame(v=[given], x=[1]))


@pytest.mark.parametrize("trained", [f"{BIG},1\n,2", f"{BIG},1", "1,1"])
@pytest.mark.parametrize("transform", ["f[['id', 'x']]", "{'x': f.x}", None])
def test_long_ids_keep_their_digits_beside_a_null(models, raw, trained, transform):
    checkpoint = models.train(raw("t.csv", f"id,x\n{trained}\n".encode()), transform)
    rows = [{"id": BIG, "x": 1}, {"id": None, "x": 2}, {"id": BIG + 2, "x": 3}]

    for result in (
        models.batch(checkpoint, source=rows, keep_columns="id"),
        checkpoint.predictor().predict(rows, "id"),
    ):
        assert result.id.tolist() == [BIG, pd.NA, BIG + 2]


def test_an_input_of_another_size_than_in_training_is_refused(models, raw, predict):
    checkpoint = models.train(raw("t.csv", b"c\na\nb\n"), "{'x': np.ones((len(f), 2 + ('z' in set(f.c))))}")

    with pytest.raises(DataError, match=r"input 'x' is .*\[3\] for these rows, but was .*\[2\]"):
        predict(checkpoint, frame(c=["a", "b", "z"]))


def test_a_dataset_with_another_order_or_other_types_is_prepared_again(models, preprocess, raw):
    transform = "{'x': f.iloc[:, 0].astype(str).str.len()}"
    checkpoint = models.train(raw("t.csv", b"zip,n\n01234,1\n"), transform, splits={"train": 1})
    same, other = (
        preprocess(source={"test": raw(name, text)}, transform="t:transform")
        for name, text in (("a.csv", b"zip,n\n01235,1\n"), ("b.csv", b"n,zip\n1,10115\n"))
    )
    turned = preprocess(source={"test": raw("c.csv", b"n,zip\n1,10115\n")}, transform="t:transform", format="csv")

    assert models.evaluated_rows(checkpoint, same, "test").uri == same["dataset_uri"]
    assert preprocess.frame(turned, "test").x.tolist() == [1]
    for dataset in (other, turned):
        assert models.evaluated_rows(checkpoint, dataset, "test").to_arrow("test").to_pydict() == {"x": [5]}
        assert models.batch(checkpoint, dataset=dataset).prediction.tolist() == [5]


@pytest.mark.parametrize(
    ("gone", "said", "expected"),
    [
        ([], "come from 1 of its 1 source files", [7]),
        (["source"], "their order is known, but their types cannot be checked", [1]),
        (["source", "dataset"], "their order is known, but their types cannot be checked", [1]),
    ],
)
def test_a_checkpoint_with_no_record_takes_what_its_dataset_still_tells(models, raw, capsys, gone, said, expected):
    source = raw("t.csv", b"zip,n\n01234,1\n")
    transform = "{'x': f.iloc[:, 0].map(lambda v: 7 if v == '10115' else int(v == 10115))}"
    checkpoint = models.train(source, transform, record={"contract": None})
    for what in gone:
        models.storage.delete([{"source": source, "dataset": models.dataset.uri}[what]])

    assert models.batch(checkpoint, source=raw("new.csv", b"n,zip\n1,10115\n")).prediction.tolist() == expected
    assert said in capsys.readouterr().out
    with pytest.warns(UserWarning, match=said):
        assert checkpoint.predictor().predict({"n": 1, "zip": 10115}).prediction.tolist() == expected


def test_what_stood_for_a_null_in_training_is_null_in_a_dataset_that_was_read_without_knowing(models, preprocess, raw):
    options = {"read_options": {"null_values": ["-999"]}}
    checkpoint = models.train(raw("t.csv", b"t\n5.5\n"), "{'x': f.t.fillna(0)}", **options)

    dataset = preprocess(source={"test": raw("new.csv", b"t\n-999\n1.5\n")}, transform="t:transform")

    assert models.evaluated_rows(checkpoint, dataset, "test").to_arrow("test")["x"].to_pylist() == [0, 1.5]


@pytest.mark.parametrize(("older", "expected"), [(True, 2), (False, 1)])
def test_a_transform_reads_its_keywords_as_it_did_when_its_model_was_trained(models, raw, predict, older, expected):
    files = {"flags.py": "def double(f, on: bool = False):\n    return {'x': f.a * (2 if on else 1)}"}
    write_files(models.preprocess.folder / "code", files)
    given = {"transform": "flags:double", "transform_kwargs": {"on": "no"}}
    with mock.patch.dict(models.preprocess.defaults, given):
        checkpoint = models.train(raw("t.csv", b"a\n1\n"), record={"lenient_arguments": older})

    assert predict(checkpoint, frame(a=[1])).prediction.tolist() == [expected]
