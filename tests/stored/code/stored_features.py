import numpy as np


def fit(rows):
    return {"means": rows.to_pandas()[list("abcd")].to_numpy(np.float32).mean(axis=0)}


def encode(frame, state):
    return {"x": frame[list("abcd")].to_numpy(np.float32) - state["means"], "y": frame["y"].to_numpy(np.float32)}
