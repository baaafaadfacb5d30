"""The prediction job's driver: Ray Data stages the predictions, and one file is published from them."""

import math
import tempfile
from pathlib import Path

import pyarrow.parquet as pq

from airflow_provider_rayxla.cluster.predict.actor import Piece, PredictingActor
from airflow_provider_rayxla.cluster.runtime import tasks
from airflow_provider_rayxla.cluster.runtime.driver import Driver
from airflow_provider_rayxla.cluster.runtime.workers import Workers
from airflow_provider_rayxla.cluster.trainer import model_inputs
from airflow_provider_rayxla.devices import get_device
from airflow_provider_rayxla.prediction import scoring
from airflow_provider_rayxla.protocol.codec import from_json
from airflow_provider_rayxla.protocol.errors import JobFailedError
from airflow_provider_rayxla.protocol.predict import PredictResult, PredictSpec
from airflow_provider_rayxla.rows import columns
from airflow_provider_rayxla.store.backends.storage import Storage, in_parallel
from airflow_provider_rayxla.store.datasets.dataset import Dataset

# S3 cannot rename a folder, so only a single object appears whole or not at all.
FILE_NAME = "predictions.parquet"


def _pieces(driver: Driver, dataset: Dataset, workers: int) -> list[Piece]:
    """Shards, cut up if there are too few of them to keep every worker busy."""
    shards = [shard for split in dataset.splits for shard in dataset.shards(split)]
    most = math.ceil(sum(shard.rows for shard in shards) / workers)
    runs = [(shard, start, min(shard.rows, start + most)) for shard in shards for start in range(0, shard.rows, most)]
    return [
        (*run, driver.store.uri("jobs", driver.spec.job_id, "staged", f"{at}.parquet")) for at, run in enumerate(runs)
    ]


def _publish(storage: Storage, staged: list[str], uri: str, driver: Driver) -> None:
    with tempfile.TemporaryDirectory(prefix="rayxla-") as folder:
        paths = [Path(folder, str(index)) for index in range(len(staged))]
        in_parallel(lambda pair: storage.download(*pair), zip(staged, paths, strict=True), threads=4)
        schema = columns.common_schema((("the predictions", pq.read_schema(p)) for p in paths), optional_columns=False)
        with pq.ParquetWriter(Path(folder, FILE_NAME), schema) as writer:
            for path in paths:
                writer.write_table(columns.conform(pq.ParquetFile(path).read(), schema))
                path.unlink()
                driver.advanced()
        storage.upload(Path(folder, FILE_NAME), uri)


def run(driver: Driver) -> PredictResult:
    spec, storage = from_json(PredictSpec, driver.spec.params), driver.store.storage
    dataset = model_inputs.prepared_dataset(driver, spec)
    assert dataset is not None
    total, uri = sum(map(dataset.rows, dataset.splits)), f"{spec.output}/{FILE_NAME}"
    result = PredictResult(spec.output, total, spec.checkpoint_uri)
    if storage.stat(uri):
        return result
    inputs = scoring.model_inputs(dataset.columns, total, spec.keep_columns, collated=bool(spec.model.collate))
    payload = model_inputs.payload(driver, spec, dataset)
    shape = spec.shape
    pieces, workers = _pieces(driver, dataset, shape.num_workers), Workers(driver, shape)
    resources = dict(get_device(shape.device).scaling(shape)["resources_per_worker"])
    options = {
        key: resources.pop(name)
        for key, name in (("num_cpus", "CPU"), ("num_gpus", "GPU"), ("memory", "memory"))
        if name in resources
    }
    if kind := shape.scaling_kwargs.get("accelerator_type"):
        options["accelerator_type"] = kind
    workers.expect()
    staged = tasks.on_actors(
        PredictingActor,
        (payload, inputs, pieces, workers.mailbox),
        len(pieces),
        shape.num_workers,
        resources=resources,
        **options,
    )
    done = 0
    for row in staged:
        done += int(row["rows"])
        driver.update(phase="predicting", done=done, total=total, unit="rows")
    if done != total:
        raise JobFailedError(f"There are {done} predictions for {total} rows, so none were published.")
    driver.update(phase="uploading")
    _publish(storage, [piece[3] for piece in pieces], uri, driver)
    in_parallel(lambda piece: storage.delete([piece[3]]), pieces)
    return result
