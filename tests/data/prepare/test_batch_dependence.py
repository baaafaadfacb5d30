"""A transform whose result for a row depends on its batch is refused, and no other is."""

import random

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from airflow_provider_rayxla.data.prepare.preparation import Preparer
from airflow_provider_rayxla.errors import ConfigurationError
from airflow_provider_rayxla.protocol.dataset import Recipe
from tests.support.data import write_files

pytestmark = pytest.mark.directory_store

WEIGHTS = np.random.default_rng(0).normal(size=(2, 64)).astype(np.float32)


@pytest.fixture(autouse=True)
def seeded():
    np.random.seed(0), random.seed(0)


def rows_of(count):
    chance = np.random.default_rng(count)
    y = chance.normal(size=count)
    gaps = np.arange(count) == count * 2 // 3
    return pa.table(
        {
            "plane": [f"N{n}" for n in chance.integers(0, max(2, count // 3), count)],
            "x": chance.integers(100, 3000, count),
            "y": y,
            "gap": pa.array(y + 5, mask=gaps),
            "text": [" ".join(map(str, chance.integers(0, 999, chance.integers(3, 30)))) for _ in range(count)],
        }
    )


def packed(frame, pad=False):
    tokens = [int(word) for text in frame.text for word in text.split()]
    tokens += [0] * (-len(tokens) % 32) if pad else []
    return {"ids": np.array(tokens[: len(tokens) // 32 * 32], np.int64).reshape(-1, 32)}


def seeded_inside(frame):
    np.random.seed(0)
    return {"x": frame.x + np.random.normal(size=len(frame)), "y": frame.y}


DEPENDENT = {
    "lag": lambda f: f.assign(last=f.groupby("plane").x.shift()),
    "lag alone": lambda f: {"last": f.x.shift().fillna(0).to_numpy()},
    "lag, and rows without one dropped": lambda f: f.assign(last=f.groupby("plane").x.shift()).dropna(subset="last"),
    "lag of text": lambda f: f.assign(last=f.plane.shift()).dropna(subset="last")[["last", "x"]],
    "lag beside noise": lambda f: {"a": np.c_[f.x.shift(), np.random.rand(len(f))], "x": f.x},
    "lag beside noise, filtered": lambda f: f.assign(a=f.x.shift(), b=np.random.rand(len(f))).dropna(),
    "lag after a filter on text": lambda f: f[f.plane != "N1"].assign(last=lambda g: g.x.shift()),
    "lag after a filter on length": lambda f: f[f.text.str.len() > 70].assign(last=lambda g: g.x.shift()),
    "lag, and a random sample": lambda f: f.assign(last=f.x.shift())[np.random.rand(len(f)) < 0.7],
    "lag, and a sample from a fixed seed": lambda f: f.assign(last=f.x.shift()).sample(frac=0.7, random_state=0),
    "filter by the row before": lambda f: f[f.y.diff() > 0],
    "running sum": lambda f: f.assign(sum=f.y.cumsum()),
    "count in group": lambda f: {"n": f.groupby("plane").cumcount().to_numpy()},
    "row number": lambda f: f.assign(n=np.arange(len(f))),
    "size of the batch": lambda f: f.assign(n=len(f)),
    "centered": lambda f: {"x": f.y - f.y.mean()},
    "scaled": lambda f: {"x": f.x / f.x.max()},
    "one null filled with the mean": lambda f: {"x": f.gap.fillna(f.gap.mean())},
    "one null filled from above": lambda f: {"x": f.gap.ffill(), "y": f.y},
    "codes": lambda f: {"x": f.plane.astype("category").cat.codes},
    "dummies": lambda f: pd.get_dummies(f.plane.str[:2]),
    "quantile bins": lambda f: {"bin": pd.qcut(f.y, 4, labels=False), "x": f.x},
    "outliers dropped": lambda f: f[f.y < f.y.quantile(0.9)],
    "first of each": lambda f: f.drop_duplicates("plane"),
    "mean of each": lambda f: f.groupby("plane").x.mean().reset_index(),
    "rolling": lambda f: {"x": f.y.rolling(3, min_periods=1).mean()},
    "windows": lambda f: {"x": np.lib.stride_tricks.sliding_window_view(f.y.to_numpy(), 3)},
}
INDEPENDENT = {
    "as it is": lambda f: f,
    "filter": lambda f: f[f.y > 0],
    "filter that leaves nothing": lambda f: f[f.y > 100],
    "filter that fails when it leaves nothing": lambda f: {"x": np.stack([[x, x] for x in f.x[f.y > 0]])},
    "sorted": lambda f: f.sort_values("y").reset_index(drop=True),
    "shuffled": lambda f: f.sample(frac=1),
    "a row for each word": lambda f: f.assign(word=f.text.str.split()).explode("word")[["x", "word"]],
    "lists": lambda f: {"ids": [[int(word) for word in text.split()] for text in f.text]},
    "matrix product": lambda f: {"x": f[["x", "y"]].to_numpy(np.float32) @ WEIGHTS},
    "noise": lambda f: {"x": f.x + np.random.normal(size=len(f)), "y": f.y},
    "noise from a new generator": lambda f: {"x": f.x + np.random.default_rng().normal(size=len(f)), "y": f.y},
    "noise from a fixed seed": lambda f: {"x": f.x + np.random.default_rng(0).normal(size=len(f)), "y": f.y},
    "noise after seeding": seeded_inside,
    "rare flips": lambda f: {"x": [-x if random.random() < 1 / len(f) / 3 else x for x in f.x], "y": f.y},
    "filter and noise": lambda f: f[f.y > 0].assign(x=lambda g: g.x + np.random.rand(len(g))),
    "random half": lambda f: f.sample(frac=0.5),
    "half from a fixed seed": lambda f: f.sample(frac=0.5, random_state=0),
    "filter, then a fixed seed's sample": lambda f: f[f.y > -0.5].sample(frac=0.5, random_state=0),
    "fewer negatives": lambda f: pd.concat([f[f.y > 0], f[f.y <= 0].sample(frac=0.2, random_state=0)]),
    "filter, then a fixed seed's noise": lambda f: INDEPENDENT["noise from a fixed seed"](f[f.y > -0.5]),
    "random filter": lambda f: f[np.random.rand(len(f)) < 0.5],
    "packing": packed,
    "packing with padding": lambda f: packed(f, pad=True),
    "texts joined in fours": lambda f: {"text": [" ".join(f.text[at : at + 4]) for at in range(0, len(f), 4)]},
}


@pytest.mark.parametrize("count", [40, 5000])
@pytest.mark.parametrize("name", DEPENDENT)
def test_a_transform_that_looks_at_other_rows_is_refused_with_the_ways_out(name, count):
    with pytest.raises(ConfigurationError, match=r"other rows of its batch.*group_by.* fit.*allow_batch_dependence"):
        Preparer(Recipe(), [], DEPENDENT[name])(rows_of(count))


@pytest.mark.parametrize("count", [5, 40, 5000])
@pytest.mark.parametrize("name", INDEPENDENT)
def test_filtering_augmentation_and_packing_keep_working(name, count):
    results = []
    for allowed in (False, True):
        np.random.seed(1), random.seed(1)
        results.append(Preparer(Recipe(allow_batch_dependence=allowed), [], INDEPENDENT[name])(rows_of(count)))

    assert results[0].shape == results[1].shape


def test_a_lag_in_a_few_rows_is_found_whichever_of_them_a_random_sample_keeps():
    for _ in range(30):
        with pytest.raises(ConfigurationError, match="its result for 'last'"):
            Preparer(Recipe(), [], DEPENDENT["lag, and a random sample"])(rows_of(40))


@pytest.mark.parametrize("seed", range(3))
def test_a_lag_is_found_among_very_many_customers(seed):
    chance = np.random.default_rng(seed)
    rows = pa.table({"plane": chance.integers(0, 10**6, 20_000), "x": chance.random(20_000)})

    with pytest.raises(ConfigurationError, match="its result for 'last'"):
        Preparer(Recipe(), [], DEPENDENT["lag"])(rows)


def test_a_null_that_first_comes_in_a_late_batch_is_checked():
    prepare, rows = Preparer(Recipe(), [], DEPENDENT["one null filled with the mean"]), rows_of(30)
    for _ in range(20):
        prepare(rows[:15])

    with pytest.raises(ConfigurationError, match="its result for 'x'"):
        prepare(rows[15:])


def test_the_check_adds_few_calls_to_many_batches():
    calls = []
    prepare, rows = Preparer(Recipe(), [], lambda f: calls.append(len(f)) or f), rows_of(20)
    for _ in range(500):
        prepare(rows)

    assert len(calls) < 600


@pytest.mark.parametrize("at_once", [True, False])
def test_a_lag_is_found_although_each_file_has_one_row_of_each_shop(preprocess, raw, at_once):
    write_files(preprocess.folder / "code", {"t.py": "def f(b): return b.assign(last=b.groupby('shop').sales.shift())"})
    arguments = {"source": raw.prefix, "transform": "t:f"}
    raw("1.csv", b"shop,sales\na,1\nb,2\n")
    if not at_once:
        preprocess(**arguments)
    raw("2.csv", b"shop,sales\na,3\nb,4\n")

    with pytest.raises(ConfigurationError, match="its result for 'last'"):
        preprocess(**arguments)
    assert preprocess(**arguments, allow_batch_dependence=True)["rows_by_split"] == {"train": 4}
    with pytest.raises(ConfigurationError, match="its result for 'last'"):
        preprocess(**arguments)
