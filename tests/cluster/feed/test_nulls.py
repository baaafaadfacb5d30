"""Columns with nulls reach `collate` with every digit, and in one form in all batches."""

from functools import partial

import numpy as np
import pyarrow as pa
import pytest

from airflow_provider_rayxla.cluster.feed.loaders import EvaluationFeed, TrainingFeed
from airflow_provider_rayxla.data.prepare.collate_columns import for_collate
from airflow_provider_rayxla.errors import DataError
from airflow_provider_rayxla.protocol import null_forms
from airflow_provider_rayxla.usercode.batching import Batching
from tests.support.datasets import make_dataset

LONG = 2**53 + 1
NAN = float("nan")
AS_IT_IS = Batching(0, 0, lambda columns, **_: columns)


def plain(value):
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | list | tuple):
        return [plain(item) for item in value]
    return value.item() if isinstance(value, np.generic) else value


def dataset_of(folder, values, kind):
    table = pa.table({"id": range(len(values)), "x": pa.array(values, kind)})
    return make_dataset(folder, rows_per_shard=2, train=table)


@pytest.mark.parametrize(
    ("kind", "values", "expected"),
    [
        (pa.int64(), [1, 2, LONG, None, -LONG, 3], None),
        (pa.uint64(), [1, 2, None, 3, 2**64 - 1, 4], None),
        (pa.list_(pa.int64(), 2), [[1, 2], [3, 4], [LONG, None], [5, 6]], None),
        (pa.list_(pa.uint64()), [[1], [], [2**64 - 1, None], None], None),
        (pa.list_(pa.list_(pa.int64())), [[[1]], [[2], []], [[LONG, None], None], [[3]]], None),
        (pa.list_(pa.int64()), [[1], [2, 3], None, [LONG]], None),
        (pa.list_(pa.bool_()), [[True], [], [False, None], [True]], None),
        (pa.struct([("a", pa.int64())]), [{"a": 1}, {"a": 2}, {"a": LONG}, {"a": None}], None),
        (pa.map_(pa.string(), pa.int64()), [[("a", 1)], [], [("a", LONG), ("b", None)], []], None),
        (pa.int64(), [1, 2, None, 3], [1.0, 2.0, NAN, 3.0]),
        (pa.bool_(), [True, False, None, True], [1.0, 0.0, NAN, 1.0]),
        (pa.list_(pa.int8(), 2), [[1, 2], [3, 4], [5, None], [6, 7]], [[1.0, 2.0], [3.0, 4.0], [5.0, NAN], [6.0, 7.0]]),
        (pa.list_(pa.int64()), [[1], [], [2, None], None], [[1.0], [], [2.0, NAN], None]),
    ],
    ids=str,
)
def test_collate_gets_every_digit_and_one_form(tmp_path, kind, values, expected):
    dataset, expected = dataset_of(tmp_path, values, kind), plain(expected or values)
    form = null_forms.choose(dataset.record.columns, dataset.record.statistics).get("x")

    for feed in (partial(TrainingFeed, world=1), EvaluationFeed):
        batches = list(feed(dataset, "train", 2, batching=AS_IT_IS))
        rows = {id: row for batch in batches for id, row in zip(batch["id"], batch["x"], strict=True)}
        assert repr([plain(rows[id]) for id in sorted(rows)]) == repr(expected)
        assert len({batch["x"].dtype for batch in batches}) == 1
    one_by_one = [for_collate("x", pa.array([value], kind), form)[0] for value in values]
    assert repr(plain(one_by_one)) == repr(expected)


def test_evaluation_keeps_the_forms_of_training(tmp_path):
    feed = EvaluationFeed(dataset_of(tmp_path, [1, 2], pa.int64()), "train", 2, AS_IT_IS)

    feed.keep_forms({"x": null_forms.EXACT})

    assert [batch["x"].dtype for batch in feed] == [object]


def test_a_long_number_is_refused_where_training_had_floats():
    with pytest.raises(DataError, match="'x' has a whole number above"):
        for_collate("x", pa.array([LONG]), null_forms.FLOAT)


def test_a_first_null_costs_no_digit():
    assert for_collate("x", pa.array([LONG, None]), None).tolist() == [LONG, None]


def test_a_vector_that_is_null_keeps_the_batchs_shape():
    column = pa.array([[1, 2], None], pa.list_(pa.float32(), 2))

    np.testing.assert_array_equal(for_collate("x", column, None), np.float32([[1, 2], [NAN, NAN]]), strict=True)
