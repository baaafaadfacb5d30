"""A kept id is its own row's, or there is an error that says how to get it."""

import random

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from airflow_provider_rayxla.data.prepare.preparation import Preparer
from airflow_provider_rayxla.errors import ConfigurationError
from airflow_provider_rayxla.protocol.dataset import CARRIED, Recipe

pytestmark = pytest.mark.directory_store

GROUPS = pd.DataFrame({"group": [3, 1, 0, 2], "weight": [1.0, 2, 3, 4]})
# `x` passes through all of them unchanged, and so tells where a row came from.
STEPS = {
    "merge": lambda f: f.drop(columns="weight", errors="ignore").merge(GROUPS, on="group"),
    "merge from the right": lambda f: GROUPS[["group"]].merge(f, on="group"),
    "join": lambda f: f.drop(columns="weight", errors="ignore").join(GROUPS.set_index("group"), on="group"),
    "sort": lambda f: f.sort_values("y"),
    "sort by group": lambda f: f.sort_values("group", kind="stable"),
    "sort the index": lambda f: f.sort_index(),
    "renumber": lambda f: f.reset_index(drop=True),
    "filter": lambda f: f[f.y > 0.1],
    "filter a few": lambda f: f[f.y > 0.002],
    "drop the last": lambda f: f.iloc[:-1],
    "reverse": lambda f: f[::-1],
    "sample": lambda f: f.sample(frac=1, random_state=0),
    "shuffle anew": lambda f: f.sample(frac=1),
    "drop duplicates": lambda f: f.drop_duplicates("group"),
    "double": lambda f: pd.concat([f, f]),
    "regroup": lambda f: pd.concat([f[f.group > 1], f[f.group <= 1]], ignore_index=True),
    "center": lambda f: f.assign(centered=f.y - f.groupby("group").y.transform("mean")),
    "append columns": lambda f: pd.concat(
        [f.reset_index(drop=True), pd.DataFrame({f"z{f.shape[1]}": f.y.to_numpy()})], axis=1
    ),
    "index by group": lambda f: f.set_index(f.group.to_numpy()),
    "index by id": lambda f: f.set_index(f.id.to_numpy()) if "id" in f else f,
    "drop the id": lambda f: f.drop(columns="id", errors="ignore"),
}
ENDS = {
    "frame": lambda f: f,
    "features": lambda f: f[["x"]],
    "with the id": lambda f: f[[name for name in ("id", "x") if name in f]],
    "arrays": lambda f: {"x": f.x.to_numpy()},
}


def rows_of(count, seed=0):
    chance = np.random.default_rng(seed)
    ids = chance.permutation(count)
    return pa.table({"id": ids, "x": ids + 0.5, "y": chance.random(count), "group": chance.integers(0, 4, count)})


def kept(transform, rows):
    result = Preparer(Recipe(allow_batch_dependence=True), [], transform)(rows, ["id"])
    return (result[f"{CARRIED}id"].to_pylist(), [int(x) for x in result["x"].to_pylist()]) if len(result) else ([], [])


def put_back(frame, result):
    """A common way to give a merged or sorted frame its index again, which labels its rows wrongly."""
    return result.set_index(frame.index) if len(result) == len(frame) else result


@pytest.mark.parametrize("index_put_back", [False, True])
def test_no_chain_of_pandas_operations_pairs_an_id_with_another_row(index_put_back):
    refused = 0
    for seed in range(600):
        chance = random.Random(seed)
        names, end = chance.choices(list(STEPS), k=chance.randint(1, 4)), chance.choice(list(ENDS))

        def transform(given, names=names, end=end):
            frame = given
            for name in names:
                frame = STEPS[name](frame)
            return ENDS[end](put_back(given, frame) if index_put_back else frame)

        try:
            found, right = kept(transform, rows_of(chance.choice([1, 2, 3, 5, 17, 1000]), seed))
        except ConfigurationError as error:
            assert "return 'id' unchanged" in str(error)
            assert end in ("features", "arrays") or "drop the id" in names, (seed, names, end)
            refused += 1
        else:
            assert found == right, (seed, names, end)
    assert 0 < refused < 300, refused


@pytest.mark.parametrize("count", [2, 5, 1000])
@pytest.mark.parametrize(
    "transform",
    [
        lambda f: {"x": f.x.to_numpy(), "noise": np.float32(f.y)},
        lambda f: f[f.y > 0.1][["x"]],
        lambda f: f.sort_values("y")[["x"]].assign(lag=lambda g: g.x.shift(), noise=np.random.rand(len(f))),
        lambda f: pd.concat([f, f])[["x"]],
        lambda f: f.merge(GROUPS, on="group", how="left")[["x", "weight"]],
        lambda f: pd.concat([f[["x"]], pd.DataFrame({"z": f.y.to_numpy()})], axis=1),
        lambda f: GROUPS.merge(f, on="group").query("y > 0.1").drop(columns="id"),
        lambda f: f.sort_values("y").reset_index(drop=True).query("y > 0.1")[["id", "x"]],
        lambda f: f.assign(id=f.id % 2)[["id", "x"]],
        lambda f: {"x": f.x, "centered": f.y - f.y.mean()},
        lambda f: f.assign(step=f.y.diff(), nth=f.groupby("group").cumcount())[["x", "step", "nth"]],
        lambda f: f.drop_duplicates("group")[["x", "group"]],
        lambda f: pd.concat([f, f], ignore_index=True).query("x > 1").iloc[:-1][["id", "x"]],
        lambda f: f.merge(GROUPS, on="group", how="outer").dropna().set_index(f.index)[["id", "x"]],
    ],
)
def test_ordinary_transforms_are_traced_and_not_refused(transform, count):
    found, right = kept(transform, rows_of(count))

    assert found == right != []


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: GROUPS.merge(f, on="group").query("y > 0.002")[["x"]],
        lambda f: pd.DataFrame({"x": f.sort_values("y").x.to_numpy()}, index=f.index),
        lambda f: f.drop(columns="id").groupby("group").max().reset_index(drop=True),
        lambda f: {"x": f.assign(epoch=1.7e12 + f.y).sort_values("y")[["x", "epoch"]].to_numpy()},
        lambda f: f.sort_values("y", ignore_index=True).assign(id=lambda g: g.id.clip(upper=500))[["id", "x"]],
        lambda f: f.sort_values("y").reset_index(drop=True).query("y > 0.002")[["x"]],
        lambda f: f.sort_values("y").reset_index(drop=True).assign(id=lambda g: g.id * 2)[["id", "x"]],
    ],
)
def test_renumbered_rows_without_their_id_are_refused(transform):
    with pytest.raises(ConfigurationError, match="cannot be traced"):
        kept(transform, rows_of(1000))


@pytest.mark.parametrize("seed", range(10))
def test_an_aggregate_of_a_few_rows_gets_no_id(seed):
    with pytest.raises(ConfigurationError, match="cannot be traced"):
        kept(lambda f: f.drop(columns="id").groupby("group").max().reset_index(drop=True), rows_of(5, seed))


def test_a_column_that_the_transform_changed_is_kept_raw_by_way_of_the_id():
    def transform(frame):
        return frame.sort_values("y", ignore_index=True).assign(group=lambda g: g.group.clip(upper=1))[["id", "group"]]

    rows = rows_of(50)

    result = Preparer(Recipe(), [], transform)(rows, ["id", "group"])

    assert result[f"{CARRIED}group"].to_pylist() == rows.sort_by("y")["group"].to_pylist()
    with pytest.raises(ConfigurationError, match="'group', but the transform's rows cannot be traced"):
        Preparer(Recipe(), [], transform)(rows, ["group"])


@pytest.mark.parametrize("transform", [lambda f: f[f.y > 0.1][["x"]], lambda f: {"x": f.x.to_numpy()}])
def test_a_small_request_is_traced_with_one_more_call(transform):
    calls = []

    found, right = kept(lambda frame: calls.append(len(frame)) or transform(frame), rows_of(3))

    assert found == right != [] and len(calls) == 2


def test_a_shuffle_that_puts_the_old_index_back_is_refused():
    with pytest.raises(ConfigurationError, match="cannot be traced"):
        kept(lambda f: put_back(f, f.sample(frac=1))[["x"]].assign(noise=np.random.rand(len(f))), rows_of(100))
