import json
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from airflow_provider_rayxla.execution import lineage
from airflow_provider_rayxla.hooks.secret_names import may_be_secret_name
from airflow_provider_rayxla.jobs.packaging.environment import Environment, Secrets
from airflow_provider_rayxla.planning import facts
from airflow_provider_rayxla.planning.arguments import Arguments
from airflow_provider_rayxla.planning.plan import Inputs, Seen
from airflow_provider_rayxla.protocol.codec import to_json
from airflow_provider_rayxla.protocol.task import Record, TaskRef
from airflow_provider_rayxla.store.datasets.sources import fixed_part


def described(code=None, **given):
    environment = Environment(Path(), secrets=Secrets(may_be_name=may_be_secret_name, values=frozenset({"hunter2"})))
    seen = Seen(code=code or {})
    inputs = Inputs(
        Arguments(SimpleNamespace(**given)), environment, None, TaskRef("d", "r", "t"), Record(0), None, None, seen
    )
    return facts.of_task(inputs, given)


def test_arguments_are_flat_and_the_same_in_every_process():
    found = described(
        model=json.loads,
        model_kwargs="{'net': {'width': 8}, 'sizes': [1, 2], 'lr': None}",
        object_args={"table": np.zeros((2, 3)), "thing": object(), "limit": float("inf"), "id": 2**60},
        dataset={"dataset_uri": "s3://b/d.json", "job_id": "differs"},
        script=["train.py", "--lr=1"],
        checkpoint_every=timedelta(minutes=1),
    )

    assert found.arguments == {
        "model": "json:loads",
        "model_kwargs.net.width": 8,
        "model_kwargs.sizes": "[1, 2]",
        "object_args.table": "ndarray(2, 3)",
        "object_args.thing": "object",
        "object_args.limit": "inf",
        "object_args.id": str(2**60),
        "dataset": "s3://b/d.json",
        "script[0]": "train.py",
        "script[1]": "--lr=1",
        "checkpoint_every": "0:01:00",
    }


@pytest.mark.parametrize(
    "form",
    [list, tuple, pd.DataFrame, lambda rows: {"train": [{"name": "x"}], "val": rows}],
    ids=["records", "tuple", "DataFrame", "by split"],
)
def test_rows_as_source_count_by_their_content_and_stay_out_of_xcom(preprocess, form):
    def arguments(name):
        preprocess.plan(source=form([{"name": name}]))
        return preprocess.xcom["rayxla_facts"]["arguments"]

    one, again, other = map(arguments, ("first row", "first row", "other row"))

    assert one == again != other
    assert "first row" not in str(one)


@pytest.mark.parametrize(
    ("given", "shown"),
    [(np.int64(3), 3), (np.float32(0.5), 0.5), (np.float32("nan"), "nan"), ([*np.arange(2)], "[0, 1]"), (True, True)],
)
def test_a_number_from_numpy_is_shown_by_its_value(given, shown):
    found = described(model_kwargs={"swept": given}).arguments["model_kwargs.swept"]

    assert (found, type(found)) == (shown, type(shown))


def test_arguments_hold_no_secret():
    found = described(options={"password": "a1", "all": [{"password": "a1"}], "url": "https://u:a1@h/", "x": "hunter2"})

    assert "a1" not in str(found) and "hunter2" not in str(found) and len(found.arguments) == 4


@pytest.mark.parametrize(
    "large",
    [
        lambda last: {"text": "x" * 10**6 + last},
        lambda last: {"vocabulary": {**dict.fromkeys(map(str, range(10**5)), 1), "z": last}},
        lambda last: {
            f"a{at}": dict.fromkeys(map(str, range(200)), last if at == 9 else "x" * 200) for at in range(10)
        },
        lambda last: {"code": {**dict.fromkeys((f"{at}.py" for at in range(10**4)), "0" * 32), "z.py": last}},
    ],
)
def test_what_is_too_large_is_cut_and_a_change_in_the_rest_still_shows(large):
    one, other = (json.dumps(to_json(described(**large(last)))) for last in "ab")

    assert len(one) < 70_000 and one != other


@pytest.mark.parametrize(
    ("pattern", "name"),
    [
        ("s3://raw/days/dt=2026-*/*.csv", ("s3://raw", "days")),
        ("s3://raw/*.csv", ("s3://raw", "/")),
        ("gs://raw/days/", ("gs://raw", "days")),
        ("/data/a.csv", ("file", "/data/a.csv")),
        ("line@production", ("rayxla://models", "line/production")),
    ],
)
def test_lineage_names_a_source_by_its_fixed_part(pattern, name):
    assert lineage.dataset_name(fixed_part(pattern)) == name


def test_lineage_names_a_long_list_of_files_by_their_folder():
    files = [f"s3://raw/days/{day}/part.csv" for day in range(700)]

    assert lineage.few([*files, "s3://raw/more.csv"]) == ["s3://raw/days", "s3://raw/more.csv"]
