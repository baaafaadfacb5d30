"""Transforms of the rows of tests/support/trips.py. The tests also call them on whole tables, as the oracle."""

import numpy as np
import pandas as pd

WINDOW = pd.Timedelta(days=2)


def whole_past(f):
    by_plane = f.groupby("plane")
    return f.assign(last=by_plane.distance.shift(), nth=by_plane.cumcount(), next=by_plane.distance.shift(-1))


def window(f, days=2):
    by_plane = f.groupby("plane")
    recent = by_plane["at"].diff() <= WINDOW
    sums = by_plane.rolling(f"{days}D", on="at").distance.sum()
    return f.assign(last=by_plane.distance.shift().where(recent), sum=sums.to_numpy())


def lag(f):
    return f.assign(last=f.groupby("plane").distance.shift())


def count(f):
    return f.assign(nth=f.groupby("plane").cumcount())


def largest(f):
    return f.assign(most=f.groupby("plane").distance.cummax())


def events(f):
    return f.assign(events=f.groupby("plane").delay.cumsum())


def share(f):
    return pd.DataFrame({"x": f.distance / f.groupby("plane").distance.transform("sum")})


def future(f):
    return f.assign(next=f.groupby("plane").distance.shift(-1))


def across_groups(f):
    return f.assign(last=f.distance.shift())


def centered(f):
    return f.assign(x=f.distance - f.distance.mean())


def as_arrays(f):
    return {name: values.to_numpy() for name, values in window(f)[["id", "last", "sum"]].items()}


def filtered_and_sorted(f):
    return window(f).query("delay > 0").sort_values("distance")[["id", "last", "sum"]]


def merged(f):
    return pd.DataFrame({"origin": ["LGA", "EWR"], "n": [1, 2]}).merge(window(f), on="origin").drop(columns="origin")


def doubled(f):
    return pd.concat([window(f), window(f).assign(sum=0)])[["id", "last", "sum"]]


def noisy(f):
    return window(f).assign(noise=np.random.default_rng().normal(size=len(f)))


def untraceable(f):
    return {"last": window(f)["last"].dropna().to_numpy()}


def reversed_arrays(f):
    return {"last": window(f)["last"].to_numpy()[np.lexsort([-np.arange(len(f)), f.plane.to_numpy(str)])]}


def per_plane(f):
    return f.groupby("plane").agg(id=("id", "sum"), total=("distance", "sum")).reset_index(drop=True)


def for_a_model(f):
    """The label of a plane's last flight is a feature, and the flight's own is null when it is predicted."""
    by_plane = f.groupby("plane")
    last = by_plane.delay.shift().where(by_plane["at"].diff() <= WINDOW).fillna(0)
    mean = by_plane.rolling("2D", on="at").temp.mean().to_numpy()
    return {"x": np.c_[f.id, last, mean, f.temp], "y": f.delay.to_numpy(float)}


def fit(rows):
    return sorted(rows.to_pandas().id.tolist())


def with_state(f, state):
    return whole_past(f).assign(fitted=f.id.isin(state))
