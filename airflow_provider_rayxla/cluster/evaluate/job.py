"""The evaluation job's driver."""

from functools import partial

from airflow_provider_rayxla.cluster.runtime.driver import Driver
from airflow_provider_rayxla.cluster.runtime.workers import Work, Workers
from airflow_provider_rayxla.cluster.trainer import model_inputs
from airflow_provider_rayxla.protocol.codec import from_json
from airflow_provider_rayxla.protocol.evaluate import EvaluateResult, EvaluateSpec


def _import_work() -> Work:
    from airflow_provider_rayxla.cluster.evaluate.worker import work

    return work


def run(driver: Driver) -> EvaluateResult:
    spec = from_json(EvaluateSpec, driver.spec.params)
    dataset = model_inputs.prepared_dataset(driver, spec)
    if spec.predictor and dataset:
        model_inputs.check_fits_at_once(dataset, [spec.asked.split], "Evaluate on a smaller split.")
    payload = partial(model_inputs.payload, driver, spec, dataset)
    result: EvaluateResult = Workers(driver, spec.shape).run(_import_work, payload)
    return result
