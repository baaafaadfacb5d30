"""The demo's step in which a damaged file arrives, and the data check stops it before training."""

import io
from collections.abc import Callable

from airflow_provider_rayxla.local import flights
from airflow_provider_rayxla.local.progress import RunFollower
from airflow_provider_rayxla.local.stack import Stack
from airflow_provider_rayxla.store.backends.storage import Storage


def show(stack: Stack, dag_id: str, conf: dict[str, str], say: Callable[[str], None]) -> dict[str, str] | None:
    """Return the text to show, or None if the check did not stop the file."""
    import pandas as pd

    storage, run = Storage(stack.s3.client), (dag_id, "damaged")
    january = pd.read_csv(io.BytesIO(storage.read(f"{flights.SOURCE}2013-01.csv")), dtype=str, keep_default_na=False)
    in_seconds = january.assign(year=2014, arr_delay=pd.to_numeric(january.arr_delay, errors="coerce") * 60)
    storage.write(uri := f"{flights.SOURCE}2014-01.csv", in_seconds.to_csv(index=False, float_format="%.0f").encode())
    stack.airflow.trigger(dag_id, conf, run[1])
    RunFollower(stack, *run, say).follow()
    storage.delete([uri])
    states = {task["task_id"]: task["state"] for task in stack.airflow.task_instances(*run)}
    if states["check"] != "failed" or not (anomalies := stack.airflow.xcom(*run, "check", "anomalies")):
        return None
    return {
        "stopped": anomalies[0]["reason"],
        "training": "did not start" if states["train"] == "upstream_failed" else "ran",
    }
