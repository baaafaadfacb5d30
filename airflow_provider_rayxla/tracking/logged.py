"""Reading from the store what a training has logged, as the points and calls that MLflow takes."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from airflow_provider_rayxla.checkpoints.runs import Run
from airflow_provider_rayxla.protocol.codec import Json, from_json
from airflow_provider_rayxla.protocol.tracking import LOG_SUFFIX, Call, Point, as_value
from airflow_provider_rayxla.store.backends.base import Entry
from airflow_provider_rayxla.tracking.limits import key_for

# The history has the loss of every step, which would fill MLflow's database. Lightning logs every 50th.
_EVERY_STEP_UP_TO, _THEN_EVERY = 100, 50
_NAMES = {"loss": "step_loss", "loss (logged)": "loss"}


def history_after(run: Run, chunk_name: str) -> list[Entry]:
    entries = run.store.storage.list(f"{run.uri}/history/")
    return sorted((one for one in entries if one.uri.rpartition("/")[2] > chunk_name), key=lambda one: one.uri)


def points_in(run: Run, chunk: Entry) -> Iterator[Point]:
    body = run.store.read(chunk.uri, "history") or {}
    for name, series in body.get("series", {}).items():
        for step, value in series if name == "loss" or not body.get("has_mlflow_logger") else ():
            if name != "loss" or step <= _EVERY_STEP_UP_TO or step % _THEN_EVERY == 0:
                yield Point(_NAMES.get(name, name), as_value(value), step, int(chunk.modified * 1000))


def calls_of(run: Run) -> Iterator[Call]:
    """Those of the user's own logger, oldest first."""
    uris = (entry.uri for entry in run.store.storage.list(f"{run.mlflow_uri}/"))
    for uri in sorted(uri for uri in uris if uri.endswith(LOG_SUFFIX) and uri.rpartition("/")[0] == run.mlflow_uri):
        # The file may have been copied while its last line was being written.
        yield from (from_json(Call, json.loads(line)) for line in run.store.storage.read(uri).split(b"\n")[:-1])


def unsent(points: Iterable[Point], latest: Mapping[str, Json]) -> list[Point]:
    """The points beyond each metric's `latest` in MLflow, one for each step. A resumed run takes some steps again.

    A metric that is logged without a step stays at step 0, and is sent again when its value changes.
    """
    by_step = {(point.step, key_for(point.key)): point for point in points}
    return [
        replace(point, key=key)
        for (step, key), point in sorted(by_step.items(), key=lambda pair: pair[0])
        if key not in latest
        or step > int(latest[key].get("step", 0))
        or (step == int(latest[key].get("step", 0)) == 0 and point.value != latest[key].get("value"))
    ]
