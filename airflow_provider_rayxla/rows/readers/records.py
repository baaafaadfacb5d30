"""Delimited text as records. Arrow parses what is regular; the splitter here takes the rest and knows line numbers."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from airflow_provider_rayxla.rows.readers.source import setting, shown

_LONGEST_QUOTED = 64 << 20


class Record(NamedTuple):
    line: int
    """Counted from 0 at the start of the text that was split."""
    cells: list[str]


class QuoteError(Exception):
    def __init__(self, line: int, start: int, text: str, *, unclosed: bool) -> None:
        fault = "is never closed" if unclosed else "is closed in the middle of its value"
        fixes = setting(escape="\\") + " if quotes are escaped so, or " + setting(quote=False)
        super().__init__(f"the quote in {shown(text)} {fault}. Set {fixes} if they are ordinary characters.")
        self.line, self.start, self.unclosed = line, start, unclosed


class Block(NamedTuple):
    data: bytes
    regular: bool
    """Whether Arrow reads its quotes as `Dialect.split` does. Arrow lets a stray quote swallow rows."""


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    quote: str = '"'
    escape: str = ""

    @cached_property
    def _field(self) -> re.Pattern[str]:
        delimiter, quote, escape = (re.escape(mark) for mark in (self.delimiter, self.quote, self.escape))
        pad = "" if self.delimiter == " " else " *+"
        escaped = f"|{escape}." if escape else ""
        inside = f"(?:[^{quote}{escape}]++|{quote}{quote}{escaped})*+"
        return re.compile(f"{pad}{quote}({inside})({quote}{pad})?|[^{delimiter}\n]*+", re.DOTALL)

    def _unquoted(self, value: str) -> str:
        if not self.escape:
            return value.replace(self.quote * 2, self.quote)
        quote, escape = re.escape(self.quote), re.escape(self.escape)
        return re.sub(f"{quote}({quote})|{escape}([{quote}{escape}])", lambda found: found[1] or found[2], value)

    def _quoted_record(self, text: str, start: int, line: int) -> tuple[list[str], int]:
        cells, position = [], start
        while found := self._field.match(text, position):
            position, following = found.end(), text[found.end() : found.end() + 1]
            if found[1] is not None and (not found[2] or following not in ("", "\n", self.delimiter)):
                excerpt = text[found.start() : found.start() + 80].partition("\n")[0]
                raise QuoteError(line, start, excerpt, unclosed=not found[2])
            cells.append(found[0] if found[1] is None else self._unquoted(found[1]))
            if following != self.delimiter:
                break
            position += 1
        return cells, position

    def split(self, text: str) -> Iterator[Record]:
        """The records that are not blank."""
        start = line = 0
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

    def _regular_end(self, data: bytes) -> int | None:
        """Where the last whole record ends, if every quote opens a value, closes one or is doubled."""
        if not self.quote or self.quote.encode() not in data:
            return len(data)
        if self.escape:
            return None
        codes = np.frombuffer(b"\n" + data + b"\n", np.uint8)
        quotes = np.flatnonzero(codes == ord(self.quote))
        neighbours = np.concatenate([codes[quotes[::2] - 1], codes[quotes[1::2] + 1]])
        if neighbours.tobytes().translate(None, f"\n{self.delimiter}{self.quote}".encode()):
            return None
        if len(quotes) % 2 == 0 and self.delimiter != "\t":
            return len(data)
        ends = np.flatnonzero(codes == ord("\n"))
        outside = np.searchsorted(quotes, ends) % 2 == 0
        # Writers of TSV seldom quote, so two stray quotes may pose as a value of many lines. That needs a close look.
        return None if self.delimiter == "\t" and not outside.all() else min(int(ends[outside][-1]), len(data))

    def _irregular_end(self, data: bytes) -> int:
        text = data.decode()
        try:
            for _ in self.split(text):
                pass
        except QuoteError as error:
            if error.unclosed:
                return len(text[: error.start].encode())
        return len(data)

    def blocks(self, lines: Iterable[bytes]) -> Iterator[Block]:
        """Blocks of whole lines, cut anew so that no quoted value spans two."""
        rest = b""
        for more in lines:
            data = rest + more
            regular_end = self._regular_end(data)
            end = self._irregular_end(data) if regular_end is None else regular_end
            if end:
                yield Block(data[:end], regular_end is not None)
            rest = data[end:]
            if len(rest) > _LONGEST_QUOTED:
                break
        if rest:  # Its quote is still open, so splitting it raises.
            yield Block(rest, regular=False)
