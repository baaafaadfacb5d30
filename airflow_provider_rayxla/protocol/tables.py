"""A Delta or Iceberg table at one version, in terms that need neither library."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from airflow_provider_rayxla.protocol.codec import digest
from airflow_provider_rayxla.protocol.conditions import Condition

# Keys in the metadata of a schema's field. They say how to find the column in a data file: by its id, or else by one of
# the names in a JSON list.
FIELD_ID, FIELD_NAMES = b"id", b"names"

# A table's version or snapshot id. For several tables it is a dict of those by table name, and for plain files it is
# None.
SourceVersion = Any


@dataclass(frozen=True)
class Table:
    """One version of a table."""

    name: str
    format: str
    version: int | None
    # The Arrow schema of the columns that are read, serialized and in base64.
    schema: str

    @cached_property
    def schema_key(self) -> str:
        return digest(self.schema)


@dataclass(frozen=True)
class TableFile:
    """What a table's metadata says about one of its data files."""

    schema_key: str
    # The values, as text, of columns that are constant in this file and may not be stored in it.
    constants: dict[str, str | None] = field(default_factory=dict)
    # An object with the sorted numbers of the file's deleted rows, as little-endian int64 compressed with zlib.
    deleted_uri: str | None = None
    # The table's filter. It is None if every row of this file is known to pass.
    condition: Condition | None = None

    @property
    def key(self) -> list[object]:
        checksum = self.deleted_uri and self.deleted_uri.split("/")[-2]
        return [self.schema_key, self.constants, checksum, self.condition]
