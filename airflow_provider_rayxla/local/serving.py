"""The demo's last step: the promoted model answers for raw flights, in a batch job and in this process."""

import io
import os
from collections.abc import Callable

from airflow_provider_rayxla.local import flights
from airflow_provider_rayxla.local.isolation import GUARDS, is_foreign
from airflow_provider_rayxla.local.progress import RunFollower
from airflow_provider_rayxla.local.stack import RAW_BUCKET, Stack
from airflow_provider_rayxla.opening import open_checkpoint
from airflow_provider_rayxla.store.backends.storage import Storage

_RUN = ("predict_flights", "third")
_FLIGHTS = 1000


def compare(stack: Stack, say: Callable[[str], None]) -> dict[str, str] | None:
    """Return the text to show, or None if the batch job failed or its predictions differ from this process's."""
    import pandas as pd

    storage = Storage(stack.s3.client)
    december = pd.read_csv(io.BytesIO(storage.read(f"{flights.SOURCE}2013-12.csv")))
    coming = december.tail(_FLIGHTS).drop(columns=["dep_time", "dep_delay", "arr_time", "arr_delay", "air_time"])
    storage.write(f"s3://{RAW_BUCKET}/upcoming/flights.csv", coming.to_csv(index=False).encode())
    stack.airflow.trigger(_RUN[0], {"device": "cpu"}, _RUN[1])
    if not RunFollower(stack, *_RUN, say).follow():
        return None
    folder = stack.airflow.xcom(*_RUN, "predict")["predictions_uri"]
    batch = pd.read_parquet(io.BytesIO(storage.read(f"{folder}/predictions.parquet")))

    # A real service has the store's keys in its environment. Remove the user's own variables, so that they are not used
    # instead.
    for name in list(filter(is_foreign, os.environ)):
        del os.environ[name]
    os.environ.update({**GUARDS, **stack.s3.env})
    predictor = open_checkpoint("delay@production", store=stack.store).predictor()
    served = predictor.predict(coming, keep_columns=["carrier", "flight", "time_hour"])
    if not served.equals(batch):
        say(f"The predictor's answers differ from the batch job's:\n{served.compare(batch)}")
        return None
    worst = served.loc[served["chance_late"].idxmax()]
    return {
        "predictions": folder,
        "predictor()": f"equal to the batch job for all {len(served):,} flights",
        "most likely late": f"{worst['carrier']} {worst['flight']}, with a chance of {worst['chance_late']:.2f}",
    }
