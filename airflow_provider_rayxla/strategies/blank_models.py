"""The name under which a job's Trainer gets `accept_meta_models`."""

from airflow_provider_rayxla.strategies.deferred import accept_meta_models as accept

__all__ = ["accept"]
