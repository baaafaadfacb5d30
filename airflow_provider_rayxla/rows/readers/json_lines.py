"""JSON Lines, and the other ways to save records as JSON: one array, or indented objects one after another."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.json

from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.rows.readers import json_kinds
from airflow_provider_rayxla.rows.readers.decoding import Text
from airflow_provider_rayxla.rows.readers.json_kinds import Kind
from airflow_provider_rayxla.rows.readers.source import Source, shown

_BETWEEN_RECORDS = re.compile(r"[\s,\ufeff\x1a\x1e]*")
_UNFINISHED = 16
"""A record that is only cut off by the end of a piece fails within this many characters of it, or in a string."""


def _object(pairs: list[tuple[str, Any]]) -> Json:
    record = dict(pairs)
    if len(record) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key {next(key for key in keys if keys.count(key) > 1)!r} occurs twice in one object")
    return record


_DECODER = json.JSONDecoder(object_pairs_hook=_object)


class _Scanner:
    """Objects from text that comes in pieces, whether or not brackets enclose them."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.text, self.line, self.in_array = "", 1, False

    def _error(self, cause: str, position: int) -> Exception:
        return self.source.error(cause, self.line + self.text.count("\n", 0, position))

    def _record(self, start: int, *, final: bool) -> tuple[Json, int] | None:
        """The object at `start` and its end, or None if it goes on in the next piece."""
        if self.text[start] != "{":
            excerpt = shown(self.text[start : start + 80].partition("\n")[0])
            raise self._error(f"{excerpt} is not a JSON object. Each row must be one, or pass format='text'.", start)
        try:
            return _DECODER.raw_decode(self.text, start)
        except json.JSONDecodeError as error:
            if not final and (error.pos > len(self.text) - _UNFINISHED or error.msg.startswith("Unterminated")):
                return None
            excerpt = shown(self.text[max(start, error.pos - 30) : error.pos + 25])
            cause = (
                f"this record is cut off or not valid JSON ({error.msg}: {excerpt}). Mend it, or pass format='text'."
            )
            raise self._error(cause, start) from None
        except (ValueError, RecursionError) as error:
            raise self._error(f"{error}. Mend this record.", start) from None

    def feed(self, piece: str, *, final: bool) -> Iterator[list[Json]]:
        """The records that this piece completes, in lists of bounded size."""
        self.text += piece
        records: list[Json] = []
        position = listed = 0
        while (gap := _BETWEEN_RECORDS.match(self.text, position)) and (position := gap.end()) < len(self.text):
            if self.text[position] == ("]" if self.in_array else "["):
                self.in_array, position = not self.in_array, position + 1
                continue
            if (found := self._record(position, final=final)) is None:
                break
            records.append(found[0])
            position = found[1]
            # As Python objects, records take many times the room of their text.
            if position - listed > self.source.block_bytes // 4:
                yield records
                records, listed = [], position
        if final and self.in_array:
            raise self._error("the array is never closed, so the file is cut off. Write it again.", position)
        self.text, self.line = self.text[position:], self.line + self.text.count("\n", 0, position)
        if records:
            yield records


def _scanned(text: Text) -> Iterator[list[Json]]:
    scanner = _Scanner(text.source)
    for piece in text.pieces():
        yield from scanner.feed(piece.decode(), final=False)
    yield from scanner.feed("", final=True)


def _by_arrow(block: bytes, schema: pa.Schema | None = None) -> pa.Table:
    table = pyarrow.json.read_json(
        pa.BufferReader(block),
        pyarrow.json.ReadOptions(use_threads=False, block_size=len(block) + 1),
        pyarrow.json.ParseOptions(explicit_schema=schema),
    )
    table.validate(full=True)  # Some releases build broken arrays from lists of nulls.
    return table


def _arrow_survey(text: Text) -> tuple[Kind, list[pa.Table]] | None:
    """The records' kind and, of a small file, its tables. None if Arrow cannot read the file exactly."""
    kind: Kind = {}
    held: list[pa.Table] = []
    if not next(text.pieces(), b"").lstrip().startswith(b"{"):
        return None
    with suppress(ValueError, pa.ArrowException):
        for number, block in enumerate(_filled(text)):
            table = _by_arrow(block)
            kinds = {name: json_kinds.of_array(table[name].combine_chunks()) for name in table.column_names}
            kind = json_kinds.merge(kind, kinds)
            held = [*held, table] if number < 2 else []
        return None if json_kinds.is_mixed(kind) else (kind, held)
    return None


def _filled(text: Text) -> Iterator[bytes]:
    return (block for block in text.blocks() if not block.isspace())


def _schema(source: Source, kind: Kind) -> pa.Schema:
    assert isinstance(kind, dict)
    for key, item in kind.items():
        if json_kinds.is_mixed(item):
            source.note(f"{key!r} holds values that no one type keeps, so they are text, written as JSON.")
    return pa.schema((key, json_kinds.arrow_type(item)) for key, item in kind.items())


def read_json(source: Source) -> Iterator[pa.Table]:
    text = Text(source)
    done = 0
    if surveyed := _arrow_survey(text):
        kind, held = surveyed
        schema = _schema(source, kind)
        with suppress(pa.ArrowException):  # Its releases differ in what they take with a given schema.
            same = held and all(table.schema == schema for table in held)
            for table in [pa.concat_tables(held)] if same else (_by_arrow(block, schema) for block in _filled(text)):
                done += len(table)
                yield table
            return
    else:
        kind = {}
        for records in _scanned(text):
            kind = json_kinds.merge(kind, json_kinds.of_values(records))
        schema = _schema(source, kind)
    for records in _scanned(text) if len(schema) else ():
        rows, done = [json_kinds.conformed(record, kind) for record in records[done:]], max(0, done - len(records))
        try:
            yield pa.Table.from_pylist(rows, schema)
        except UnicodeEncodeError as error:
            raise source.error(f"{shown(error.object)} holds half of a surrogate pair. Mend that value.") from None
