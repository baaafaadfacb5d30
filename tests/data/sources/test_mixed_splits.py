"""`split_hash_by` over files that have its column in different types."""

from datetime import date, timedelta
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pytest

from airflow_provider_rayxla.checkpoints.seen_rows import why_seen
from airflow_provider_rayxla.data.sources.splits import assign
from airflow_provider_rayxla.errors import DataError
from tests.support.predicting import Models

IDS = [10**18 + 7919 * number for number in range(100)]
BY_USER = {"splits": {"train": 0.5, "val": 0.5}, "split_hash_by": ["user"]}


def csv(values):
    return "\n".join(map(str, ["user", *values])).encode()


def users(dataset, split):
    return {str(user) for user in dataset.to_arrow(split)["user"].to_pylist()} - {"guest"}


def released_val(values):
    places = assign(pa.table({"user": values}), BY_USER["splits"], ["user"])
    return {str(value) for value, place in zip(values, places, strict=True) if place}


@pytest.mark.parametrize("other", ["text", "decimal"])
def test_a_user_is_in_the_split_of_their_integer_id_once_files_have_mixed_types(preprocess, raw, other):
    values = list(map(str if other == "text" else Decimal, IDS))
    if other == "text":
        raw("a.csv", csv([*values, "guest"]))
    else:
        raw("a.parquet", pd.DataFrame({"user": values}).to_parquet())
    alone = preprocess.open(preprocess(source=raw.prefix, **BY_USER))
    raw("b.csv", csv(IDS))

    both = preprocess.open(preprocess(source=raw.prefix, **BY_USER))

    assert users(alone, "val") == released_val(values) != released_val(IDS)
    assert users(both, "val") == released_val(IDS)
    assert not users(both, "train") & users(both, "val")
    assert preprocess(source=raw.prefix, **BY_USER)["cache"] == "hit"


def test_an_earlier_model_is_evaluated_on_the_datasets_own_split(preprocess, raw):
    models = Models(preprocess)
    checkpoint = models.train(raw("a.csv", csv([*IDS, "guest"])), "{'user': f.user}", **BY_USER)
    raw("b.csv", csv(IDS))

    evaluated = models.evaluated_rows(checkpoint, preprocess(source=raw.prefix, **BY_USER), "val")

    assert users(evaluated, "val") == released_val(IDS)


def test_keys_whose_text_does_not_tell_their_value_are_refused_with_a_way_out(preprocess, raw):
    days = [f"{date(2024, 1, 1) + timedelta(number):%d.%m.%Y}" for number in range(50)]
    source = [raw("a.csv", csv(days)), raw("b.csv", csv([*days, "guest"]))]

    with pytest.raises(DataError, match=r"a\.csv: split_hash_by cannot keep .*'column_types': \{'user': 'string'\}"):
        preprocess(source=source, **BY_USER)
    dataset = preprocess.open(preprocess(source=source, read_options={"column_types": {"user": "string"}}, **BY_USER))
    assert not users(dataset, "train") & users(dataset, "val")


@pytest.mark.parametrize(("first", "moves"), [("a.csv", True), ("b.csv", False)])
def test_rows_that_mixed_types_moved_out_of_training_count_as_seen(preprocess, raw, first, moves):
    files = {"a.csv": raw("a.csv", csv([*IDS, "guest"])), "b.csv": raw("b.csv", csv(IDS))}
    record = Models(preprocess).train(files[first], "{'user': f.user}", **BY_USER).record

    dataset = preprocess.open(preprocess(source=raw.prefix, **BY_USER))

    assert bool(why_seen(preprocess.storage, record, dataset.uri, dataset.record, "val")) == moves
