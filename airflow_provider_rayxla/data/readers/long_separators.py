"""Separators of several characters, and runs of spaces. They are replaced by one character, as Arrow requires."""

import re
from collections.abc import Iterator

from airflow_provider_rayxla.data.read_options import WHITESPACE
from airflow_provider_rayxla.data.readers.decoding import Text
from airflow_provider_rayxla.data.readers.records import LONGEST_QUOTED
from airflow_provider_rayxla.data.readers.source import Source
from airflow_provider_rayxla.data.refusals import Refusal

_MARK = b"\x1f"


class LongSeparated(Text):
    def __init__(self, source: Source) -> None:
        super().__init__(source)
        given, self.delimiter = source.options["delimiter"], _MARK.decode()
        self._runs = given == WHITESPACE
        self._separator = re.compile(rb"[ \t]+" if self._runs else re.escape(given.encode()))
        quote, escape = source.options.get("quote", '"') or "\0", source.options.get("escape", "")
        q, e = re.escape(quote), re.escape(escape)
        opening = r"(?<![^ \t\n])" if self._runs else rf"(?:(?<![^\n])|(?<={re.escape(given)})) *"
        letter = f"[^{q}{e}]++|{q}{q}" + (e and f"|{e}.")
        self._quote, self._quoted = quote.encode(), re.compile(rf"(?s)({opening}{q}(?:{letter})*+)({q}?)".encode())

    def blocks(self, skip_lines: int = 0) -> Iterator[bytes]:
        data = b""
        for block in super().blocks(skip_lines):
            if _MARK in block:
                raise Refusal("it holds the control character 0x1F. Remove that, or use a delimiter of one character.")
            data += block
            pieces = self._quoted.split(data) if self._quote in data else [data]
            is_open = len(pieces) > 1 and not pieces[-2]
            if not is_open or len(data) > LONGEST_QUOTED:
                yield self._joined(pieces)
                data = b""
        if data:
            yield self._joined(pieces)

    def _joined(self, pieces: list[bytes]) -> bytes:
        """Replace the separators and join the pieces. Only every third piece is outside quotes and may have any."""
        pieces[::3] = [self._separator.sub(_MARK, piece) for piece in pieces[::3]]
        data = b"".join(pieces)
        return data.replace(b"\n" + _MARK, b"\n").replace(_MARK + b"\n", b"\n").strip(_MARK) if self._runs else data
