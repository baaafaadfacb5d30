import numpy as np


def encode(frame):
    """Rows to predict on have no label."""
    label = {"y": frame["y"].to_numpy(np.float32)} if "y" in frame else {}
    return {"x": frame[list("abcd")].to_numpy(np.float32), **label}
