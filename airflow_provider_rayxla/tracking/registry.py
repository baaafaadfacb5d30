"""MLflow's registry, in which a model has one version for each checkpoint that one of its aliases has named."""

import tempfile
from pathlib import Path

from airflow_provider_rayxla.checkpoints.checkpoint import Checkpoint
from airflow_provider_rayxla.protocol.codec import digest
from airflow_provider_rayxla.store.backends.storage import in_parallel
from airflow_provider_rayxla.store.models.aliases import Alias
from airflow_provider_rayxla.tracking import limits
from airflow_provider_rayxla.tracking.client import Client
from airflow_provider_rayxla.tracking.runs import MlflowRun

_CHECKPOINT_TAG = "rayxla.checkpoint"


def _key(checkpoint_uri: str) -> str:
    """It stays the same if the store is moved."""
    return digest(checkpoint_uri.rpartition("/runs/")[2])


def find_version(client: Client, model_name: str, checkpoint_uri: str) -> str | None:
    query = f"name = '{model_name}' AND tags.`{_CHECKPOINT_TAG}` = '{_key(checkpoint_uri)}'"
    found = next(client.search("model-versions/search", "model_versions", filter=query), None)
    return str(found["version"]) if found else None


def register(run: MlflowRun, model_name: str, checkpoint: Checkpoint) -> str:
    """Upload the exported model to its run, and only then make a version of it."""
    from airflow_provider_rayxla.models.export import export  # Every DAG would wait for this import.

    client, folder = run.client, f"model-{_key(checkpoint.uri)[:8]}"
    with tempfile.TemporaryDirectory(prefix="rayxla-") as scratch:
        model = export(checkpoint, Path(scratch, "model"))
        files = [path for path in model.rglob("*") if path.is_file()]
        in_parallel(lambda file: client.upload(run.info, file, f"{folder}/{file.relative_to(model)}"), files, threads=4)
    client.post("registered-models/create", name=model_name)
    tags = limits.fitting({_CHECKPOINT_TAG: _key(checkpoint.uri), "rayxla.checkpoint_uri": checkpoint.uri})
    source = f"{run.info['artifact_uri'].rstrip('/')}/{folder}"
    made = client.post(
        "model-versions/create", name=model_name, source=source, run_id=run.id, tags=limits.as_pairs(tags)
    )
    return str(made["model_version"]["version"])


def set_alias(client: Client, alias: Alias, version: str) -> str:
    """Returns the address of the version's page."""
    client.post("registered-models/alias", name=alias.model_name, alias=alias.name, version=version)
    return client.server.page(f"models/{alias.model_name}/versions/{version}")
