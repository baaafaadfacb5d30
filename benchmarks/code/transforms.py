import zlib

import numpy as np


def featurize(frame):
    """Signed logs and ranks of 64 numbers, and hashed words of a text."""
    numbers = frame[[f"f{n}" for n in range(64)]].to_numpy(np.float32)
    logs = np.sign(numbers) * np.log1p(np.abs(numbers))
    ranks = numbers.argsort(axis=1).argsort(axis=1)[:, :8].astype(np.int8)
    words = frame["text"].str.lower().str.findall(r"\w+")
    tokens = np.array([[zlib.crc32(word.encode()) % 65536 for word in row] for row in words], np.int32)
    return {"id": frame["id"].to_numpy(np.int64), "x": logs, "ranks": ranks, "tokens": tokens}


def weekly(flights):
    """The weather, and the same plane's flights in the week before."""
    week = flights.groupby("tailnum").rolling("7D", on="time_hour", closed="left")[["arr_delay", "distance"]]
    means, counts = week.mean(), week.count()
    columns = [means.arr_delay, means.distance, counts.distance, flights.temp, flights.wind_speed, flights.hour]
    return {"x": np.stack(columns, axis=1).astype(np.float32), "late": (flights.arr_delay > 15).to_numpy(np.float32)}
