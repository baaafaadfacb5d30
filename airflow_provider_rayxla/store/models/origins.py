"""Finding the tasks that a promoted model comes from. A promotion does not fail if they cannot be found."""

from contextlib import suppress

from airflow_provider_rayxla.protocol.checkpoint import CheckpointMetadata
from airflow_provider_rayxla.protocol.codec import Json, to_json
from airflow_provider_rayxla.protocol.errors import RayXLAError
from airflow_provider_rayxla.store.datasets.cache import Cache
from airflow_provider_rayxla.store.job_files import JobFiles
from airflow_provider_rayxla.store.root import Store


def origins(store: Store, record: CheckpointMetadata | None, job_id: str | None) -> Json:
    """The `_by` fields of a `Version`, as far as they are known. `job_id` is the job that measured the model."""
    found: Json = {"trained_by": to_json(record.airflow)} if record else {}
    with suppress(RayXLAError):
        if job_id and (job := JobFiles(store, job_id).spec()).kind == "evaluate":
            found["evaluated_by"] = to_json(job.task)
    with suppress(RayXLAError):
        if record and (uri := record.dataset_uri) and (home := Store.containing(store.storage, uri, "datasets")):
            found["prepared_by"] = Cache(home).maker(uri)
    return found
