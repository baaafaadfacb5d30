"""A prediction needs every raw column of training, or the `feature_columns`, which are checked on real rows."""

import pandas as pd
import pytest

from airflow_provider_rayxla.errors import ConfigurationError, DataError

pytestmark = pytest.mark.directory_store

ABCY = b"a,b,c,y\n1,2,3,0\n4,5,6,1\n7,8,9,\n"
LABEL = "**({'y': f.y.fillna(0)} if 'y' in f else {})"
# Code that gets by without the column b, and then gives another result.
NEEDS_B = [
    "f.a + f.get('b', 0)",
    "f.filter(regex='^[ab]').gt(4).sum(axis=1)",
    "f.iloc[:, 1]",
    "f.reindex(columns=['b'], fill_value=0).b",
    "f.a + (f.get('b') == 5)",
    "f.a + f.get('b', 0) + np.random.rand(len(f))",
]


@pytest.mark.parametrize("features", [None, ["a", "b"]])
def test_a_missing_column_is_named_in_every_request_whatever_came_before(models, raw, features):
    source = raw("t.csv", b"a,b\n1.5,2\n,3\n")
    checkpoint = models.train(source, "{'x': (f.a + f.get('b', 0)).fillna(0)}", feature_columns=features)
    predictor = checkpoint.predictor()

    for rows in ({"a": None}, {"a": 1.0}, pd.DataFrame({"a": [1.0]}), [{"z": 1}]):
        with pytest.raises(DataError, match=r"lack ('a', )?'b'"):
            predictor.predict(rows)
    with pytest.raises(DataError, match="lack 'b'"):
        models.batch(checkpoint, source=raw("new.csv", b"a\n1\n"))
    assert predictor.predict({"a": 1, "b": 2}).prediction.tolist() == [3]


def test_the_error_for_a_missing_label_shows_the_line_that_serves_the_same_model(models, raw):
    checkpoint = models.train(raw("t.csv", ABCY), f"{{'x': f.a + f.b, {LABEL}}}")
    rows = [{"c": 0, "b": 2, "a": 5}]

    with pytest.raises(DataError, match=r"lack 'y'.*pass feature_columns=\['a', 'b', 'c'\]"):
        models.batch(checkpoint, source=rows)

    assert models.batch(checkpoint, source=rows, feature_columns=["a", "b", "c"]).prediction.tolist() == [7]
    assert checkpoint.predictor(feature_columns=["a", "b"]).predict(rows).prediction.tolist() == [7]
    models.storage.delete([f"{raw.prefix}/t.csv"])
    models.storage.delete([models.dataset.uri])
    assert checkpoint.predictor(feature_columns=["a", "b"]).predict(rows).prediction.tolist() == [7]


@pytest.mark.parametrize("feature", NEEDS_B)
def test_feature_columns_that_are_too_few_are_refused_in_preprocessing_and_for_an_older_model(models, raw, feature):
    source, transform = raw("t.csv", ABCY), f"{{'x': {feature}, 'z': f.c, {LABEL}}}"

    with pytest.raises(ConfigurationError, match=r"leaves out 'b', 'y'.*other values for 'x'"):
        models.train(source, transform, feature_columns=["a", "c"])
    with pytest.raises(ConfigurationError, match="other values for 'x'"):
        models.train(source, transform).predictor(feature_columns=["a", "c"])


def test_one_row_of_a_later_file_shows_that_a_column_is_needed(models, raw):
    rows = pd.DataFrame({"price": range(5000), "fee": 0})
    files = [raw("1.csv", rows), raw("2.csv", rows.assign(fee=(rows.price == 1234) * 5))]

    with pytest.raises(ConfigurationError, match="leaves out 'fee'"):
        models.train(files, "{'x': f.price + f.get('fee', 0)}", feature_columns="price")


def test_a_transform_that_cannot_do_without_the_label_and_a_misspelt_name_are_refused(models, raw):
    with pytest.raises(ConfigurationError, match=r"fails without .*'y': KeyError"):
        models.train(raw("t.csv", ABCY), "{'x': f.a, 'y': f['y']}", feature_columns="a")
    with pytest.raises(ConfigurationError, match="Did you mean 'price'"):
        models.train(raw("t.csv", b"price\n1\n"), feature_columns="prize")


@pytest.mark.parametrize(
    ("transform", "name"),
    [
        (f"{{'x': f.a, {LABEL}}}", "x"),
        ("{'x': f.a, 'late': f.get('y', f.a * 0) > 0}", "x"),
        ("(f.dropna(subset='y') if 'y' in f else f).rename(columns={'a': 'x'})", "x"),
        (f"{{'x': f.a, 'noise': np.random.default_rng().random(len(f)), {LABEL}}}", "x"),
        (None, "a"),
    ],
    ids=["left out", "a stand-in", "rows dropped by it", "random augmentation", "no transform"],
)
def test_the_label_and_unused_columns_may_be_missing_empty_or_there(models, preprocess, raw, transform, name):
    seen = f"{{'prediction': batch['{name}'], 'sees_label': batch['{name}'] * 0 + bool({{'y', 'late'}} & set(batch))}}"
    checkpoint = models.train(raw("t.csv", ABCY), transform, seen, feature_columns="a")
    predictor = checkpoint.predictor()

    for rows in ({"a": 7}, {"a": 7, "y": None}, pd.DataFrame({"y": [1], "b": [1], "a": [7]})):
        assert predictor.predict(rows).values.tolist() == [[7, 0]]
    assert models.batch(checkpoint, source=raw("new.csv", b"a\n7\n")).values.tolist() == [[7, 0]]
    unlabelled = preprocess(source=raw("empty.csv", b"a,b,c,y\n7,1,1,\n"))
    assert models.batch(checkpoint, dataset=unlabelled).values.tolist() == [[7, 0]]


@pytest.mark.parametrize("transform", [None, "{'a': f.a, 'b': f.get('b', f.a * 0)}"])
def test_a_feature_that_passed_for_the_label_is_named_when_the_model_reads_it(models, raw, transform):
    checkpoint = models.train(raw("t.csv", ABCY), transform, "batch['a'] + batch['b']", feature_columns="a")

    with pytest.raises(DataError, match="The model reads 'b'"):
        checkpoint.predictor().predict({"a": 1, "b": 2})
    assert checkpoint.predictor(feature_columns=["a", "b"]).predict({"a": 1, "b": 2}).prediction.tolist() == [3]


def test_the_check_does_not_show_in_a_transform_with_a_memory(models, raw):
    new = "f[[a not in __import__('c').SEEN and not __import__('c').SEEN.add(a) for a in f.a]]"
    files = {"c.py": "SEEN = set()"}

    models.train(raw("t.csv", ABCY), f"{{'x': {new}.a}}", files=files, feature_columns="a")

    assert models.dataset.to_arrow()["x"].to_pylist() == [1, 4, 7]


def test_a_model_is_evaluated_without_a_dropped_column_only_if_it_never_used_it(models, preprocess, raw):
    checkpoint = models.train(raw("t.csv", ABCY), f"{{'x': f.a + f.get('b', 0), {LABEL}}}")
    without_c, without_b = (
        preprocess(source={"test": raw(f"{name}.csv", f"a,{name},y\n1,2,1\n".encode())}) for name in "bc"
    )

    assert models.evaluated_rows(checkpoint, without_c, "test").to_arrow("test").to_pylist() == [{"x": 3, "y": 1}]
    with pytest.raises(DataError, match=r"lack 'b'.*its input 'x' depends on that"):
        models.evaluated_rows(checkpoint, without_b, "test")


def test_without_its_training_files_an_older_model_is_checked_on_the_rows_that_it_gets(models, raw):
    checkpoint = models.train(raw("t.csv", ABCY), f"{{'x': f.a + f.get('b', 0), 'z': f.c, {LABEL}}}")
    models.storage.delete([f"{raw.prefix}/t.csv"])
    rows = pd.DataFrame({"a": [1, 2], "b": [10, 20], "c": 0, "y": None})

    assert checkpoint.predictor(feature_columns=list("abc")).predict(rows).prediction.tolist() == [11, 22]
    with pytest.raises(DataError, match="The model reads 'x'"):
        checkpoint.predictor(feature_columns=["a", "c"]).predict(rows)


def test_a_dataset_in_which_one_file_lacks_a_column_can_be_trained_on_but_not_predicted(models, raw):
    files = [raw("1.csv", b"a,b\n1,2\n"), raw("2.csv", b"a\n1\n")]
    checkpoint = models.train(files, "{'x': f.a + f.get('b', 0)}")

    with pytest.raises(DataError, match=r"2\.csv: The rows lack 'b'"):
        models.batch(checkpoint, dataset=models.dataset.uri)


@pytest.mark.parametrize("declared_for", ["model", "dataset"])
def test_feature_columns_let_a_model_be_evaluated_after_its_export_lost_a_column(models, preprocess, raw, declared_for):
    declared = {"feature_columns": ["a", "b"]}
    transform = "{'x': f.a + f.b, 'y': f.get('y', f.a * 0).fillna(0)}"
    checkpoint = models.train(raw("t.csv", ABCY), transform, **(declared if declared_for == "model" else {}))

    def evaluated(text, **arguments):
        dataset = preprocess(source={"test": raw("t.csv", text)}, **arguments)
        return models.evaluated_rows(checkpoint, dataset, "test").to_arrow("test").to_pylist()

    assert evaluated(b"a,b,y\n1,2,1\n", **(declared if declared_for == "dataset" else {})) == [{"x": 3, "y": 1}]
    with pytest.raises(DataError, match=r"lack 'y'.*its training files are gone"):
        evaluated(b"a,b,c\n1,2,1\n", **declared)
