"""The evaluation job's driver."""

from __future__ import annotations

from airflow_provider_rayxla.cluster.runtime.driver import Driver
from airflow_provider_rayxla.cluster.runtime.workers import Workers
from airflow_provider_rayxla.cluster.trainer import model_inputs
from airflow_provider_rayxla.protocol.codec import Json


def run(driver: Driver) -> Json:
    asked = driver.spec.params["asked"]
    payload = model_inputs.payload(driver, asked["checkpoint_uri"], model_inputs.prepared_dataset(driver))
    # The result names the dataset that was asked for, not a copy prepared for this model: promotion compares by it.
    return {**Workers(driver, payload.shape).run(f"{__package__}.worker", payload), **asked}
