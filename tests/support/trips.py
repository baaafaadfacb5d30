"""Daily files of made-up flights and an hourly table of weather, for joins and features across rows."""

import io

import numpy as np
import pandas as pd

START = pd.Timestamp("2026-03-01").as_unit("us")


def day(number, rows=60, planes=25, seed=0):
    """Departures are on the hour and in no order, so a plane may have two at once."""
    chance = np.random.default_rng([seed, number])
    return pd.DataFrame(
        {
            "id": np.arange(rows) + 1000 * number,
            "plane": [f"N{n}" for n in chance.integers(0, planes, rows)],
            "origin": chance.choice(["EWR", "JFK", "LGA"], rows),
            "at": START + pd.to_timedelta(24 * number + chance.integers(5, 23, rows), unit="h"),
            "distance": chance.integers(100, 3000, rows),
            "delay": chance.integers(-20, 90, rows),
        }
    )


def weather(number):
    hours = START + pd.to_timedelta(24 * number + np.arange(0, 24, 2), unit="h")
    table = pd.MultiIndex.from_product([["EWR", "JFK", "LGA"], hours], names=["origin", "at"]).to_frame(index=False)
    return table.assign(temp=np.random.default_rng(number).normal(10, 5, len(table)).round(2))


def upload(raw, name, frame):
    if name.endswith(".csv"):
        return raw(name, frame.to_csv(index=False).encode())
    frame.to_parquet(buffer := io.BytesIO(), index=False)
    return raw(name, buffer.getvalue())


def upload_days(raw, numbers, folder="flights", make=day, format="parquet"):
    """Returns all their rows, in the files' order."""
    frames = {number: make(number) for number in numbers}
    for number, frame in frames.items():
        upload(raw, f"{folder}/{number:03}.{format}", frame)
    return pd.concat(frames.values(), ignore_index=True)


def all_rows(preprocess, result):
    dataset = preprocess.open(result)
    frames = [
        dataset.to_arrow(split).to_pandas().assign(split=split) for split in dataset.splits if dataset.rows(split)
    ]
    return pd.concat(frames).sort_values("id", kind="stable", ignore_index=True)


def assert_same(found, expected):
    expected = expected.sort_values("id", kind="stable", ignore_index=True)
    pd.testing.assert_frame_equal(found[list(expected)], expected, check_dtype=False, check_exact=True)
