"""The document that holds a `RowsProof`."""

from airflow_provider_rayxla.protocol.codec import from_json, to_json
from airflow_provider_rayxla.protocol.errors import StoreError
from airflow_provider_rayxla.protocol.proof import RowsProof
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.store.root import Store


def put(store: Store, proof: RowsProof) -> str:
    data = store.encode("proof", to_json(proof))
    return store.put(store.content_uri("uploads", data, "/proof.json"), data)


def read(storage: Storage, uri: str) -> RowsProof:
    store = Store.containing(storage, uri, "uploads")
    body = store.read(uri, "proof") if store else None
    if body is None:
        raise StoreError(f"The model's proof {uri} is gone. To use the model unchecked, pass allow_changed_model=True.")
    return from_json(RowsProof, body)
