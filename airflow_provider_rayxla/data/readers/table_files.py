"""Reading a data file of a Delta or Iceberg table: its columns mapped to the table's, and its deleted rows dropped."""

import json
from collections.abc import Iterable
from datetime import time

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_rayxla.data.readers.filtering import matches
from airflow_provider_rayxla.data.readers.source import View
from airflow_provider_rayxla.data.refusals import Refusal
from airflow_provider_rayxla.protocol.tables import FIELD_ID, FIELD_NAMES

_STORED_ID = b"PARQUET:field_id"
# Stands for a floating-point partition value that the table's library could only give rounded.
UNKNOWN_CONSTANT = "unknown"


def _stored_places(wanted: Iterable[pa.Field], stored: Iterable[pa.Field]) -> list[int | None]:
    """Find a table's fields among a file's, by field id or else by name. One that the file lacks gets None."""
    # Reversed, so that the first of two fields with one id or name stays in each dict.
    fields = list(enumerate(stored))[::-1]
    by_id = {id: place for place, field in fields if (id := (field.metadata or {}).get(_STORED_ID))}
    by_name = {spell: {spell(field.name): place for place, field in fields} for spell in (str, str.lower)}

    def find(known: dict[bytes, bytes]) -> int | None:
        if FIELD_ID in known and by_id:
            return by_id.get(known[FIELD_ID])
        if FIELD_NAMES not in known:
            raise Refusal("it has no field ids, and the table has no schema.name-mapping.default. Set that property.")
        for spell, places in by_name.items():
            if found := [places[name] for name in map(spell, json.loads(known[FIELD_NAMES])) if name in places]:
                return min(found)
        return None

    return [find(field.metadata) for field in wanted]


def stored_columns(schema: pa.Schema, stored: pa.Schema) -> list[str]:
    """Name the file's columns that the table needs. One is always read, to learn the number of rows."""
    names = stored.names
    return [names[place] for place in _stored_places(schema, stored) if place is not None] or names[:1]


def _plain(kind: pa.DataType) -> pa.DataType:
    """Return the type without the metadata of its nested fields."""
    if pa.types.is_struct(kind):
        return pa.struct((field.name, _plain(field.type)) for field in kind)
    if pa.types.is_map(kind):
        return pa.map_(_plain(kind.key_type), _plain(kind.item_type))
    return pa.list_(_plain(kind.value_type)) if pa.types.is_list(kind) else kind


def _projected(values: pa.Array, kind: pa.DataType) -> pa.Array:
    """Convert a file's values to the table's type, matching nested fields as columns are matched."""
    values = getattr(values, "storage", values)
    if not pa.types.is_nested(kind) or values.null_count == len(values):
        return pa.nulls(len(values), _plain(kind)) if values.null_count == len(values) else values.cast(kind)
    if pa.types.is_struct(kind):
        stored, places = values.flatten(), _stored_places(kind, values.type)
        children = [
            _projected(pa.nulls(len(values)) if place is None else stored[place], field.type)
            for field, place in zip(kind, places, strict=True)
        ]
        return pa.StructArray.from_arrays(children, [field.name for field in kind], mask=values.is_null())
    values = values if pa.types.is_map(kind) else values.cast(pa.list_(values.type.value_field))
    # A null offset makes a null list.
    offsets = pa.array(values.offsets.to_numpy(), mask=np.append(values.is_null(), False))
    if pa.types.is_map(kind):
        keys, items = _projected(values.keys, kind.key_type), _projected(values.items, kind.item_type)
        return pa.MapArray.from_arrays(offsets, keys, items)
    return pa.ListArray.from_arrays(offsets, _projected(values.values, kind.value_type))


def _constant(field: pa.Field, text: str | None) -> pa.Scalar:
    """The value of a column that the file lacks, in a type that Arrow can cast to the field's."""
    if text == UNKNOWN_CONSTANT and pa.types.is_floating(field.type):
        raise Refusal(
            f"it lacks the partition column {field.name!r}, whose value PyIceberg rounds. Rewrite the table's data "
            "files, or leave the column out with read_options['columns']."
        )
    if text is not None and (pa.types.is_binary(field.type) or pa.types.is_fixed_size_binary(field.type)):
        return pa.scalar(text.encode(errors="surrogateescape"))
    if text is not None and pa.types.is_time(field.type):
        return pa.scalar(time.fromisoformat(text))
    return pa.scalar(text, pa.string())


def _column(table: pa.Table, field: pa.Field, place: int | None, view: View) -> pa.Array:
    if place is None:
        values = pa.repeat(_constant(field, view.constants.get(field.name)), len(table))
    else:
        values = table[place].combine_chunks()
    try:
        return _projected(values, field.type)
    except pa.ArrowException as error:
        raise Refusal(f"its column {field.name!r} is not of the table's type, {_plain(field.type)}: {error}") from None


def rows(table: pa.Table, view: View, first: int) -> pa.Table:
    """Turn a batch of the file into rows of the table. `first` is the number of its first row within the file."""
    assert view.schema is not None
    pairs = zip(view.schema, _stored_places(view.schema, table.schema), strict=True)
    projected = pa.table({field.name: _column(table, field, place, view) for field, place in pairs})
    if view.deleted is not None:
        start, end = np.searchsorted(view.deleted, [first, first + len(table)])
        projected = projected.filter(
            np.isin(np.arange(first, first + len(table)), view.deleted[start:end], invert=True)
        )
    return projected.filter(pc.fill_null(matches(projected, view.condition), False)) if view.condition else projected
