"""Reading JSON Lines, and also one array of records or indented objects one after another.

A first pass finds the type of each key. It is kept as a "kind", which is a sample value that stands for all values of
the key in the file: None if there are none, the largest magnitude for integers, 0.0 for floats, a dict or a list of
kinds for nested values, and a string if no other type holds them all.
"""

import codecs
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache, reduce
from itertools import chain
from typing import Any

import pyarrow as pa
import pyarrow.json

from airflow_provider_rayxla.data.readers.decoding import Text
from airflow_provider_rayxla.data.readers.json_limits import Limits, too_deep
from airflow_provider_rayxla.data.readers.source import Source
from airflow_provider_rayxla.data.refusals import Refusal, shown
from airflow_provider_rayxla.data.schema.conversions import magnitude
from airflow_provider_rayxla.data.schema.widening import wider_type
from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.null_forms import EXACT_IN_FLOAT

_SEPARATOR = re.compile(r"[\s,\ufeff\x1a\x1e]*")
_UNFINISHED = 16
"""A parse error this close to the end of a piece, or in an open string, may just mean that the record continues."""


_ARROW_TYPES = {
    "bool": pa.bool_(),
    "int": pa.int64(),
    "float": pa.float64(),
    "str": pa.string(),
    "list": pa.list_(pa.null()),
    "dict": pa.struct([]),
}


@cache
def _kind_of_mix(one: str, other: str, exact: bool) -> float | str:
    """Return the kind for values of two different JSON types. Only integers and floats share a type other than text."""
    wider = wider_type(_ARROW_TYPES[one], _ARROW_TYPES[other], text_as_last_resort=True, exact=exact)
    return 0.0 if pa.types.is_floating(wider) else ""


def _widened(kind: Any, value: Any) -> Any:
    """Return a kind that covers both `kind` and `value`. The value may be a kind itself."""
    if value is None:
        return kind
    cls = type(value)
    kind = cls() if kind is None else kind
    if type(kind) is not cls:
        whole = value if cls is int else kind
        return _kind_of_mix(type(kind).__name__, cls.__name__, type(whole) is int and abs(whole) > EXACT_IN_FLOAT)
    if cls is int and abs(value) > kind:
        return min(abs(value), 2**63 - 1) if -(2**63) <= value < 2**63 else ""
    if cls is dict:
        return kind | {key: _widened(kind.get(key), item) for key, item in value.items()}
    return [reduce(_widened, value, kind[0] if kind else None)] if cls is list else kind


def _kind_of(array: pa.Array) -> Any:
    """Return the kind of a column that Arrow has parsed. Raise ValueError if Arrow may have rounded an integer."""
    if pa.types.is_struct(array.type):
        return {field.name: _kind_of(child) for field, child in zip(array.type, array.flatten(), strict=True)}
    if pa.types.is_list(array.type):
        return [_kind_of(array.flatten())]
    if pa.types.is_integer(array.type):
        return min(magnitude(array), 2**63 - 1)
    if pa.types.is_floating(array.type) and magnitude(array) >= EXACT_IN_FLOAT:
        raise ValueError("maybe rounded")
    # Arrow takes some strings for timestamps, but JSON says that they are strings.
    return {pa.null(): None, pa.bool_(): False, pa.float64(): 0.0}.get(array.type, "")


def _conformed(value: Any, kind: Any, source: Source, key: str = "") -> Any:
    """Return the value, with JSON text in place of whatever its kind says must be text."""
    cls = type(kind)
    if value is None or cls in (int, float, bool) or (cls is str and type(value) is str):
        return value
    if cls is dict:
        return {name: _conformed(item, kind[name], source, key or name) for name, item in value.items()}
    if cls is list:
        return [_conformed(item, kind[0], source, key) for item in value]
    source.note(f"{key!r} holds values that no one type keeps, so they are text, written as JSON.")
    return json.dumps(value, ensure_ascii=False)


def _object(pairs: list[tuple[str, Any]]) -> Json:
    record = dict(pairs)
    if len(record) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key {next(key for key in keys if keys.count(key) > 1)!r} occurs twice in one object")
    return record


_DECODER = json.JSONDecoder(object_pairs_hook=_object)


def _record(text: str, start: int, *, final: bool) -> tuple[Json, int] | None:
    """Parse the object at `start`, and return it with its end. Return None if it continues in the next piece."""
    if text[start] != "{":
        raise ValueError(shown(text[start : start + 80].partition("\n")[0]) + " is not a JSON object")
    try:
        return _DECODER.raw_decode(text, start)
    except json.JSONDecodeError as error:
        if not final and (error.pos > len(text) - _UNFINISHED or error.msg.startswith("Unterminated")):
            return None
        excerpt = shown(text[max(start, error.pos - 30) : error.pos + 25])
        raise ValueError(f"this record is cut off or not valid JSON ({error.msg}: {excerpt})") from None


def _by_python(source: Source) -> Iterator[list[Json]]:
    """Yield the records of each piece with Python's parser, whether or not they are inside an array."""
    # The pieces are smaller than usual, because Python objects take many times the memory of their text.
    pieces = Text(replace(source, block_bytes=source.block_bytes // 8)).pieces()
    text, line, in_array, limits = "", 1, False, Limits()
    for piece in chain(pieces, [b""]):
        text, position, records = text + piece.decode(), 0, []
        while (gap := _SEPARATOR.match(text, position)) and (position := gap.end()) < len(text):
            if text[position] == ("]" if in_array else "["):
                in_array, position = not in_array, position + 1
                continue
            try:
                found = _record(text, position, final=not piece)
            except RecursionError:
                raise too_deep() from None
            except ValueError as error:
                line += text.count("\n", 0, position)
                raise Refusal(f"{error}. Correct it, or pass format='text'.", line) from None
            if found is None:
                break
            records.append(found[0])
            position = found[1]
        limits.check(text[:position].encode(), len(records))
        text, line = text[position:], line + text.count("\n", 0, position)
        yield records
    if in_array:
        raise Refusal("the array is never closed, so the file is cut off. Write it again.", line)


def _parsed(block: bytes, schema: pa.Schema | None, unexpected: str) -> pa.Table:
    table = pyarrow.json.read_json(
        pa.BufferReader(block),
        pyarrow.json.ReadOptions(use_threads=False, block_size=len(block) + 1),
        pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior=unexpected),
    )
    table.validate(full=True)  # Some releases build broken arrays from lists of nulls.
    return table


def _blocks(text: Text) -> Iterator[bytes]:
    if not next(text.pieces(), b"").removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"{"):
        # Arrow reads only lines of objects. An array is left to Python, since it may be a single huge line.
        raise ValueError("not lines")
    return (block for block in text.blocks() if not block.isspace())


def _first_pass(text: Text) -> Iterator[pa.Table]:
    """Parse each block with Arrow, to learn its types.

    Arrow does not limit the number of keys or their depth, so a block is checked first, unless it fits the schema of
    the block before.
    """
    limits, schema = Limits(), None
    for block in _blocks(text):
        table = None
        with suppress(pa.ArrowException):
            table = None if schema is None else _parsed(block, schema, "error")
        if table is None:
            limits.check(block, block.count(b"\n{") + 1)
            table = _parsed(block, None, "infer")
        schema = table.schema
        yield table


def _schema(kind: Json, source: Source) -> pa.Schema:
    return pa.Table.from_pylist([_conformed(kind, kind, source)]).schema


def read_json(source: Source) -> Iterator[pa.Table]:
    """Read with Arrow as far as it reads the file exactly, and read the rest with Python's parser."""
    kind: Json = {}
    held: list[pa.Table] = []
    done, text = 0, Text(source)
    try:
        for number, table in enumerate(_first_pass(text)):
            kind = _widened(kind, {name: _kind_of(table[name].combine_chunks()) for name in table.column_names})
            held = [*held, table] if number < 2 else []
    except (ValueError, pa.ArrowException):
        kind = reduce(_widened, chain.from_iterable(_by_python(source)), {})
    else:
        schema = _schema(kind, source)
        # Arrow fails on a number in a column that has to be text. Python then continues after the `done` rows.
        with suppress(ValueError, pa.ArrowException):
            same = held and all(table.schema == schema for table in held)
            again = () if same else (_parsed(block, schema, "infer") for block in _blocks(text))
            for table in again or [pa.concat_tables(held)]:
                done += len(table)
                yield table
            return
    if not kind:
        return
    for records in _by_python(source):
        rows, done = [_conformed(record, kind, source) for record in records[done:]], max(0, done - len(records))
        try:
            yield pa.Table.from_pylist(rows, _schema(kind, source))
        except UnicodeEncodeError as error:
            raise Refusal(f"{shown(error.object)} holds half of a surrogate pair. Correct that value.") from None
