"""Features for "will this flight arrive over 15 minutes late?", from what is known before departure."""

import zlib

import numpy as np
import pandas as pd

CATEGORIES = ("carrier", "origin", "dest", "hour", "month", "weekday")
BUCKETS = 256


def _categories(flights):
    weekday = pd.to_datetime(flights[["year", "month", "day"]]).dt.weekday
    return flights.assign(weekday=weekday)[list(CATEGORIES)].astype(str)


def _encode(flights, codes_of):
    """Cancelled flights have no label, and are dropped. Coming flights have no such column, and are all kept."""
    labels = {}
    if "arr_delay" in flights:
        flights = flights.dropna(subset="arr_delay")
        labels["late"] = (flights["arr_delay"] > 15).to_numpy(np.float32)
    codes = [codes_of(name, values) for name, values in _categories(flights).items()]
    return {"codes": np.stack(codes, axis=1), **labels}


def fit_vocabulary(flights):
    """The values of each category in the training rows. `flights` is a Ray Dataset."""
    seen = {name: set() for name in CATEGORIES}
    for batch in flights.iter_batches(batch_format="pandas", batch_size=None):
        for name, values in _categories(batch).items():
            seen[name].update(values.unique())
    return {name: sorted(values) for name, values in seen.items()}


def extend_vocabulary(flights, previous):
    """Old values keep their places, and so their embeddings. New ones come after them."""
    found = fit_vocabulary(flights)
    return {name: list(dict.fromkeys([*(previous[name] if previous else []), *found[name]])) for name in found}


def encode(flights, state):
    """Each category as its place in the vocabulary, where 0 means unknown."""
    return _encode(flights, lambda name, values: pd.Index(state[name]).get_indexer(values) + 1)


def hash_categories(flights):
    return _encode(flights, lambda name, values: [zlib.crc32(value.encode()) % BUCKETS for value in values])
