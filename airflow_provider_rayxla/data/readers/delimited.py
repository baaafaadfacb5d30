"""Reading CSV and TSV.

A file is read in two passes. The first infers each column's type from all of its values, and the second converts them,
so that all tables of a file have the same schema.
"""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial, reduce
from itertools import dropwhile, islice
from operator import not_

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_rayxla.data.readers.decoding import Text
from airflow_provider_rayxla.data.readers.layout import Layout, find_layout
from airflow_provider_rayxla.data.readers.long_separators import LongSeparated
from airflow_provider_rayxla.data.readers.records import Block
from airflow_provider_rayxla.data.readers.source import Source
from airflow_provider_rayxla.data.refusals import Refusal, setting, shown
from airflow_provider_rayxla.data.schema.conversions import magnitude
from airflow_provider_rayxla.data.schema.text_columns import TextColumn, ValueRefusal, null_words, settle
from airflow_provider_rayxla.protocol.null_forms import EXACT_IN_FLOAT

_TOTAL = re.compile(r"\s*((grand )?totals?|sum|summe|gesamt|totale|totaal)\s*:?\s*", re.IGNORECASE)
_SCAN_BYTES = 128 << 10  # Small enough for the temporary arrays to stay in the processor's cache.
_ROWS_AT_ONCE = 20_000
# A value that opens with a quote and is not quoted by either rule: that of doubled quotes, or that of backslashes.
_STRAY_QUOTE = re.compile(rb'(?m)(?:^|\t) *"(?!(?:[^"\t\n]++|"")*+" *(?:\t|$)|(?:[^"\\\t\n]++|\\.)*+" *(?:\t|$))')

_Cells = list[pa.ChunkedArray]
"""A block's columns: text, or numbers where Arrow could parse them exactly."""


def _has_codes(data: bytes, delimiter: str) -> bool:
    """Whether the block may have a value like 007, 0x7 or a phone number, which Arrow would parse as a number."""
    if b"+" in data and re.search(rb"\+\d{8}", data):
        return True
    codes, mark, zero = np.frombuffer(data, np.uint8), ord(delimiter), ord("0")
    for start in range(0, len(codes), _SCAN_BYTES):
        window = codes[start : start + _SCAN_BYTES + 2]
        # Line ends, tabs, spaces and quotes all come before the comma in ASCII.
        opens, goes_on = window[:-2] <= ord(","), window[2:] >= zero
        if mark > ord(","):
            opens, goes_on = opens | (window[:-2] == mark), goes_on & (window[2:] != mark)
        if (opens & goes_on & (window[1:-1] == zero)).any():
            return True
    return data[:1] == b"0" and data[1:2].isalnum()


def _may_hide_rows(numbers: _Cells, header: list[str]) -> bool:
    """Whether a row that should be dropped may be among these parsed numbers.

    Once parsed, a blank row looks like a row of NAs, and a repeated header of years looks like a row of data. Such a
    block has to be read as text.
    """
    if all(column.null_count for column in numbers) and pc.any(reduce(pc.and_, map(pc.is_null, numbers))).as_py():
        return True
    try:
        return bool(header and pc.any(reduce(pc.and_, map(pc.equal, numbers, map(float, header)))).as_py())
    except ValueError:
        return False


def _without(columns: _Cells, row: list[str]) -> _Cells:
    """Drop the rows whose trimmed cells equal `row`."""
    same = None
    for column, cell in zip(columns, row, strict=True):
        equal = pc.equal(pc.utf8_trim_whitespace(column), pa.scalar(cell, pa.string()))
        same = equal if same is None else pc.and_(same, equal)
        if not pc.any(same).as_py():
            return columns
    return [column.filter(pc.invert(same)) for column in columns]


class _Reader:
    def __init__(self, text: Text, layout: Layout) -> None:
        self.text, self.layout, self.dialect = text, layout, layout.dialect
        self.source, self.options = text.source, text.source.options
        self.skipped = 0
        names = [name or f"column_{index + 1}" for index, name in enumerate(layout.names)]
        # If `columns` names something that the file lacks, it is a Hive column or a mistake. All columns are then read,
        # so that the error for a mistake can list them.
        wanted = self.options["columns"] if set(self.options.get("columns", [""])) <= set(names) else names
        self.columns = {
            index: TextColumn(name, self.options, self.source.note, keep_text=name in self.source.text)
            for index, name in enumerate(names)
            if name in wanted
        }
        counts = Counter(names)
        if twice := [name for name in self.options.get("columns", names) if counts[name] > 1]:
            fix = setting(header=True, column_names=["..."])
            raise Refusal(f"two columns are named {twice[0]!r}. Name them all with {fix}.", layout.skip_lines)

    def _blocks(self) -> Iterator[Block]:
        return self.dialect.blocks(self.text.blocks(self.layout.skip_lines), self.layout.skip_lines + 1)

    def _with_numbers(self, block: Block, *, second_pass: bool) -> _Cells | None:
        """Let Arrow parse the columns that have been numbers so far. Return None if that could lose information."""
        types = {index: kind for index, column in self.columns.items() if (kind := column.native_type)}
        if not block.regular or not types or (not second_pass and _has_codes(block.data, self.dialect.delimiter)):
            return None
        if not (cells := self._by_arrow(block, types)):
            return None
        numbers = [cells[index] for index in types]
        if _may_hide_rows(numbers, [name for index, name in enumerate(self.layout.header) if index in types]):
            return None
        return cells if second_pass or max(map(magnitude, numbers)) < EXACT_IN_FLOAT else None

    def _cells(self, block: Block, *, second_pass: bool = False) -> _Cells:
        """Return the block's columns, without blank rows and repeated headers."""
        if cells := self._with_numbers(block, second_pass=second_pass):
            return cells
        cells = (block.regular and self._by_arrow(block, {})) or self._by_splitter(block)
        cells = _without(cells, [""] * len(cells))
        # In a file of one column, a value may well equal the name.
        if 1 < len(cells) == len(self.layout.header):
            rows, cells = len(cells[0]), _without(cells, self.layout.header)
            if len(cells[0]) < rows:
                self.source.note("left out rows that repeat the header.")
        return cells

    def _by_arrow(self, block: Block, numbers: dict[int, pa.DataType]) -> _Cells | None:
        types = [numbers.get(index, pa.string()) for index in range(self.layout.width)]
        cells = self.dialect.parse(block.data, types, null_words(self.options)) or []
        named, extra = cells[: len(self.layout.names)], cells[len(self.layout.names) :]
        return None if extra and len(_without(extra, [""] * len(extra))[0]) else named

    def _by_splitter(self, block: Block) -> _Cells:
        count, rows, chunks = len(self.layout.names), self._rows(block), []
        while some := list(islice(rows, _ROWS_AT_ONCE)):
            chunks.append([pa.array(column, pa.string()) for column in zip(*some, strict=True)])
        return [pa.chunked_array([chunk[index] for chunk in chunks], pa.string()) for index in range(count)]

    def _rows(self, block: Block) -> Iterator[list[str]]:
        count, joined, ragged = (
            len(self.layout.names),
            self.layout.shown_delimiter.join,
            self.options.get("ragged_rows"),
        )
        for line, cells in self.dialect.split(block.data.decode(), block.line):
            short = len(cells) < count and ragged != "fill"
            if not short and not any(map(str.strip, cells[count:])):
                if self.dialect.delimiter == "\t" and "quote" not in self.options:
                    self._refuse_swallowed_rows(cells, line)
                yield cells[:count] + [""] * (count - len(cells))
            elif ragged == "skip":
                self.skipped += 1
            else:
                fill = f"{setting(ragged_rows='fill')} to end such rows with nulls, or " if short else ""
                raise Refusal(
                    f"{shown(joined(cells))} has {len(cells)} value(s), but there are {count} column(s): "
                    f"{shown(joined(self.layout.names))}. If these are wrong, set delimiter or skip_rows. "
                    f"Else set {fill}{setting(ragged_rows='skip')} to leave them out, or skip_footer for last lines.",
                    line,
                )

    def _refuse_swallowed_rows(self, cells: list[str], line: int) -> None:
        """Refuse a quoted TSV value with so many tabs and line ends that it is probably rows between stray quotes."""
        for cell in cells:
            if "\n" in cell and cell.count("\t") >= max(1, (len(self.layout.names) - 1) * cell.count("\n")):
                raise Refusal(
                    f"the quoted value {shown(cell)} seems to swallow rows. Set {setting(quote=False)} if quotes "
                    f"are ordinary characters, or {setting(quote=self.dialect.quote)} if it is one value.",
                    line,
                )

    def _refuse_totals(self, before: _Cells, cells: _Cells) -> None:
        """Refuse a last row of totals, as spreadsheets have. It would become a training example with extreme values."""
        row = {index: cells[index][-1].as_py() for index in self.columns}
        words = [(index, cell) for index, cell in row.items() if isinstance(cell, str) and re.search(r"[^\W\d]", cell)]
        if len(row) > 1 and len(words) == 1 and _TOTAL.fullmatch(words[0][1]):
            index, word = words[0]
            texts = [part[index] for part in (before, cells) if part and part[index].type == pa.string()]
            if sum(pc.sum(pc.equal(text, word)).as_py() for text in texts) == 1:
                fix = f"{setting(skip_footer=1)} to leave it out, or {setting(skip_footer=0)} to keep it"
                raise ValueRefusal(self.columns[index].name, word.strip(), f"seems to start a row of sums. Set {fix}.")

    def tables(self) -> Iterator[pa.Table]:
        held: list[_Cells] = []
        last: tuple[_Cells, _Cells] = [], []
        rows = 0
        for number, block in enumerate(self._blocks()):
            cells = self._cells(block)
            for index, column in self.columns.items():
                column.observe(cells[index])
            # A file of up to two blocks is held in memory for the second pass. A longer one is parsed again.
            held = [*held, cells] if number < 2 else []
            last, rows = (last[1], cells) if len(cells[0]) else last, rows + len(cells[0])
        if rows > 1 and "skip_footer" not in self.options:
            self._refuse_totals(*last)
        settle(list(self.columns.values()), self.source.note, self.dialect.delimiter)
        if self.skipped:
            self.source.note(f"left out {self.skipped} row(s) with too few or too many values.")
        if held:
            yield pa.concat_tables(map(self._table, held))
        else:
            yield from (self._table(self._cells(block, second_pass=True)) for block in self._blocks())

    def _table(self, cells: _Cells) -> pa.Table:
        kept = (item for item in self.columns.items() if self.layout.names[item[0]] or not item[1].is_empty)
        return pa.table({column.name: column.convert(cells[index]) for index, column in kept})

    def line_of(self, refusal: ValueRefusal) -> int | None:
        """Find the first line that has the refused value in its column."""
        index = next(index for index, column in self.columns.items() if column.name == refusal.column)
        for block in self._blocks():
            if refusal.value.encode() in block.data:
                for line, cells in self.dialect.split(block.data.decode(), block.line):
                    if index < len(cells) and cells[index].strip() == refusal.value:
                        return line
        return None


def _quotes_are_letters(text: Text) -> bool:
    """Whether a value opens with a quote that does not enclose it, though every line below any titles has the same
    tabs.
    """
    options = text.source.options
    blocks = partial(text.blocks, options.get("skip_rows", 0))
    if options.keys() & {"quote", "escape"} or options.get("delimiter", "\t") != "\t":
        return False
    head = next(blocks(), b"").lstrip(b"\n").split(b"\n")
    first = next((line for line in head if b"\t" in line), None)
    # A header that is all in quotes shows that the file's writer quotes values, and has only failed to escape one.
    if first is None or all(re.fullmatch(rb'"[^"]*"', cell) for cell in first.split(b"\t")):
        return False
    # A first tab that comes late and among quotes is in a value, and the lines above it are rows and no titles.
    if first != head[0] and b'"' in first:
        return False
    if not any(b'"' in block and _STRAY_QUOTE.search(block) for block in blocks()):
        return False
    tabs = (line.count(b"\t") for block in blocks() for line in block.split(b"\n") if line.strip())
    return len(set(dropwhile(not_, tabs))) == 1


def _layout_of(text: Text, default_delimiter: str) -> Layout | None:
    if _quotes_are_letters(text):
        unquoted = Text(replace(text.source, options={**text.source.options, "quote": ""}))
        if (layout := find_layout(unquoted, default_delimiter)) and layout.dialect.delimiter == "\t":
            text.source.note("read quotes as ordinary characters, since some are never closed.")
            return layout
    return find_layout(text, default_delimiter)


def read_delimited(source: Source, default_delimiter: str) -> Iterator[pa.Table]:
    text = (LongSeparated if len(source.options.get("delimiter", "")) > 1 else Text)(source)
    if layout := _layout_of(text, default_delimiter):
        reader = _Reader(text, layout)
        try:
            yield from reader.tables()
        except ValueRefusal as refusal:
            raise Refusal(str(refusal), reader.line_of(refusal)) from None
