"""The prediction job's driver: actors write each piece's predictions, which are then published together."""

import json
from dataclasses import replace

from airflow_provider_rayxla.cluster.predict import pieces
from airflow_provider_rayxla.cluster.predict.actor import PredictingActor
from airflow_provider_rayxla.cluster.predict.parts import Parts
from airflow_provider_rayxla.cluster.predict.single_file import SingleFile
from airflow_provider_rayxla.cluster.runtime import tasks
from airflow_provider_rayxla.cluster.runtime.driver import Driver
from airflow_provider_rayxla.cluster.runtime.lone_worker import actor_options
from airflow_provider_rayxla.cluster.runtime.workers import Workers
from airflow_provider_rayxla.cluster.trainer import model_inputs
from airflow_provider_rayxla.models import scoring
from airflow_provider_rayxla.protocol.codec import from_json
from airflow_provider_rayxla.protocol.errors import JobFailedError
from airflow_provider_rayxla.protocol.predict import PredictResult, PredictSpec
from airflow_provider_rayxla.protocol.profiles import Profile, merge
from airflow_provider_rayxla.store.datasets import profiles
from airflow_provider_rayxla.store.datasets.dataset import Dataset


def _recorded(driver: Driver, dataset: Dataset, result: PredictResult, outputs: list[Profile]) -> PredictResult:
    """Store the statistics of the inputs and the outputs, for a data check."""
    store, record = driver.store, dataset.record
    inputs = profiles.read_index(store.storage, record.profiles_uri) or profiles.Index(
        profiles.listed(record.sources, {})
    )
    needed = {*record.recipe.feature_columns, *record.recipe.preparation.key_columns}
    names = [column.name for column in record.raw or [] if not record.recipe.feature_columns or column.name in needed]
    uri = profiles.add_prediction(store, inputs, merge(outputs), result.predictions_uri, result.checkpoint_uri, names)
    return replace(result, rows=sum(output.rows for output in outputs), statistics_uri=uri)


def run(driver: Driver) -> PredictResult:
    spec = from_json(PredictSpec, driver.spec.params)
    dataset = model_inputs.prepared_dataset(driver, spec)
    assert dataset is not None
    total, shape = sum(map(dataset.rows, dataset.splits)), spec.shape
    output = SingleFile(driver, spec) if spec.single_file else Parts(driver, spec.output)
    result = PredictResult(spec.output, total, spec.checkpoint_uri, spec.model_version, dataset.record.join_results)
    if output.is_published():
        return _recorded(
            driver, dataset, result, pieces.profile_files(driver.store.storage, output.files(), spec.keep_columns)
        )
    if spec.all_at_once:
        model_inputs.check_fits_at_once(dataset, dataset.splits, "If its rows are independent, give global_batch_size.")
    inputs = scoring.model_inputs(
        dataset.columns,
        spec.keep_columns,
        collated=bool(spec.model.collate or spec.predictor),
        of_script=bool(spec.model.script),
    )
    payload = model_inputs.payload(driver, spec, dataset)
    runs = pieces.cut(dataset, shape.num_workers, all_at_once=spec.all_at_once)
    uris, workers = output.begin(len(runs)), Workers(driver, shape, may_be_alone=True)
    workers.expect()
    arguments = payload, inputs, dict(zip(uris, runs, strict=True)), workers.mailbox
    written, outputs, done = {}, [], 0
    for row in tasks.on_actors(PredictingActor, arguments, len(runs), shape.num_workers, **actor_options(shape)):
        file = pieces.Written(str(row["uri"]), int(row["rows"]), int(row["size"]), str(row["schema"]))
        outputs.append(Profile.from_json(json.loads(row["profile"])))
        written[file.uri], done = file, done + file.rows
        driver.update(phase="predicting", done=min(done, total), total=total, unit="rows")
    # A predictor class may give more or fewer predictions than it gets rows, as a forecaster does.
    if done != total and not spec.predictor:
        raise JobFailedError(f"There are {done} predictions for {total} rows, so none were published.")
    driver.update(phase="uploading")
    output.publish([written[uri] for uri in uris])
    return _recorded(driver, dataset, result, outputs)
