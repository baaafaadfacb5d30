"""Features for "will this flight be late?", from the weather and from the same plane's last flight."""

import numpy as np
import pandas as pd

# The DAG's lookback must be at least this long.
RECENT = pd.Timedelta(days=2)
WEATHER = ["wind_speed", "precip", "visib"]


def fit(flights):
    """`flights` is a Ray Dataset of the training rows, which have the joined columns too."""
    return {name: [flights.mean(name), flights.std(name) or 1] for name in WEATHER}


def encode(flights, state):
    """A batch has many planes, each with its flights in order. `arr_delay` is null in the flights to predict."""
    by_plane = flights.groupby("tailnum")
    rest = by_plane["time_hour"].diff()
    is_recent = rest <= RECENT
    features = [
        by_plane["arr_delay"].shift().where(is_recent).clip(-30, 180).fillna(0) / 60,
        (rest / RECENT).where(is_recent, 1),
        flights["hour"] / 12 - 1,
        *(((flights[name] - mean) / deviation).fillna(0) for name, (mean, deviation) in state.items()),
    ]
    # A cancelled flight has no delay, and counts as late.
    late = ~(flights["arr_delay"] <= 15)
    return {"x": np.stack(features, axis=1).astype(np.float32), "late": late.to_numpy(np.float32)}
