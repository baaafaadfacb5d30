import math
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_provider_rayxla.data.statistics.measuring import measure
from airflow_provider_rayxla.protocol.statistics import Statistics, merge

PAIRS = pa.list_(pa.float32(), 2)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (pa.array([1, None, 3]), {"c": Statistics(3, 1, 1, 3, 2, 1)}),
        (pa.array([1, math.nan, math.inf, -math.inf, None, 3]), {"c": Statistics(6, 4, 1, 3, 2, 1)}),
        (pa.array([math.nan]), {"c": Statistics(1, 1)}),
        (pa.array([None, None], pa.int8()), {"c": Statistics(2, 2)}),
        (pa.array([True, False]), {"c": Statistics(2, 0, 0, 1, 0.5, 0.5)}),
        (pa.array([Decimal("1.5"), Decimal("2.5")]), {"c": Statistics(2, 0, 1.5, 2.5, 2, 0.5)}),
        (pa.array(np.array([1, 3], np.float16)), {"c": Statistics(2, 0, 1, 3, 2, 1)}),
        (
            pa.array([2**62, 2**62, 2**62 + 2**61] * 2 + [2**62 + 2**61] * 2),
            {"c": Statistics(8, 0, 2**62, 3 * 2**61, 5 * 2**60, 2**60)},
        ),
        (pa.array([0.1] * 7), {"c": Statistics(7, 0, 0.1, 0.1, 0.1, 0)}),
        (pa.array([-1e308, 1e308]), {"c": Statistics(2, 0, -1e308, 1e308, 0, None)}),
        (pa.array(["a", None]), {"c": Statistics(2, 1)}),
        (pa.array([[1], [], None, [3]]), {"c": Statistics(3, 1, 1, 3, 2, 1)}),
        (pa.array([[0] * 33, [2] * 33], pa.list_(pa.uint8(), 33)), {"c": Statistics(66, 0, 0, 2, 1, 1)}),
        (
            pa.array([[9, 9], [1, 5], None, [3, None]], PAIRS).slice(1),
            {"c[0]": Statistics(3, 1, 1, 3, 2, 1), "c[1]": Statistics(3, 2, 5, 5, 5, 0)},
        ),
    ],
)
def test_a_column_is_measured_by_its_type(values, expected):
    assert measure(pa.table({"c": values})) == expected


@given(st.lists(st.lists(st.none() | st.just(math.nan) | st.floats(-1e6, 1e6), min_size=1), min_size=1, max_size=6))
def test_the_statistics_of_shards_merge_into_those_of_all_their_rows(shards):
    merged = merge(measure(pa.table({"c": pa.array(shard, pa.float64())})) for shard in shards)["c"]

    values = np.array([value for shard in shards for value in shard], float)
    known = values[~np.isnan(values)]
    assert (merged.values, merged.nulls) == (len(values), len(values) - len(known))
    expected = (known.min(), known.max(), known.mean(), known.std()) if len(known) else (None,) * 4
    assert (merged.low, merged.high, merged.mean, merged.deviation) == pytest.approx(expected, abs=1e-6)


def test_a_dataset_has_the_statistics_of_its_parts_with_or_without_a_job(preprocess, raw):
    raw("0.csv", "id,a\n1,1.0\n2,\n")
    first = preprocess(source=raw.prefix)
    raw("1.csv", "id,a\n3,2.5\n4,8.5\n")
    both = preprocess(source=raw.prefix)
    alone = preprocess(source=f"{raw.prefix}/1.csv")

    assert (both["files_reused"], alone["job"], preprocess(source=raw.prefix)["job"]) == (1, False, False)
    assert [preprocess.open(result).statistics["a"] for result in (first, both, alone)] == [
        Statistics(2, 1, 1, 1, 1, 0),
        Statistics(4, 1, 1, 8.5, pytest.approx(4), pytest.approx(np.std([1, 2.5, 8.5]))),
        Statistics(2, 0, 2.5, 8.5, 5.5, 3),
    ]


def test_a_shard_without_statistics_leaves_the_dataset_with_none():
    assert merge([{"c": Statistics(1, 0)}, None]) is None
