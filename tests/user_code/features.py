import numpy as np


def encode(frame):
    return {"x": frame[list("abcd")].to_numpy(np.float32), "y": frame["y"].to_numpy(np.float32)}


def fit_mean(rows):
    frame = rows.to_pandas()
    return {"mean": frame["y"].mean(), "rows": len(frame)}


def centre(frame, state):
    return encode(frame.assign(y=frame["y"] - state["mean"]))
