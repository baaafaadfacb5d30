"""What a run leaves for its predictor class. It is written after the script has ended, and so after the checkpoint."""

from contextlib import suppress

from airflow_provider_rayxla.checkpoints.checkpoint import Checkpoint
from airflow_provider_rayxla.protocol.codec import from_json, to_json
from airflow_provider_rayxla.protocol.errors import ConfigurationError, StoreAccessError
from airflow_provider_rayxla.protocol.model import PredictorRecord
from airflow_provider_rayxla.protocol.proof import RowsProof
from airflow_provider_rayxla.store.root import Store


def record_uri(checkpoint_uri: str) -> str:
    run, _, name = checkpoint_uri.rpartition("/checkpoints/")
    return f"{run}/predictors/{name}.json"


def proof_uri(checkpoint_uri: str) -> str:
    return record_uri(checkpoint_uri).removesuffix(".json") + ".proof.json"


def _store_of(checkpoint: Checkpoint) -> Store:
    checkpoint.own_record()
    store = Store.containing(checkpoint.storage, checkpoint.uri, "runs")
    assert store is not None
    return store


def find(checkpoint: Checkpoint) -> PredictorRecord | None:
    """The checkpoint's predictor class, or None if it was trained without one."""
    if body := _store_of(checkpoint).read(record_uri(checkpoint.uri), "predictor"):
        return from_json(PredictorRecord, body)
    if reference := checkpoint.own_record().predictor:
        raise ConfigurationError(
            f"The predictor {reference} needs the files that its run wrote, and {checkpoint.uri} has none. Use the "
            "checkpoint_uri or the last_checkpoint_uri of a training that ran to its end."
        )
    return None


def publish(checkpoint: Checkpoint, record: PredictorRecord, proof: RowsProof | None) -> None:
    """An earlier attempt's record stays, since a task may have used it."""
    store = _store_of(checkpoint)
    if store.create(record_uri(checkpoint.uri), "predictor", to_json(record)) and proof:
        add_proof(checkpoint, proof)


def find_proof(checkpoint: Checkpoint) -> RowsProof | None:
    body = _store_of(checkpoint).read(proof_uri(checkpoint.uri), "proof")
    return from_json(RowsProof, body) if body else None


def add_proof(checkpoint: Checkpoint, proof: RowsProof) -> None:
    """Only the first proof counts. A model in a store that this job may only read stays without one."""
    with suppress(StoreAccessError):
        _store_of(checkpoint).create(proof_uri(checkpoint.uri), "proof", to_json(proof))
