import numpy as np


def fit(rows):
    return {"means": rows.to_pandas()[list("abcd")].to_numpy(np.float32).mean(axis=0)}


def encode(frame, state):
    return {"x": frame[list("abcd")].to_numpy(np.float32) - state["means"], "y": frame["y"].to_numpy(np.float32)}


def fit_scaler(rows):
    from sklearn.preprocessing import StandardScaler

    return {"scaler": StandardScaler().fit(rows.to_pandas()[["a"]].to_numpy())}


def scale(frame, state):
    return {"x": state["scaler"].transform(frame[["a"]].to_numpy())}
