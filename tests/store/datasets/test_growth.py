import numpy as np
import pytest
from sklearn.preprocessing import OrdinalEncoder

from airflow_provider_rayxla.errors import ConfigurationError
from airflow_provider_rayxla.store.datasets.growth import compare
from tests.support import data

CODE = """
def fit(rows, previous):
    return list(dict.fromkeys([*(previous or []), *sorted(rows.to_pandas()["shop"])]))
"""


def encoder(*words):
    return OrdinalEncoder().fit([[word] for word in words])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (["b"], ["b", "a"]),
        ({"b": 0}, {"a": 1, "b": 0}),
        ({"shops": np.array(["b"]), "size": 1, "mean": 0.5}, {"shops": np.array(["b", "a"]), "size": 2, "mean": 0.6}),
        ({"ids": [7, 3], "spread": np.array([1.0, np.nan])}, {"ids": [7, 3, 5], "spread": np.array([1.1, np.nan])}),
        (encoder("a", "b"), encoder("a", "b", "c")),
    ],
)
def test_a_state_that_was_appended_to_has_grown(old, new):
    found = compare(old, new)

    assert found.grown and not found.moved


@pytest.mark.parametrize(
    ("old", "new", "place"),
    [
        (["b"], ["a", "b"], "state[0] was 'b' and is 'a'"),
        ({"shops": {"b": 0}}, {"shops": {"a": 0, "b": 1}}, "state['shops']['b'] was 0 and is 1"),
        ({"a": 0, "b": 1}, {"a": 0, "c": 1}, "state['b'] is gone"),
        (["a", "b"], ["a"], "state from 2 to 1"),
        (np.array([3, 7]), np.array([3, 5, 7]), "state[1] was 7 and is 5"),
        ([3.0, 7.0], [3.0, 5.0, 7.0], "state[1] was 7.0 and is 5.0"),
        (encoder("b", "c"), encoder("a", "b", "c"), "state['categories_'][0][0] was 'b' and is 'a'"),
    ],
)
def test_an_entry_that_moved_is_named(old, new, place):
    assert compare(old, new).moved[0] == place


def test_fit_gets_the_earlier_state_or_none_and_runs_again_for_another(preprocess, raw):
    data.write_files(preprocess.folder / "code", {"f.py": CODE})
    monday = preprocess(source=raw("1.csv", b"shop\nm\nk"), fit="f:fit", extend_from="shops@production")
    tuesday = {"source": raw("2.csv", b"shop\na\nm"), "fit": "f:fit"}

    extended, fresh = preprocess(**tuesday, extend_from=monday), preprocess(**tuesday, extend_from="shops@production")

    assert [preprocess.open(one).state for one in (monday, extended, fresh)] == [
        ["k", "m"],
        ["k", "m", "a"],
        ["a", "m"],
    ]
    assert preprocess(**tuesday, extend_from=monday)["job"] is False
    for mistake in ({"state_from": monday}, {"fit": None}):
        with pytest.raises(ConfigurationError, match="needs `fit`, and no state_from"):
            preprocess(**{**tuesday, **mistake}, extend_from=monday)
