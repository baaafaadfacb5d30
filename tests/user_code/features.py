import numpy as np


def encode(frame):
    return {"x": frame[list("abcd")].to_numpy(np.float32), "y": frame["y"].to_numpy(np.float32)}
