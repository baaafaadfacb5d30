"""An Iceberg table, through PyIceberg, which reads its files through Airflow's connection."""

import gzip
import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cached_property, partial, reduce
from typing import Any, NoReturn

import pyarrow as pa
from pyiceberg import expressions, types
from pyiceberg.catalog import load_catalog
from pyiceberg.catalog.noop import NoopCatalog
from pyiceberg.exceptions import NoSuchNamespaceError, NoSuchTableError, NotInstalledError, ValidationError
from pyiceberg.expressions import visitors
from pyiceberg.io import PY_IO_IMPL, FileIO, InputFile
from pyiceberg.io.pyarrow import _read_all_delete_files, schema_to_pyarrow
from pyiceberg.serializers import NOOP_COMPRESSOR, FromByteStream, GzipCompressor
from pyiceberg.table import StaticTable

from airflow_provider_rayxla.data.readers.filtering import typed
from airflow_provider_rayxla.data.readers.selection import hive_columns
from airflow_provider_rayxla.data.readers.table_files import UNKNOWN_CONSTANT
from airflow_provider_rayxla.data.sources.tables.filters import values_of
from airflow_provider_rayxla.data.sources.tables.snapshot import DataFile, as_constant, as_uri, known_as
from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.conditions import Condition
from airflow_provider_rayxla.protocol.errors import ConfigurationError, DataError, SourceError
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.upstream.patching import replaced

# PyIceberg creates a FileIO from a class name and string properties, so the Storage has to reach it through a context
# variable.
_storage: ContextVar[Storage] = ContextVar("storage")
_PROPERTIES = {PY_IO_IMPL: f"{__name__}.StorageIO"}
_TESTS = {
    "=": "EqualTo",
    "!=": "NotEqualTo",
    "<": "LessThan",
    "<=": "LessThanOrEqual",
    ">": "GreaterThan",
    ">=": "GreaterThanOrEqual",
    "in": "In",
    "not in": "NotIn",
    "is null": "IsNull",
    "is not null": "NotNull",
    "and": "And",
    "or": "Or",
}
_SMALL = {pa.large_string(): pa.string(), pa.large_binary(): pa.binary()}


class _StoredFile(InputFile):
    def __init__(self, storage: Storage, location: str) -> None:
        super().__init__(location)
        self._storage, self._uri = storage, as_uri(location)

    def __len__(self) -> int:
        return len(self._storage.read(self._uri))

    def exists(self) -> bool:
        return self._storage.stat(self._uri) is not None

    def open(self, seekable: bool = True) -> Any:
        return io.BytesIO(self._storage.read(self._uri))


class StorageIO(FileIO):
    def __init__(self, properties: Json) -> None:
        super().__init__(properties)
        self._storage = _storage.get()

    def new_input(self, location: str) -> InputFile:
        return _StoredFile(self._storage, location)

    def new_output(self, location: Any) -> NoReturn:
        raise PermissionError(f"A source is only read: {location}")

    delete = new_output


def _metadata_file(storage: Storage, name: str, catalog: str | Json | None) -> str:
    if catalog is not None:
        properties = {"name": catalog} if isinstance(catalog, str) else {"name": "default", **catalog}
        try:
            return load_catalog(**{**properties, **_PROPERTIES}).load_table(name).metadata_location
        except (NoSuchTableError, NoSuchNamespaceError):
            raise SourceError(f"The catalog has no table {name!r}. Name it as 'namespace.table'.") from None
        except (ValueError, NotInstalledError) as error:
            raise ConfigurationError(f"read_options['catalog'] cannot be used: {error}") from None
    if ".metadata.json" in name.rpartition("/")[2]:
        return name
    with suppress(FileNotFoundError):
        hint = storage.read(f"{name}/metadata/version-hint.text").decode().strip()
        stem = f"v{hint}" if hint.isdigit() else hint.partition(".metadata.json")[0]
        files = [f"{name}/metadata/{stem}{end}" for end in (".metadata.json", ".gz.metadata.json", ".metadata.json.gz")]
        return next(filter(storage.stat, files), files[0])
    raise ConfigurationError(
        f"Only its catalog knows the current version of the Iceberg table {name}. Pass source='namespace.table' with "
        "read_options['catalog'], or the URI of a .metadata.json file as source."
    )


def _without_filter(make_evaluator: Any, **arguments: Any) -> Any:
    return make_evaluator(**{**arguments, "expr": expressions.AlwaysTrue()})


class Snapshot:
    format = "iceberg"

    def __init__(self, name: str, metadata_file: str, wanted: int | None) -> None:
        self.name, self.pin = name, metadata_file
        files = StorageIO({})
        # `StaticTable.from_metadata` is avoided, because it lets the table's own properties choose a FileIO class to
        # import.
        compression = GzipCompressor() if metadata_file.endswith((".gz.metadata.json", ".gz")) else NOOP_COMPRESSOR
        metadata = FromByteStream.table_metadata(files.new_input(metadata_file).open(), compression=compression)
        self.table = StaticTable(("source",), metadata, metadata_file, files, NoopCatalog("source"))
        self.version = self.table.metadata.current_snapshot_id if wanted is None else wanted
        if wanted is not None and self.table.snapshot_by_id(wanted) is None:
            latest = self.table.metadata.current_snapshot_id
            raise ConfigurationError(
                f"{name} has no snapshot {wanted}, or it has expired. The current one is {latest}."
            )
        self._wanted, self._columns = wanted, self.table.scan(snapshot_id=wanted).projection()
        self._old_names = dict(_names_by_id(self.table.name_mapping() or []))
        self.schema = pa.schema(map(self._field, self._columns.fields))

    def _field(self, field: types.NestedField) -> pa.Field:
        if field.initial_default is not None and field not in self._columns.fields:
            raise DataError(
                f"The nested field {field.name!r} of {self.name} has a default, which is not supported here."
            )
        names = self._old_names.get(field.field_id, []) if self._old_names else None
        return known_as(field.name, self._type(field.field_type), field.field_id, names)

    def _type(self, kind: types.IcebergType) -> pa.DataType:
        if isinstance(kind, types.StructType):
            return pa.struct(map(self._field, kind.fields))
        if isinstance(kind, types.MapType):
            return pa.map_(self._type(kind.key_type), self._type(kind.value_type))
        if isinstance(kind, types.ListType):
            return pa.list_(self._type(kind.element_type))
        found = schema_to_pyarrow(kind)
        return _SMALL.get(found, getattr(found, "storage_type", found))

    def _expression(self, condition: Condition) -> Any:
        operator, *operands = condition
        test = getattr(expressions, _TESTS[operator])
        if operator in ("and", "or"):
            return reduce(test, map(self._expression, operands))
        kind = self.schema.field(operands[0]).type
        values = [typed(value, kind).as_py() for value in values_of(condition)]
        if values and pa.types.is_floating(kind):
            return expressions.AlwaysTrue()  # PyIceberg rounds partition values and literals to 32 bits.
        # A scan expects the current column names, even for an old snapshot. A column that has since been dropped rules
        # out no file.
        name = self.table.schema().find_column_name(self._columns.find_field(operands[0]).field_id)
        return test(name, *([values] if operator in ("in", "not in") else values)) if name else expressions.AlwaysTrue()

    def _tasks(self, condition: Condition | None) -> list[Any]:
        wanted = self._expression(condition) if condition else expressions.AlwaysTrue()
        # PyIceberg also works out what remains of the filter for each file, which fails on a null partition value. That
        # is not needed here.
        with replaced(visitors, "residual_evaluator_of", partial(_without_filter, visitors.residual_evaluator_of)):
            return list(self.table.scan(wanted, snapshot_id=self._wanted).plan_files())[::-1]

    def uris(self, condition: Condition) -> set[str]:
        return {as_uri(task.file.file_path) for task in self._tasks(condition)}

    def files(self, condition: Condition | None) -> list[DataFile]:
        tasks = self._tasks(condition)
        deleted = _read_all_delete_files(self.table.io, tasks)
        return [self._file(task.file, deleted.get(task.file.file_path, [])) for task in tasks]

    @cached_property
    def _doubles(self) -> set[int]:
        """The ids of the columns that have always been doubles, and were not widened from floats."""
        fields = [field for schema in self.table.metadata.schemas for field in schema.fields]
        others = {field.field_id for field in fields if field.field_type != types.DoubleType()}
        return {field.field_id for field in fields} - others

    def _file(self, file: Any, deleted: list[pa.ChunkedArray]) -> DataFile:
        if file.file_format.name != "PARQUET":
            raise DataError(f"{self.name} has data in {file.file_format.name}, and only Parquet is supported here.")
        values = {field.field_id: field.initial_default for field in self._columns.fields}
        doubles: dict[int, str] = {}
        for place, field in enumerate(self.table.specs()[file.spec_id].fields):
            if str(field.transform) == "identity":
                values[field.source_id] = file.partition[place]
                if field.source_id in self._doubles and file.partition[place] is not None:
                    doubles[field.source_id] = _unrounded(file.partition[place], file.file_path, field.name)
        constants = {
            field.name: doubles.get(column.field_id) or as_constant(values[column.field_id], field.type)
            for field, column in zip(self.schema, self._columns.fields, strict=True)
            if values[column.field_id] is not None
        }
        numbers = pa.concat_arrays([some.combine_chunks().cast(pa.int64()) for some in deleted]) if deleted else None
        return DataFile(as_uri(file.file_path), file.file_size_in_bytes, constants, numbers)


def _unrounded(value: float, path: str, key: str) -> str:
    """Recover a double partition value from the file's `key=value` folder, since PyIceberg rounds it to 32 bits."""
    with suppress(ValueError):
        exact = float(hive_columns(path, {}).get(key) or "")
        if repr(value) in (repr(exact), repr(pa.scalar(exact, pa.float32()).as_py())):
            return repr(exact)
    return UNKNOWN_CONSTANT


def _names_by_id(mapping: Any) -> Iterator[tuple[int, list[str]]]:
    for field in mapping:
        yield field.field_id, list(field.names)
        yield from _names_by_id(field.fields)


@contextmanager
def opened(storage: Storage, name: str, options: Json, pin: str | None) -> Iterator[Snapshot]:
    token = _storage.set(storage)
    try:
        yield Snapshot(name, pin or _metadata_file(storage, name, options.get("catalog")), options.get("version"))
    except FileNotFoundError as error:
        raise SourceError(f"{error} of the Iceberg table {name} is gone. Clear the task, to read it anew.") from None
    except (ValueError, NotImplementedError, EOFError, gzip.BadGzipFile, ValidationError) as error:
        way_out = " Rewrite its data files, which applies them." if "equality deletes" in str(error) else ""
        raise DataError(
            f"The Iceberg table {name} cannot be read: {str(error).partition(': http')[0][:300]}.{way_out}"
        ) from None
    finally:
        _storage.reset(token)
