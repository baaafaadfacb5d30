"""Reconstructing the contract of a checkpoint that recorded none, from what is left of its dataset."""

from contextlib import suppress
from itertools import accumulate

from airflow_provider_rayxla.data.schema import raw_types
from airflow_provider_rayxla.data.schema.column_order import ColumnOrder
from airflow_provider_rayxla.data.sources.raw import RawReader
from airflow_provider_rayxla.protocol.checkpoint import CheckpointMetadata
from airflow_provider_rayxla.protocol.contract import Contract, RawColumn
from airflow_provider_rayxla.protocol.errors import RayXLAError
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.store.datasets import raw_columns
from airflow_provider_rayxla.store.datasets.dataset import Dataset
from airflow_provider_rayxla.store.root import Store

# A prediction service does this while it starts, so the reading is limited.
_MOST_BYTES = 256 << 20
_MOST_FILES = 200


def recover(storage: Storage, record: CheckpointMetadata) -> tuple[Contract, str]:
    """Return the contract, and a warning that says what could not be reconstructed."""
    assert record.recipe is not None and record.dataset_uri is not None
    store = Store.containing(storage, record.dataset_uri, "datasets")
    assert store is not None
    manifest = Dataset.open(storage, record.dataset_uri).record if storage.stat(record.dataset_uri) else None
    files = [file for files in manifest.sources.values() for file in files] if manifest else []
    order = ColumnOrder(store, manifest.recipe if manifest else record.recipe)
    reader = RawReader(storage, record.recipe)
    own = []
    for file, before in zip(files[:_MOST_FILES], accumulate((file.size for file in files), initial=0), strict=False):
        with suppress(RayXLAError):
            found = reader.known_columns(file) or (reader.survey([file])[file.id] if before < _MOST_BYTES else None)
            if found is not None:
                own.append(order.sorted(found, remember=False))
    problem = "This checkpoint has no record of the columns that it was trained with."
    if own:
        contract = Contract(raw_columns.merge(own, [], raw_types.widen), complete=len(own) == len(files))
        rest = "What its transform returns" if contract.complete else "Whether other files had other types or columns"
        origin = f"Their order and types come from {len(own)} of its {len(files)} source files."
        return contract, f"{problem} {origin} {rest} cannot be checked."
    if manifest and not record.recipe.preparation.transform:
        raw = [RawColumn(n, "string" if c["type"] == "string" else "null") for n, c in manifest.columns.items()]
        return Contract(
            raw
        ), f"{problem} Its dataset tells their order and which are text. Other types cannot be checked."
    if len(orders := order.all()) == 1:
        contract = Contract([RawColumn(name, "null") for name in orders[0]])
        return contract, f"{problem} Its sources are gone, so their order is known, but their types cannot be checked."
    return Contract(), f"{problem} Its sources are gone, so neither their order nor their types can be checked."
