"""`serving.py CHECKPOINT`: seconds per call of `predictor().predict`, and of the same work by hand."""

import io
import json
import statistics
import sys
import time

import pandas as pd
import torch

from airflow_provider_rayxla import open_checkpoint
from airflow_provider_rayxla.local import flights

sys.path.insert(0, str(flights.examples_folder() / "flights"))
import features

checkpoint = open_checkpoint(sys.argv[1])
predictor, model, state = checkpoint.predictor(), checkpoint.load_model(), checkpoint.state
as_text = pd.read_csv(io.BytesIO(flights.monthly_files()["2013-01.csv"])).drop(columns="arr_delay")
as_trained = as_text.assign(time_hour=pd.to_datetime(as_text["time_hour"]))


def by_hand(rows):
    frame = pd.DataFrame(rows) if isinstance(rows, list) else rows
    batch = {name: torch.from_numpy(values) for name, values in features.encode(frame, state).items()}
    with torch.inference_mode():
        return pd.DataFrame({name: values.numpy() for name, values in model.predict_step(batch).items()})


def median_seconds(rows, calls=300):
    assert predictor.predict(rows).equals(by_hand(rows))
    times = {predictor.predict: [], by_hand: []}
    for _ in range(calls):
        for function, seconds in times.items():
            start = time.perf_counter()
            function(rows)
            seconds.append(time.perf_counter() - start)
    return [statistics.median(seconds) for seconds in times.values()]


cases = {}
for count in (1, 1000):
    cases[f"{count},a DataFrame"] = as_trained.head(count)
    cases[f"{count},with a time as text"] = as_text.head(count)
    cases[f"{count},as dicts"] = json.loads(as_text.head(count).to_json(orient="records"))
print(json.dumps({name: median_seconds(rows) for name, rows in cases.items()}))
