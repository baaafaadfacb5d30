"""The evaluation job's driver."""

from functools import partial

from airflow_provider_rayxla.cluster.runtime.driver import Driver
from airflow_provider_rayxla.cluster.runtime.workers import Workers
from airflow_provider_rayxla.cluster.trainer import model_inputs
from airflow_provider_rayxla.protocol.codec import from_json
from airflow_provider_rayxla.protocol.evaluate import EvaluateResult, EvaluateSpec


def run(driver: Driver) -> EvaluateResult:
    spec = from_json(EvaluateSpec, driver.spec.params)
    payload = partial(model_inputs.payload, driver, spec, model_inputs.prepared_dataset(driver, spec))
    result: EvaluateResult = Workers(driver, spec.shape).run(f"{__package__}.worker", payload)
    return result
