"""A vocabulary of shops that grows."""

import numpy as np
import pandas as pd


def append(rows, previous):
    return {"shops": list(dict.fromkeys([*(previous or {}).get("shops", []), *sorted(rows.to_pandas()["shop"])]))}


def sort(rows, previous):
    return {"shops": sorted(append(rows, previous)["shops"])}


def encode(frame, state):
    """0 is for a shop that the vocabulary lacks."""
    return {"shop": pd.Index(state["shops"]).get_indexer(frame["shop"]) + 1, "y": frame["sales"].to_numpy(np.float32)}
