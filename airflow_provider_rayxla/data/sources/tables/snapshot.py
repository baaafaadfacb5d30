"""The interface that Delta and Iceberg share for one version of a table, and its conversion to source files."""

import base64
import hashlib
import json
import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol
from uuid import UUID

import pyarrow as pa

from airflow_provider_rayxla.data.sources.tables import filters
from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.conditions import Condition, comparisons, failing
from airflow_provider_rayxla.protocol.dataset import SourceFile
from airflow_provider_rayxla.protocol.errors import ConfigurationError, SourceError, did_you_mean
from airflow_provider_rayxla.protocol.tables import FIELD_ID, FIELD_NAMES, Table, TableFile
from airflow_provider_rayxla.store.backends.base import Entry
from airflow_provider_rayxla.store.backends.storage import check_uri
from airflow_provider_rayxla.store.datasets.sources import describe
from airflow_provider_rayxla.store.root import Store


@dataclass(frozen=True)
class DataFile:
    """A Parquet file of a table. `constants` has its partition values, and `deleted` its deleted rows' numbers."""

    uri: str
    size: int
    constants: dict[str, str | None]
    deleted: pa.Array | None = None


class Snapshot(Protocol):
    name: str
    format: str
    # Passing this to the format's `opened` opens the same version again.
    pin: str
    schema: pa.Schema

    @property
    def version(self) -> int | None:
        """Delta's version number, or Iceberg's snapshot id."""

    def uris(self, condition: Condition) -> set[str]:
        """Return the URIs of the files that may have a row which meets the condition."""

    def files(self, condition: Condition | None) -> list[DataFile]:
        """Return the files that may have such a row. The oldest come first, so that new ones split no cached part."""


def known_as(name: str, kind: pa.DataType, id: int | None, names: list[str] | None) -> pa.Field:
    """Make a field whose metadata has the id and the names by which data files may store it."""
    known = {FIELD_ID: None if id is None else str(id), FIELD_NAMES: None if names is None else json.dumps(names)}
    return pa.field(name, kind, metadata={key: value for key, value in known.items() if value})


def as_constant(value: Any, kind: pa.DataType) -> str | None:
    """A value as the text that `data/readers/table_files.py` reads back."""
    if isinstance(value, UUID | bytes):
        return (value.bytes if isinstance(value, UUID) else value).decode(errors="surrogateescape")
    text: str | None = pa.scalar(value, kind).cast(pa.string()).as_py()
    return text


def as_uri(location: str) -> str:
    """Normalize a file's location. Hadoop also writes s3a: and s3n: for S3, and file: for local paths."""
    scheme, _, rest = location.partition(":")
    uri = f"s3:{rest}" if scheme in ("s3a", "s3n") else f"/{rest.lstrip('/')}" if scheme == "file" else location
    return check_uri(uri, "A file of the table")


def _needed(snapshot: Snapshot, chosen: list[str] | None, condition: Condition | None) -> pa.Schema:
    """Return the columns that are selected or filtered on. A change to any other column then causes no cache miss."""
    for name in set(chosen or ()) - set(snapshot.schema.names):
        near = did_you_mean(name, snapshot.schema.names)
        raise ConfigurationError(f"read_options['columns'] names {name!r}, which {snapshot.name} does not have.{near}")
    compared = [one[1] for one in comparisons(condition)] if condition else []
    needed = {*(chosen or snapshot.schema.names), *compared}
    return pa.schema(field for field in snapshot.schema if field.name in needed)


def as_sources(
    store: Store, snapshot: Snapshot, options: Json, uploads: dict[str, bytes | Path]
) -> tuple[Table, list[SourceFile]]:
    condition = filters.parse(options["filter"], snapshot.schema) if "filter" in options else None
    schema = _needed(snapshot, options.get("columns"), condition)
    table = Table(snapshot.name, snapshot.format, snapshot.version, base64.b64encode(schema.serialize()).decode())
    files = snapshot.files(condition)
    # A filter may change every day. It is attached only to files that may have a row which fails it, so that the others
    # stay cached. Statistics ignore NaN, so with a filter on floats, any file may have such a row.
    floats = condition and any(pa.types.is_floating(schema.field(one[1]).type) for one in comparisons(condition))
    to_filter: set[str] = set()
    if floats:
        to_filter = {file.uri for file in files}
    elif condition:
        to_filter = snapshot.uris(failing(condition))

    def source(file: DataFile) -> SourceFile:
        deleted_uri = None
        if file.deleted is not None and len(file.deleted):
            numbers = file.deleted.cast(pa.int64()).unique().sort()
            data = numbers.buffers()[1].to_pybytes()[: 8 * len(numbers)]
            deleted_uri = store.upload_uri(hashlib.sha256(data).hexdigest(), "deleted-rows")
            uploads[deleted_uri] = zlib.compress(data)
        constants = {name: value for name, value in file.constants.items() if schema.get_field_index(name) >= 0}
        own = TableFile(table.schema_key, constants, deleted_uri, condition if file.uri in to_filter else None)
        try:
            return replace(describe(store, Entry(file.uri, file.size, "", 0)), table=own)
        except FileNotFoundError:
            raise SourceError(f"{file.uri} of {snapshot.name} is gone. Read a version that was not vacuumed.") from None

    return table, list(map(source, files))
