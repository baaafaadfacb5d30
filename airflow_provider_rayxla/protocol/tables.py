"""A Delta or Iceberg table at one version, in terms that need neither library."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from airflow_provider_rayxla.protocol.codec import digest
from airflow_provider_rayxla.protocol.conditions import Condition

# In the metadata of a schema's field, how data files know it: by its id, or else by one of a JSON list of names.
FIELD_ID, FIELD_NAMES = b"id", b"names"

# A table's version or snapshot id. For several tables, each one's by its name. None for plain files.
SourceVersion = Any


@dataclass(frozen=True)
class Table:
    """`schema` is Arrow's serialized form in base64, of the columns that are read."""

    name: str
    format: str
    version: int | None
    schema: str

    @cached_property
    def schema_key(self) -> str:
        return digest(self.schema)


@dataclass(frozen=True)
class TableFile:
    """What a table says of one of its data files.

    `constants` has, as text, the values of columns that the file may lack. `deleted_uri` holds the sorted numbers of
    its deleted rows, as little-endian int64 in zlib. It has the filter's `condition` only if a row may fail that.
    """

    schema_key: str
    constants: dict[str, str | None] = field(default_factory=dict)
    deleted_uri: str | None = None
    condition: Condition | None = None

    @property
    def key(self) -> list[object]:
        checksum = self.deleted_uri and self.deleted_uri.split("/")[-2]
        return [self.schema_key, self.constants, checksum, self.condition]
