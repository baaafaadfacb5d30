import io
import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import skops.io
from sklearn import preprocessing as pre
from sklearn.base import BaseEstimator
from sklearn.compose import ColumnTransformer, make_column_selector, make_column_transformer
from sklearn.decomposition import PCA, TruncatedSVD
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS, CountVectorizer, HashingVectorizer, TfidfVectorizer
from sklearn.feature_selection import SelectKBest
from sklearn.impute import KNNImputer, SimpleImputer
from sklearn.pipeline import make_pipeline, make_union

from airflow_provider_rayxla.protocol.errors import ConfigurationError, DataError, FormatError
from airflow_provider_rayxla.store import object_arguments
from airflow_provider_rayxla.store.datasets.states import decode_state, encode_state

ROWS = pd.DataFrame(
    {
        "a": np.arange(12.0),
        "b": np.arange(12) ** 2,
        "gaps": [1.0, None, 3.0] * 4,
        "city": ["Oslo", None, "Rome", "Bern"] * 3,
        "kind": pd.Series(["x", None, "y"] * 4, dtype=object),
        "nullable": pd.Series(["x", None, "x"] * 4, dtype="string"),
        "day": pd.to_datetime(["2026-01-01", "2026-01-02"] * 6).date,
        "text": ["the late flight", "an early train", "late again"] * 4,
    }
)
NUMBERS, LABELS = ["a", "b"], ["city", "kind"]


def columns():
    numbers = make_pipeline(SimpleImputer(), pre.StandardScaler())
    labels = pre.OneHotEncoder(sparse_output=False, handle_unknown="ignore")
    return ColumnTransformer([("n", numbers, ["gaps"]), ("l", labels, LABELS)], remainder="passthrough")


PREPROCESSORS = {
    "scaler": (pre.StandardScaler, NUMBERS),
    "one-hot": (pre.OneHotEncoder, [*LABELS, "day"]),
    "rare labels": (lambda: pre.OneHotEncoder(min_frequency=4, drop="first"), LABELS),
    "ordinal": (lambda: pre.OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1), LABELS),
    "target": (pre.TargetEncoder, LABELS),
    "imputer": (lambda: SimpleImputer(add_indicator=True), ["gaps"]),
    "text imputer": (lambda: SimpleImputer(strategy="most_frequent"), ["city"]),
    "NA imputer": (lambda: SimpleImputer(strategy="constant", missing_values=pd.NA), ["nullable"]),
    "neighbours": (KNNImputer, ["a", "gaps"]),
    "columns": (columns, ["a", "gaps", *LABELS]),
    "pandas output": (lambda: columns().set_output(transform="pandas"), ["a", "gaps", *LABELS]),
    "index": (lambda: make_pipeline(make_column_transformer((pre.MinMaxScaler(), ROWS.columns[:2]))), NUMBERS),
    "selector": (
        lambda: make_column_transformer(
            (pre.RobustScaler(), make_column_selector(dtype_include=np.number)),
            (pre.OrdinalEncoder(), make_column_selector(dtype_include=object)),
        ),
        ["a", "kind"],
    ),
    "tf-idf": (lambda: make_pipeline(TfidfVectorizer(stop_words="english"), TruncatedSVD(random_state=0)), "text"),
    "stop words": (lambda: CountVectorizer(stop_words=sorted(ENGLISH_STOP_WORDS)), "text"),
    "hashing": (lambda: HashingVectorizer(n_features=8), "text"),
    "bins": (lambda: pre.KBinsDiscretizer(3, strategy="uniform"), NUMBERS),
    "pca": (lambda: PCA(1), NUMBERS),
    "log": (lambda: pre.FunctionTransformer(np.log1p, np.expm1), NUMBERS),
    "union": (lambda: make_union(pre.PowerTransformer(), pre.QuantileTransformer(n_quantiles=4)), NUMBERS),
    "best": (lambda: make_pipeline(pre.PolynomialFeatures(include_bias=False), SelectKBest(k=2)), NUMBERS),
    "splines": (pre.SplineTransformer, NUMBERS),
}


def fit(name):
    make, selected = PREPROCESSORS[name]
    return make().fit(ROWS[selected], [0, 1] * 6)


def output(estimator, name):
    result = estimator.transform(ROWS[PREPROCESSORS[name][1]])
    return type(result), pd.DataFrame(result.toarray() if hasattr(result, "toarray") else result)


def members(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def replacing(data, name, content):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for member, value in {**members(data), name: content}.items():
            archive.writestr(member, value)
    return buffer.getvalue()


@pytest.mark.parametrize("name", PREPROCESSORS)
def test_a_fitted_preprocessor_transforms_as_before_it_was_stored(name):
    fitted = fit(name)

    loaded = decode_state(encode_state(fitted), "s.state")

    (kind, got), (expected_kind, expected) = output(loaded, name), output(fitted, name)
    assert kind is expected_kind
    pd.testing.assert_frame_equal(got, expected, check_exact=True)


def test_estimators_stand_anywhere_in_a_state_and_reach_a_model_as_an_object_argument(tmp_path):
    data = encode_state({"steps": [{"scale": fit("scaler")}, fit("pca")], "means": np.ones(2), "n": 1})
    (tmp_path / "value").write_bytes(data)

    state = object_arguments.decode("s3://b/s.state", tmp_path / "value", None)

    assert (state["steps"][0]["scale"].mean_[0], state["steps"][1].n_components_, state["n"]) == (5.5, 1, 1)
    assert json.loads(members(data)["state.json"])["format_version"] == 2


def everything():
    sets = pre.FunctionTransformer(kw_args={"set": set("abcdef"), "frozen": frozenset("abcdef"), "bytes": b"a"})
    return encode_state([sets, *map(fit, PREPROCESSORS)])


def test_equal_fits_give_equal_bytes_in_another_process():
    script = f"import runpy, sys; sys.stdout.buffer.write(runpy.run_path({__file__!r})['everything']())"

    other = subprocess.check_output([sys.executable, "-c", script], env={**os.environ, "PYTHONHASHSEED": "1"})

    assert other == everything() != encode_state(pre.StandardScaler().fit(ROWS[NUMBERS] + 1))


def test_a_state_without_estimators_keeps_its_released_bytes():
    (path,) = (Path(__file__).parents[2] / "stored/v1/store/states").iterdir()
    lookalike = {"rayxla.estimator": 0}

    assert encode_state(decode_state(path.read_bytes(), "s.state")) == path.read_bytes()
    assert decode_state(encode_state(lookalike), "s.state") == lookalike


def double(rows):
    return rows * 2


class Own(BaseEstimator): ...


@pytest.mark.parametrize(
    ("estimator", "reason"),
    [
        (pre.FunctionTransformer(lambda rows: rows), "<lambda>"),
        (pre.FunctionTransformer(double), "test_states.double"),
        (pre.FunctionTransformer(np.load), "numpy.load"),
        (make_pipeline(Own()), "test_states.Own"),
        (Own(), "test_states.Own"),
        (pre.FunctionTransformer(kw_args={False: 1}), "come back changed"),
    ],
)
def test_what_would_not_load_again_is_refused_when_it_is_stored(estimator, reason):
    with pytest.raises(DataError, match=rf"^state\['p'\]\[0\], a \w+, cannot be stored: .*{reason}.* in the transform"):
        encode_state({"p": [estimator]})


def test_a_state_that_names_other_code_is_not_loaded():
    data = replacing(encode_state(fit("log")), "0.skops", skops.io.dumps(pre.FunctionTransformer(np.load)))

    with pytest.raises(FormatError, match=r"^s\.state .* cannot be loaded safely: .*numpy\.load"):
        decode_state(data, "s.state")


def test_a_missing_skops_is_named_on_either_side(monkeypatch):
    data = encode_state(fit("scaler"))
    monkeypatch.setitem(sys.modules, "skops.io", None)

    with pytest.raises(ConfigurationError, match=r"Storing state, a StandardScaler, needs .*skops.*\[sklearn\]"):
        encode_state(fit("scaler"))
    with pytest.raises(ConfigurationError, match=r"s\.state needs .*skops.*\[sklearn\]"):
        decode_state(data, "s.state")


def test_another_version_of_scikit_learn_is_warned_of(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("sklearn.__version__", "1.0.0")
        data = encode_state(fit("scaler"))

    with pytest.warns(UserWarning, match=r"s\.state was fitted with scikit-learn 1\.0\.0 and is loaded with \d"):
        decode_state(data, "s.state")
