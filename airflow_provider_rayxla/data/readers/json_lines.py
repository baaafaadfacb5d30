"""JSON Lines, and the other ways to save records as JSON: one array, or indented objects one after another.

A key's kind is one value that stands for all of its values in the file: None if there are none, the largest of whole
numbers, and a string if no other type keeps them all.
"""

import codecs
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from itertools import chain
from typing import Any

import pyarrow as pa
import pyarrow.json

from airflow_provider_rayxla.data.readers.conversions import EXACT_IN_FLOAT, magnitude
from airflow_provider_rayxla.data.readers.decoding import Text
from airflow_provider_rayxla.data.readers.json_limits import Limits, too_deep
from airflow_provider_rayxla.data.readers.source import Refusal, Source, shown
from airflow_provider_rayxla.protocol.codec import Json

_SEPARATOR = re.compile(r"[\s,\ufeff\x1a\x1e]*")
_UNFINISHED = 16
"""A record that is only cut off by the end of a piece fails within this many characters of it, or in a string."""


def _widened(kind: Any, value: Any) -> Any:
    """The kind that also holds `value`, which may be a kind itself."""
    if value is None:
        return kind
    cls = type(value)
    kind = cls() if kind is None else kind
    if type(kind) is not cls:
        whole = value if cls is int else kind
        return 0.0 if {type(kind), cls} == {int, float} and abs(whole) <= EXACT_IN_FLOAT else ""
    if cls is int and abs(value) > kind:
        return min(abs(value), 2**63 - 1) if -(2**63) <= value < 2**63 else ""
    if cls is dict:
        return kind | {key: _widened(kind.get(key), item) for key, item in value.items()}
    return [reduce(_widened, value, kind[0] if kind else None)] if cls is list else kind


def _kind_of(array: pa.Array) -> Any:
    """Raises ValueError where Arrow may have rounded a whole number."""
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
    """The object at `start` and its end, or None if it goes on in the next piece."""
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
    """The records of each piece, whether or not brackets enclose them."""
    # As Python objects, records take many times the room of their text.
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
                raise Refusal(f"{error}. Mend it, or pass format='text'.", line) from None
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
        raise ValueError("not lines")  # An array may be one line of any length.
    return (block for block in text.blocks() if not block.isspace())


def _surveyed(text: Text) -> Iterator[pa.Table]:
    """Arrow has no limits of its own, so a block is checked first, unless it has only the keys of the one before."""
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
    """Arrow reads the lines that it can read exactly, and Python's parser the rest."""
    kind: Json = {}
    held: list[pa.Table] = []
    done, text = 0, Text(source)
    try:
        for number, table in enumerate(_surveyed(text)):
            kind = _widened(kind, {name: _kind_of(table[name].combine_chunks()) for name in table.column_names})
            held = [*held, table] if number < 2 else []
    except (ValueError, pa.ArrowException):
        kind = reduce(_widened, chain.from_iterable(_by_python(source)), {})
    else:
        schema = _schema(kind, source)
        with suppress(ValueError, pa.ArrowException):  # It refuses a number where the schema has a string.
            same = held and all(table.schema == schema for table in held)
            again = () if same else (_parsed(block, schema, "infer") for block in _blocks(text))
            for table in again or [pa.concat_tables(held)]:
                done += len(table)
                yield table
            return
    for records in _by_python(source) if kind else ():
        rows, done = [_conformed(record, kind, source) for record in records[done:]], max(0, done - len(records))
        try:
            yield pa.Table.from_pylist(rows, _schema(kind, source))
        except UnicodeEncodeError as error:
            raise Refusal(f"{shown(error.object)} holds half of a surrogate pair. Mend that value.") from None
