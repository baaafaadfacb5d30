"""A block of delimited text as columns of cells, without blank rows and repeated headers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from airflow_provider_rayxla.rows.readers.conversions import EXACT_IN_FLOAT, magnitude
from airflow_provider_rayxla.rows.readers.layout import Layout
from airflow_provider_rayxla.rows.readers.records import Block, QuoteError, Record
from airflow_provider_rayxla.rows.readers.source import Source, setting, shown

_SCAN_BYTES = 128 << 10  # Small enough for the temporary arrays to stay in the processor's cache.
_ROWS_AT_ONCE = 20_000
_EMPTY = pa.scalar("")


def _has_leading_zeros(data: bytes, delimiter: str) -> bool:
    """Whether a value may start like 007 or 0x7, both of which Arrow would read as 7."""
    codes, mark, zero = np.frombuffer(data, np.uint8), ord(delimiter), ord("0")
    if data[:1] == b"0" and data[1:2].isalnum():
        return True
    for start in range(0, len(codes), _SCAN_BYTES):
        window = codes[start : start + _SCAN_BYTES + 2]
        # Line ends, tabs, spaces and quotes all come before the comma in ASCII.
        opens, goes_on = window[:-2] <= ord(","), window[2:] >= zero
        if mark > ord(","):
            opens |= window[:-2] == mark
            goes_on &= window[2:] != mark
        opens &= goes_on
        opens &= window[1:-1] == zero
        if opens.any():
            return True
    return False


class Parser:
    def __init__(self, source: Source, layout: Layout, null_values: list[str]) -> None:
        self.source, self.layout, self.null_values = source, layout, null_values
        self.skipped = 0
        """Ragged rows that were left out."""

    def columns(self, block: Block, native: Mapping[int, pa.DataType], first_line: Callable[[], int]) -> list[pa.Array]:
        """One array for each name: the cells' text, or numbers where `native` asks for them and they are exact."""
        if block.regular and native and not _has_leading_zeros(block.data, self.layout.dialect.delimiter):
            columns = self._by_arrow(block.data, native)
            if columns and _are_sound([columns[index] for index in native]):
                return columns
        columns = self._by_arrow(block.data, {}) if block.regular else None
        return self._data_rows(columns or self._by_splitter(block.data, first_line))

    def _by_arrow(self, data: bytes, native: Mapping[int, pa.DataType]) -> list[pa.Array] | None:
        dialect, count = self.layout.dialect, len(self.layout.names)
        types = {str(index): native.get(index, pa.string()) for index in range(self.layout.width)}
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(data),
                pyarrow.csv.ReadOptions(column_names=list(types), use_threads=False, block_size=1 << 20),
                pyarrow.csv.ParseOptions(
                    delimiter=dialect.delimiter,
                    quote_char=dialect.quote or False,
                    newlines_in_values=bool(dialect.quote) and dialect.quote.encode() in data,
                ),
                pyarrow.csv.ConvertOptions(column_types=types, null_values=self.null_values, check_utf8=False),
            )
        except pa.ArrowInvalid:
            return None
        # Numbers stay in their chunks, as joining them would cost a copy and gain nothing.
        columns = [chunks if index in native else _joined(chunks) for index, chunks in enumerate(table.columns)]
        if any(pc.any(pc.not_equal(pc.utf8_trim_whitespace(extra), _EMPTY)).as_py() for extra in columns[count:]):
            return None
        return columns[:count]

    def records(self, data: bytes, first_line: Callable[[], int]) -> Iterator[Record]:
        try:
            yield from self.layout.dialect.split(data.decode())
        except QuoteError as error:
            raise self.source.error(str(error), first_line() + error.line) from None

    def _by_splitter(self, data: bytes, first_line: Callable[[], int]) -> list[pa.Array]:
        count = len(self.layout.names)
        parts, cells = [], []
        for record in self.records(data, first_line):
            if fault := self._fault(record.cells):
                if self.source.options.get("ragged_rows") != "skip" or len(record.cells) == count:
                    raise self.source.error(fault, first_line() + record.line)
                self.skipped += 1
                continue
            cells += record.cells[:count] + [""] * (count - len(record.cells))
            if len(cells) >= count * _ROWS_AT_ONCE:
                parts.append(pa.array(cells, pa.string()))
                cells = []
        flat = pa.concat_arrays([*parts, pa.array(cells, pa.string())])
        return [flat.take(np.arange(index, len(flat), count)) for index in range(count)]

    def _fault(self, cells: list[str]) -> str | None:
        count, delimiter, options = len(self.layout.names), self.layout.dialect.delimiter, self.source.options
        short = len(cells) < count and options.get("ragged_rows") != "fill"
        if short or any(map(str.strip, cells[count:])):
            fill = f"{setting(ragged_rows='fill')} to end such rows with nulls, or " if short else ""
            return (
                f"{shown(delimiter.join(cells))} has {len(cells)} value(s), but there are {count} column(s): "
                f"{shown(delimiter.join(self.layout.names))}. If these are wrong, set delimiter or skip_rows. "
                f"Else set {fill}{setting(ragged_rows='skip')} to leave them out, or skip_footer for last lines."
            )
        if delimiter == "\t" and "quote" not in options:
            for cell in cells:
                if "\n" in cell and cell.count("\t") >= max(1, (count - 1) * cell.count("\n")):
                    return (
                        f"the quoted value {shown(cell)} seems to swallow rows. Set {setting(quote=False)} if quotes "
                        f"are ordinary characters, or {setting(quote=self.layout.dialect.quote)} if it is one value."
                    )
        return None

    def _data_rows(self, columns: list[pa.Array]) -> list[pa.Array]:
        columns = _without(columns, [""] * len(columns))
        # In a file of one column, a value may well equal the name.
        if len(columns) > 1 and len(self.layout.header) == len(columns):
            rows, columns = len(columns[0]), _without(columns, self.layout.header)
            if len(columns[0]) < rows:
                self.source.note("left out rows that repeat the header.")
        return columns


def _joined(chunks: pa.ChunkedArray) -> pa.Array:
    return chunks.chunk(0) if chunks.num_chunks == 1 else chunks.combine_chunks()


def _are_sound(numbers: list[pa.Array]) -> bool:
    """No row may be blank, since only its text tells it from a row of NAs, and no float a rounded whole number."""
    if all(column.null_count for column in numbers) and pc.any(reduce(pc.and_, map(pc.is_null, numbers))).as_py():
        return False
    return all(magnitude(column) < EXACT_IN_FLOAT for column in numbers if pa.types.is_floating(column.type))


def _without(columns: list[pa.Array], cells: list[str]) -> list[pa.Array]:
    """The rows that are not these cells."""
    same = None
    for column, cell in zip(columns, cells, strict=True):
        equal = pc.equal(pc.utf8_trim_whitespace(column), pa.scalar(cell, pa.string()))
        same = equal if same is None else pc.and_(same, equal)
        if not same.true_count:
            return columns
    return [column.filter(pc.invert(same)) for column in columns]
