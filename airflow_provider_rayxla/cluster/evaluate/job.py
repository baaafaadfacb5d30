"""The evaluation job's driver."""

from __future__ import annotations

from airflow_provider_rayxla.cluster import inference
from airflow_provider_rayxla.cluster.driver import Driver
from airflow_provider_rayxla.cluster.workers import Workers
from airflow_provider_rayxla.specs import Json


def run(driver: Driver) -> Json:
    asked = driver.spec.params["asked"]
    payload = inference.payload(driver, asked["checkpoint_uri"], inference.prepared_dataset(driver))
    # The result names the dataset that was asked for, not a copy prepared for this model: promotion compares by it.
    return {**Workers(driver, payload.shape).run(f"{__package__}.worker", payload), **asked}
