"""Features for "will this flight arrive over 15 minutes late?", from what is known before departure."""

import numpy as np
import pandas as pd

CATEGORIES = ("carrier", "origin", "dest", "hour", "month", "weekday")


def _categories(flights):
    weekday = pd.to_datetime(flights[["year", "month", "day"]]).dt.weekday
    return flights.assign(weekday=weekday)[list(CATEGORIES)].astype(str)


def fit_vocabulary(flights):
    """The values of each category in the training rows. `flights` is a Ray Dataset."""
    seen = {name: set() for name in CATEGORIES}
    for batch in flights.iter_batches(batch_format="pandas", batch_size=None):
        for name, values in _categories(batch).items():
            seen[name].update(values.unique())
    return {name: sorted(values) for name, values in seen.items()}


def encode(flights, state):
    """Each category as its place in the vocabulary, where 0 means unknown. Cancelled flights have no label."""
    flights = flights.dropna(subset="arr_delay")
    codes = [pd.Index(state[name]).get_indexer(values) + 1 for name, values in _categories(flights).items()]
    return {"codes": np.stack(codes, axis=1), "late": (flights["arr_delay"] > 15).to_numpy(np.float32)}
