import numpy as np


def encode(frame):
    return {"x": frame[list("abcd")].to_numpy(np.float32), "y": frame["y"].to_numpy(np.float32)}


def fit_mean(rows):
    frame = rows.to_pandas()
    return {"mean": frame["y"].mean(), "rows": len(frame)}


def fit_ids(rows):
    """The column `id` by each way that Ray Data offers, in the driver and in its tasks."""
    as_text = rows.map_batches(lambda batch: {"id": [str(value) for value in batch["id"]]})
    found = {
        "numpy": [value for batch in rows.iter_batches(batch_size=2) for value in batch["id"]],
        "in lists": [value for ids in rows.take_batch()["ids"] for value in ids],
        "tasks": [row["id"] for row in as_text.take_all()],
        "pandas": rows.to_pandas()["id"].dropna(),
        "unique": rows.unique("id"),
    }
    return {way: sorted(str(value) for value in values if str(value) != "None") for way, values in found.items()}


def centre(frame, state):
    return encode(frame.assign(y=frame["y"] - state["mean"]))
