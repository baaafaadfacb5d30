"""Listing a Delta table with deltalake.

The library is given a local copy of the table's log, because its own S3 and GCS clients would not use the credentials
of Airflow's connection.
"""

import os
import re
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from decimal import Decimal
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc
from deltalake import DeltaTable
from deltalake.exceptions import DeltaError

from airflow_provider_rayxla.data.readers.filtering import typed
from airflow_provider_rayxla.data.sources.tables.filters import loosened, values_of
from airflow_provider_rayxla.data.sources.tables.snapshot import DataFile, as_constant, as_uri, known_as
from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.conditions import Condition
from airflow_provider_rayxla.protocol.errors import ConfigurationError, DataError, SourceError
from airflow_provider_rayxla.store.backends.storage import Storage, in_parallel

_LOG_FILE = re.compile(
    r"(?P<version>\d{20})(?P<checkpoint>\.checkpoint(\.\d{10}\.(?P<parts>\d{10})|\.[\w-]+)?)?\.(json|parquet)"
)
_FEATURES = {
    *("columnMapping", "deletionVectors", "timestampNtz", "v2Checkpoint", "vacuumProtocolCheck"),
    *("typeWidening", "typeWidening-preview", "variantType", "variantType-preview"),
}
# Writers cut the strings in a file's statistics to this many characters, and some write decimals as doubles.
_EXACT_CHARACTERS, _EXACT_DIGITS = 32, 15
_ESCAPED_BYTES = re.compile(rb"(\\u00[0-9A-Fa-f]{2})+")


def _log_files(root: str, names: list[str], wanted: int | None) -> tuple[int, list[str]]:
    """Return the version to read, and the log files needed for it: the last complete checkpoint and later commits."""
    found = [match for name in names if (match := _LOG_FILE.fullmatch(name))]
    if not found:
        raise SourceError(f"There is no Delta table at {root}: it has no _delta_log.")
    latest = max(int(match["version"]) for match in found)
    version = latest if wanted is None else wanted
    parts = Counter((int(match["version"]), int(match["parts"] or 1)) for match in found if match["checkpoint"])
    first = max((at for (at, needed), count in parts.items() if count >= needed and at <= version), default=0)
    chosen = [match for match in found if first <= int(match["version"]) <= version]
    if len({match["version"] for match in chosen}) <= version - first:
        raise ConfigurationError(f"The log of {root} does not have version {version}. The latest is {latest}.")
    sidecars = [name for name in names if name.startswith("_sidecars/")]
    return version, [*(match[0] for match in chosen), *sidecars]


def _sql(condition: Condition, schema: pa.Schema) -> str:
    operator, *operands = condition
    if operator in ("and", "or"):
        return "(" + f" {operator} ".join(_sql(part, schema) for part in operands) + ")"
    kind, column = schema.field(operands[0]).type, '"' + operands[0].replace('"', '""') + '"'
    values = [typed(value, kind).as_py() for value in values_of(condition)]
    values = [f"{value:f}" if isinstance(value, Decimal) else value for value in values]
    texts = [repr(v) if isinstance(v, int) else "'" + str(v).replace("'", "''") + "'" for v in values]
    return f"{column} {operator} " + (f"({', '.join(texts)})" if operator in ("in", "not in") else "".join(texts))


def _unescaped(value: Any) -> Any:
    """Decode a binary partition value. deltalake writes an escape for each byte, and does not undo that on reading."""
    if isinstance(value, bytes) and _ESCAPED_BYTES.fullmatch(value):
        return bytes.fromhex(value.replace(b"\\u00", b"").decode())
    return value


class Snapshot:
    format = "delta"

    def __init__(self, storage: Storage, root: str, folder: Path, wanted: int | None) -> None:
        self.storage, self.name, self.folder = storage, root, folder
        log = f"{root}/_delta_log/"
        self.version, names = _log_files(root, [entry.uri.removeprefix(log) for entry in storage.list(log)], wanted)
        self._copy(log + name for name in names)
        self.pin, self.table = str(self.version), DeltaTable(folder, self.version)
        for feature in set(self.table.protocol().reader_features or ()) - _FEATURES:
            raise DataError(f"The Delta table {root} needs the reader feature {feature}, which is not supported here.")
        self._mapping = self.table.metadata().configuration.get("delta.columnMapping.mode", "none")
        self.schema = pa.schema(map(self._field, pa.schema(self.table.schema().to_arrow())))

    def _copy(self, uris: Iterable[str]) -> None:
        def copy(uri: str) -> None:
            path = self.folder / uri.removeprefix(f"{self.name}/")
            path.parent.mkdir(parents=True, exist_ok=True)
            self.storage.download(uri, path)

        in_parallel(copy, uris)

    def _field(self, field: pa.Field) -> pa.Field:
        known = field.metadata or {}
        if b"variant" in known.get(b"ARROW:extension:name", b""):
            raise DataError(f"The column {field.name!r} of {self.name} is a variant, which is not supported here.")
        stored = field.name if self._mapping == "none" else known[b"delta.columnMapping.physicalName"].decode()
        id = int(known[b"delta.columnMapping.id"]) if self._mapping == "id" else None
        return known_as(field.name, self._type(field.type), id, [stored])

    def _type(self, kind: pa.DataType) -> pa.DataType:
        if pa.types.is_struct(kind):
            return pa.struct(map(self._field, kind))
        if pa.types.is_map(kind):
            return pa.map_(self._type(kind.key_type), self._type(kind.item_type))
        return pa.list_(self._type(kind.value_type)) if pa.types.is_list(kind) else kind

    def _uri(self, location: str) -> str:
        """Turn a location from the library into a URI. It is inside the table, unless the table is a shallow clone."""
        uri = as_uri(location) if re.match(r"[a-z0-9]+:/|/", location) else f"{self.name}/{location}"
        return self.name + uri.removeprefix(str(self.folder)) if uri.startswith(f"{self.folder}/") else uri

    def _safe_for_statistics(self, comparison: Condition) -> Condition | None:
        """Loosen a comparison so that it rules out no file wrongly. Return None if it cannot rule out any.

        The statistics in the log may be rounded or truncated. For example, a float that is logged as 3.4 is
        3.4000000954 once its column is widened to double, so comparisons of floats are never used.
        """
        operator, name, values = comparison[0], comparison[1], values_of(comparison)
        kind = self.schema.field(name).type
        if values and (pa.types.is_floating(kind) or pa.types.is_binary(kind)):
            return None
        is_partition = name in self.table.metadata().partition_columns
        if is_partition and operator == "is null" and pa.types.is_string(kind):
            return ["or", comparison, ["=", name, ""]]  # An empty partition value is read as null.
        if is_partition or not values:
            return comparison
        if pa.types.is_string(kind) and any(len(value) >= _EXACT_CHARACTERS for value in values):
            return None
        if pa.types.is_decimal(kind) and kind.precision > _EXACT_DIGITS:
            digits = max(len(f"{typed(value, kind).as_py():f}".replace(".", "").strip("-0")) for value in values)
            if digits > _EXACT_DIGITS or operator in ("!=", "not in"):
                return None
            return [{"<": "<=", ">": ">="}.get(operator, operator), *comparison[1:]]
        return comparison

    def uris(self, condition: Condition) -> set[str]:
        asked = loosened(condition, self._safe_for_statistics)
        predicate = _sql(asked, self.schema) if asked else None
        return set(map(self._uri, self.table.file_uris(file_pruning_predicate=predicate)))

    def files(self, condition: Condition | None) -> list[DataFile]:
        actions = pa.table(self.table.get_add_actions())
        wanted = ("path", "size_bytes", "modification_time", "partition", "deletion_vector")
        added = actions.select([name for name in wanted if name in actions.column_names]).to_pylist()
        added.sort(key=lambda action: (action["modification_time"], action["path"]))
        by_uri = {self._uri(unquote(action["path"])): action for action in added}
        chosen = self.uris(condition) if condition else by_uri.keys()
        if lost := chosen - by_uri.keys():
            raise DataError(f"deltalake lists {min(lost)} in {self.name}, but has no record of it.")
        deleted = self._deleted({uri: a["deletion_vector"] for uri, a in by_uri.items() if a.get("deletion_vector")})
        return [
            DataFile(uri, action["size_bytes"], self._constants(action.get("partition") or {}), deleted.get(uri))
            for uri, action in by_uri.items()
            if uri in chosen
        ]

    def _constants(self, partition: Json) -> dict[str, str | None]:
        return {name: as_constant(_unescaped(value), self.schema.field(name).type) for name, value in partition.items()}

    def _deleted(self, vectors: dict[str, Any]) -> dict[str, pa.Array]:
        if not vectors:
            return {}
        if any("p" in vector.values() for vector in vectors.values()):
            raise DataError(f"{self.name} is a shallow clone with another table's deletion vectors. Read that table.")
        listed = (entry.uri for entry in self.storage.list(f"{self.name}/"))
        self._copy(uri for uri in listed if re.search(r"/deletion_vector_[\w-]+\.bin$", uri))
        found = {
            self._uri(unquote(uri.as_py())): pc.indices_nonzero(pc.invert(kept.values))
            for batch in pa.RecordBatchReader.from_stream(self.table.deletion_vectors())
            for uri, kept in zip(batch["filepath"], batch["selection_vector"], strict=True)
        }
        for uri in vectors.keys() - found.keys():
            raise DataError(f"The deletion vector of {uri} cannot be read. Run REORG TABLE with APPLY (PURGE).")
        return found


@contextmanager
def opened(storage: Storage, root: str, options: Json, pin: str | None) -> Iterator[Snapshot]:
    with tempfile.TemporaryDirectory(prefix="rayxla-") as folder:
        try:
            yield Snapshot(storage, root, Path(os.path.realpath(folder)), int(pin) if pin else options.get("version"))
        except DeltaError as error:
            raise DataError(f"The Delta table {root} cannot be read: {str(error).replace(folder, root)}") from None
        except FileNotFoundError as error:
            raise SourceError(f"{error} was removed while the table's log was read. Run the task again.") from None
