"""CSV and TSV. All blocks are surveyed before the first is converted, so that a file has one schema."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_rayxla.rows.readers.cells import Parser
from airflow_provider_rayxla.rows.readers.column_types import Column, Refusal, settle
from airflow_provider_rayxla.rows.readers.decoding import Text
from airflow_provider_rayxla.rows.readers.layout import Layout, find_layout
from airflow_provider_rayxla.rows.readers.records import Block
from airflow_provider_rayxla.rows.readers.source import Source, setting

_NULL_MARKS = ["", "N/A", "n/a", "#N/A", "#NA", "<NA>", "NULL", "null", "NaN", "\\N"]
# Namibia, North America, a name, an answer: these are missing values only among numbers, flags and dates.
_NULL_WORDS = ["NA", "na", "nan", "None", "NaT"]
_NULL = pa.scalar(None, pa.string())
_TOTAL = re.compile(r"\s*((grand )?totals?|sum|summe|gesamt|totale|totaal)\s*:?\s*", re.IGNORECASE)

_Parsed = dict[int, tuple[pa.Array, pa.Array]]


def _nulled(values: pa.Array, words: pa.Array) -> pa.Array:
    missing = pc.is_in(values, words)
    return pc.if_else(missing, _NULL, values) if missing.true_count else values


class _Reader:
    def __init__(self, text: Text, layout: Layout) -> None:
        self.text, self.layout, self.source = text, layout, text.source
        options = self.source.options
        given = ["", *(word.strip() for word in options["null_values"])] if "null_values" in options else None
        nulls = given or _NULL_MARKS + _NULL_WORDS
        self.parser = Parser(self.source, layout, nulls)
        self.nulls = pa.array(nulls, pa.string())
        self.text_nulls = pa.array(given or _NULL_MARKS, pa.string())
        self.declared_text_nulls = pa.array(given or [""], pa.string())
        names = [name or f"column_{index + 1}" for index, name in enumerate(layout.names)]
        # A name that the file lacks is a Hive column or a mistake, and the message for that needs all names.
        wanted = options["columns"] if set(options.get("columns", [""])) <= set(names) else names
        self.columns = {index: Column(name, self.source) for index, name in enumerate(names) if name in wanted}
        counts = Counter(column.name for column in self.columns.values())
        if twice := [name for name, count in counts.items() if count > 1 and name in options.get("columns", names)]:
            fix = setting(header=True, column_names=["..."])
            raise self.source.error(f"two columns are named {twice[0]!r}. Name them all with {fix}.", layout.skip_lines)

    def _blocks(self) -> Iterator[Block]:
        return self.layout.dialect.blocks(self.text.blocks(self.layout.skip_lines))

    def _first_line(self, block_index: int) -> int:
        """Counted only for an error, as counting lines costs a sixth of parsing them."""
        earlier = islice(self._blocks(), block_index)
        return self.layout.skip_lines + 1 + sum(block.data.count(b"\n") for block in earlier)

    def _native(self) -> dict[int, pa.DataType]:
        return {index: kind for index, column in self.columns.items() if (kind := column.native_type) is not None}

    def _parsed(self) -> Iterator[_Parsed]:
        """For each block and column: its cells, and the same trimmed and with nulls unless it is known to be text."""
        for number, block in enumerate(self._blocks()):
            cells = self.parser.columns(block, self._native(), partial(self._first_line, number))
            texts = [i for i, column in self.columns.items() if not column.is_text and cells[i].type == pa.string()]
            values, rows = {}, len(cells[0])
            if texts:  # Together, because in a small file it is the number of calls that costs.
                joined = _nulled(pc.utf8_trim_whitespace(pa.concat_arrays([cells[i] for i in texts])), self.nulls)
                values = {index: joined.slice(place * rows, rows) for place, index in enumerate(texts)}
            yield {index: (cells[index], values.get(index, cells[index])) for index in self.columns}

    def tables(self) -> Iterator[pa.Table]:
        held: list[_Parsed] = []
        last: _Parsed = {}
        for parsed in self._parsed():
            for index, (_, values) in parsed.items():
                self.columns[index].observe(values)
            # A small first block and one more are kept; a longer file is parsed again.
            held.append(parsed if len(held) < 2 else {})
            last = parsed if any(len(cells) for cells, _ in parsed.values()) else last
        if last and "skip_footer" not in self.source.options:
            self._refuse_totals(last)
        settle(list(self.columns.values()), self.source, self.layout.dialect.delimiter)
        if self.parser.skipped:
            self.source.note(f"left out {self.parser.skipped} row(s) with too few or too many values.")
        if len(held) > 2:
            held.clear()
            yield from map(self._table, self._parsed())
        elif held:
            yield pa.concat_tables(map(self._table, held))

    def _refuse_totals(self, parsed: _Parsed) -> None:
        """A spreadsheet's last row of sums would pass for one more example, with extreme values."""
        row = {index: cells[-1].as_py() for index, (cells, _) in parsed.items()}
        words = [(index, cell) for index, cell in row.items() if isinstance(cell, str) and re.search(r"[^\W\d]", cell)]
        if len(row) > 1 and len(words) == 1 and _TOTAL.fullmatch(words[0][1]):
            index, word = words[0]
            if len(parsed[index][0]) > 1 and pc.equal(parsed[index][0], word).true_count == 1:
                fixes = f"{setting(skip_footer=1)} to leave it out, or {setting(skip_footer=0)} to keep it"
                raise Refusal(self.columns[index].name, word.strip(), f"seems to start a row of sums. Set {fixes}.")

    def _table(self, parsed: _Parsed) -> pa.Table:
        arrays = {}
        for index, (cells, values) in parsed.items():
            column = self.columns[index]
            if values.type != pa.string():
                arrays[column.name] = values
            elif column.is_text:
                arrays[column.name] = self._text(column, cells)
            elif self.layout.names[index] or not column.empty:
                arrays[column.name] = column.convert(values)
        return pa.table(arrays)

    def _text(self, column: Column, cells: pa.Array) -> pa.Array:
        cells = pc.utf8_trim_whitespace(cells) if self.source.options.get("trim", True) else cells
        if column.declared or "null_values" in self.source.options:
            return _nulled(cells, self.declared_text_nulls)
        missing = pc.is_in(cells, self.nulls)
        if not missing.true_count:
            return cells
        for word in sorted(set(cells.filter(missing).unique().to_pylist()).intersection(_NULL_WORDS)):
            self.source.note(
                f"kept {word!r} as a value in the text column {column.name!r}. "
                f"If it means a missing value, set {setting(null_values=[word])}."
            )
        return _nulled(cells, self.text_nulls)

    def line_of(self, refusal: Refusal) -> int | None:
        index = next(index for index, column in self.columns.items() if column.name == refusal.column)
        for number, block in enumerate(self._blocks()):
            if str(refusal.value).encode() in block.data:
                first_line = partial(self._first_line, number)
                for line, cells in self.parser.records(block.data, first_line):
                    if index < len(cells) and cells[index].strip() == refusal.value:
                        return first_line() + line
        return None


def read_delimited(source: Source, default_delimiter: str) -> Iterator[pa.Table]:
    text = Text(source)
    if layout := find_layout(text, default_delimiter):
        reader = _Reader(text, layout)
        try:
            yield from reader.tables()
        except Refusal as refusal:
            raise source.error(str(refusal), reader.line_of(refusal)) from None
