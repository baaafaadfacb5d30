"""A transform's proof: a few raw rows, and what it made of them when a dataset was prepared."""

from functools import partial

import numpy as np
import pyarrow as pa

from airflow_provider_rayxla.data.prepare.preparation import Preparer
from airflow_provider_rayxla.protocol.dataset import Packages
from airflow_provider_rayxla.protocol.proof import RowsProof
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.store.models import proofs
from airflow_provider_rayxla.store.root import Store
from airflow_provider_rayxla.usercode import dependencies, replay

_MOST_ROWS = 32
_WANTED_BYTES = 256 << 10


def sample_of(rows: pa.Table) -> pa.Table:
    """Evenly spaced rows. There are fewer if they are large, as images are."""
    count = min(len(rows), _MOST_ROWS, max(1, _WANTED_BYTES * len(rows) // max(rows.nbytes, 1)))
    return rows.take(np.linspace(0, len(rows) - 1, count).astype(np.int64))


def record(store: Store, preparer: Preparer, rows: pa.Table, used: Packages) -> str | None:
    """Store the proof, and return its URI. There is none for a transform that fails on so few rows."""
    try:
        proof = replay.record(partial(preparer.transformed, rows))
    except Exception:
        return None
    return proofs.put(store, RowsProof(replay.encode_rows(rows), proof, dependencies.of_packages(used)))


def verify(storage: Storage, preparer: Preparer) -> None:
    """Refuse a trained model's transform that no longer gives what the model was trained on."""
    function = preparer.recipe.preparation.transform
    if function and preparer.contract and preparer.contract.proof_uri:
        found = proofs.read(storage, preparer.contract.proof_uri)
        run = partial(preparer.transformed, replay.decode_rows(found.rows))
        replay.verify(found.proof, run, f"The model's transform {function.reference}", found.dependencies)
