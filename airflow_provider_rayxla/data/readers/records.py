"""Splitting delimited text into records.

Arrow's fast parser gets the blocks that it is sure to read correctly, which are called regular. A slower splitter in
Python takes the others, and can report the line number of a fault.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from airflow_provider_rayxla.data.refusals import Refusal, setting, shown

LONGEST_QUOTED = 64 << 20


class Record(NamedTuple):
    line: int
    cells: list[str]


class Block(NamedTuple):
    line: int
    data: bytes
    regular: bool
    """Whether Arrow reads its quotes as `Dialect.split` does. Arrow lets a stray quote swallow rows."""


class Dialect:
    def __init__(self, delimiter: str, quote: str, escape: str) -> None:
        self.delimiter, self.quote = delimiter, quote
        # If quoting is off, a zero byte takes the quote's place in the patterns. Text with a zero byte is refused
        # earlier, so it never matches.
        d, q, e = (mark and rf"\x{ord(mark):02x}" for mark in (delimiter, quote or "\0", escape))
        space, pad = ("", "") if delimiter == " " else (" ", " *")
        letter = f"[^{q}{e}]|{q}{q}" + (e and f"|{e}.")
        self._field = re.compile(rf"{pad}{q}((?:[^{q}{e}]++|{letter})*+)({q}{pad})?|[^{d}\n]*+", re.DOTALL)
        self._escaped = re.compile(f"{q}({q})" + (e and f"|{e}([{q}{e}])"))
        # TSV is seldom quoted, so what looks like a quoted value of several lines may be rows between two stray quotes.
        # Such a value does not count as regular.
        line_end = r"\n" if delimiter == "\t" else ""
        quoted = {True: f"{q}(?:[^{q}{e}{line_end}]|{q}{q})*{q}", False: f"{pad}{q}(?:{letter})*{q}{pad}"}
        bare = rf"{pad}(?:[^{q}{d}{space}\n][^{d}\n]*)?"
        fields = {regular: f"(?:{value}|{bare})" for regular, value in quoted.items()}
        self._records = {regular: rf"(?s)^(?:(?:{field}{d})*{field}(?:\n|$))*" for regular, field in fields.items()}
        """Two patterns for the records at the start of a text: under True regular ones, under False any whole ones."""

    def _quoted_record(self, text: str, position: int, line: int) -> tuple[list[str], int]:
        cells = []
        while found := self._field.match(text, position):
            position, following = found.end(), text[found.end() : found.end() + 1]
            if found[1] is not None and (not found[2] or following not in ("", "\n", self.delimiter)):
                value = shown(text[found.start() : found.start() + 80].partition("\n")[0])
                fault = "is closed in the middle of its value" if found[2] else "is never closed"
                fixes = setting(escape="\\") + " if quotes are escaped so, or " + setting(quote=False)
                raise Refusal(f"the quote in {value} {fault}. Set {fixes} if they are ordinary characters.", line)
            cells.append(found[0] if found[1] is None else self._escaped.sub(lambda pair: pair[0][1], found[1]))
            if following != self.delimiter:
                break
            position += 1
        return cells, position

    def split(self, text: str, line: int) -> Iterator[Record]:
        """Yield the records that are not blank. `line` is the number of the text's first line."""
        start = 0
        while start < len(text):
            end = text.find("\n", start)
            end = len(text) if end < 0 else end
            if self.quote and self.quote in text[start:end]:
                cells, end = self._quoted_record(text, start, line)
            else:
                cells = text[start:end].split(self.delimiter)
            if any(map(str.strip, cells)):
                yield Record(line, cells)
            line += text.count("\n", start, end) + 1
            start = end + 1

    def blocks(self, lines: Iterable[bytes], line: int) -> Iterator[Block]:
        """Regroup blocks of whole lines so that no quoted value spans two blocks, and mark the regular ones."""
        data = b""
        for more in lines:
            data += more
            for regular, records in self._records.items():
                rest = b""
                if self.quote and self.quote.encode() in data:
                    rest = pc.replace_substring_regex(pa.scalar(data), records, "").as_py()
                if block := data[: len(data) - len(rest)]:
                    yield Block(line, block, regular)
                    line += int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")))
                data = rest
            if len(data) > LONGEST_QUOTED:
                break
        # What is left starts with a faulty quote. `split` raises the error for it.
        if data:
            yield Block(line, data, regular=False)

    def parse(self, data: bytes, types: Sequence[pa.DataType], nulls: Sequence[str]) -> list[pa.ChunkedArray] | None:
        """Parse a regular block with Arrow. Return None if a row has the wrong width or a value the wrong type."""
        names = [str(index) for index in range(len(types))]
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(data),
                pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=1 << 20),
                pyarrow.csv.ParseOptions(
                    delimiter=self.delimiter,
                    quote_char=self.quote or False,
                    newlines_in_values=bool(self.quote) and self.quote.encode() in data,
                ),
                pyarrow.csv.ConvertOptions(
                    column_types=dict(zip(names, types, strict=True)), null_values=nulls, check_utf8=False
                ),
            )
        except pa.ArrowInvalid:
            return None
        return list(table.columns)
