"""The training job's driver. It loads what the workers share, and starts them. It avoids importing torch."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

from airflow_provider_rayxla.checkpoints.checkpoint import Checkpoint
from airflow_provider_rayxla.checkpoints.runs import FinishedRuns, Run
from airflow_provider_rayxla.cluster.runtime import object_store
from airflow_provider_rayxla.cluster.runtime.driver import Driver, say
from airflow_provider_rayxla.cluster.runtime.workers import Work, Workers
from airflow_provider_rayxla.cluster.train.payload import Payload
from airflow_provider_rayxla.protocol.codec import from_json
from airflow_provider_rayxla.protocol.errors import ConfigurationError, StoreError, name_some
from airflow_provider_rayxla.protocol.model import ModelSpec
from airflow_provider_rayxla.protocol.train import TrainResult, TrainSpec
from airflow_provider_rayxla.store.datasets import growth
from airflow_provider_rayxla.store.datasets.dataset import Dataset
from airflow_provider_rayxla.store.datasets.states import decode_state
from airflow_provider_rayxla.usercode.building import no_such_module


def _check_modules(model: ModelSpec) -> None:
    """Catch a mistyped module before any worker is asked for, and without importing it."""
    for argument in ("predictor",) if model.script else ("model", "collate", "datamodule", "predictor"):
        reference = getattr(model, argument)
        if reference and find_spec(top := reference.partition(":")[0].partition(".")[0]) is None:
            raise no_such_module(top, f"{argument}={reference!r}")


def _only_grew(driver: Driver, spec: TrainSpec) -> bool:
    """Whether the dataset's fitted state has each entry of the warm start's state at the same position."""
    assert spec.warm_start and spec.dataset_uri
    storage = driver.store.storage
    uri = Checkpoint.open(storage, spec.warm_start).own_record().state_uri or ""
    found = growth.compare(decode_state(storage.read(uri), uri), Dataset.open(storage, spec.dataset_uri).state)
    if found.moved and not spec.allow_state_change:
        raise ConfigurationError(
            f"The dataset's state does not extend that of warm_start: {name_some(found.moved, 3)}. The old weights "
            "would stand for other entries. Let `fit` keep those of `previous` in their places, and append new ones."
        )
    for what, places in (("grew", found.grown), ("has other statistics", found.changed), ("moved", found.moved)):
        if places:
            say(f"Since the warm start, the state {what}: {name_some(places, 20)}.")
    return not found.moved


def _payload(driver: Driver, spec: TrainSpec) -> Payload:
    references, records = object_store.load_arguments(driver, spec.model)
    return Payload(
        root=driver.store.root,
        job=replace(driver.spec, params={}),
        spec=replace(spec, model=replace(spec.model, object_args=records)),
        objects=references,
        started_at=driver.started_at,
    )


def _import_work() -> Work:
    from airflow_provider_rayxla.cluster.train.worker import work

    return work


def run(driver: Driver) -> TrainResult:
    spec = from_json(TrainSpec, driver.spec.params)
    driver.update(
        dataset_uri=spec.dataset_uri, run_uri=spec.run_uri, monitor=spec.monitor, strategy=spec.shape.strategy
    )
    # Show the run's curves at once, so that a retry has them while it waits for workers.
    stored = Run(driver.store, spec.run_uri)
    driver.update(artifacts_uri=stored.artifacts_uri, **stored.curves() or {})
    _check_modules(spec.model)
    spec = replace(spec, grows=_only_grew(driver, spec)) if spec.grows else spec
    workers = Workers(driver, spec.shape, spec.max_failures)
    result: TrainResult = workers.run(_import_work, partial(_payload, driver, spec))
    if spec.reuse_key:
        # If this write fails, a later `skip_if_unchanged` only trains again. The job's own result is written with
        # retries.
        with suppress(StoreError):
            FinishedRuns(driver.store).add(spec.reuse_key, result)
    return result
