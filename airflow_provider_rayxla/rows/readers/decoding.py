"""A text file as UTF-8 with LF line ends, in pieces of bounded size, whatever it was saved as."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterator
from itertools import chain

from airflow_provider_rayxla.rows.readers.source import Source, setting

# The first piece is small, so that a reader can look at it closely and then take the rest at speed.
_FIRST_BYTES = 16 << 10

# UTF-32 comes first, as its little-endian mark starts with that of UTF-16.
_WIDE = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")
_MARKS = {"\ufeff".encode(codec): codec for codec in (*_WIDE, "utf-8")}
_NOT_TEXT = {
    b"PK\x03\x04": "a ZIP archive or an Excel workbook. Unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save it as CSV",
    b"PAR1\x15": "Parquet. Pass format='parquet'",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard. Use gzip",
    b"\xfd7zXZ": "compressed with xz. Use gzip",
    b"BZh91AY": "compressed with bzip2. Use gzip",
}


def _wide_codec(head: bytes) -> str | None:
    """UTF-16 or UTF-32 without a mark: the reading in which the zero bytes are halves of ASCII characters."""
    if b"\0" not in head:
        return None
    scores = {}
    for codec in _WIDE:
        text = head.decode(codec, "ignore")
        has_lines = "\n" in text or "\r" in text or b"\n" not in head
        if text and has_lines and "\0" not in text:
            scores[codec] = len(text.encode("ascii", "ignore")) / len(text)
    best = max(scores, key=scores.__getitem__, default=None)
    return best if best and scores[best] > 0.02 else None


def _is_utf8(decoder: codecs.IncrementalDecoder, data: bytes) -> bool:
    try:
        if not data or not data.isascii() or decoder.getstate()[0]:
            decoder.decode(data, final=not data)
    except UnicodeDecodeError:
        return False
    return True


def _without_footer(blocks: Iterator[bytes], count: int) -> Iterator[bytes]:
    """All but the last `count` lines that are not blank."""
    rest = b""
    for block in blocks:
        data = rest + block
        end = len(data)
        for _ in range(count):
            end = data[:end].rstrip().rfind(b"\n") + 1
        yield data[:end]
        rest = data[end:]


class Text:
    """Can be read many times. A file of about one block is read from disk once."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self._held: list[bytes] | None = None
        self._start, self._codec = self._encoding()

    def _raw(self) -> Iterator[bytes]:
        if self._held is not None:
            yield from self._held
            return
        held: list[bytes] = []
        with self.source.open() as file:
            size = min(_FIRST_BYTES, self.source.block_bytes)
            # Ending on a line end saves copying a block to join it with the rest of its last line.
            while data := file.read(size) + file.readline(size):
                held.append(data if len(held) < 2 else b"")
                yield data
                size = self.source.block_bytes
        self._held = held if len(held) <= 2 else None

    def _encoding(self) -> tuple[int, str]:
        """The length of the byte order mark, and the codec. A mark wins over `encoding`, which serves many files."""
        pieces = self._raw()
        head = next(pieces, b"")
        for magic, what in _NOT_TEXT.items():
            if head.startswith(magic):
                raise self.source.error(f"this is not text, but {what}.")
        for mark, codec in _MARKS.items():
            if head.startswith(mark):
                return len(mark), codec
        given, wide = self.source.options.get("encoding"), _wide_codec(head[:4096])
        if given in ("utf-16", "utf-32"):
            return 0, wide or f"{given}-le"
        if given or wide:
            return 0, given or wide or ""
        decoder = codecs.getincrementaldecoder("utf-8")()
        if all(_is_utf8(decoder, data) for data in chain([head], pieces, [b""])):
            return 0, "utf-8"
        self._assume_western()
        return 0, "cp1252"

    def _assume_western(self) -> None:
        """Western text has its accented letters one or two at a time, and they do not pair up as UTF-8."""
        for data in self._raw():
            if not data.decode("utf-8", "ignore").isascii() or re.search(rb"[\x80-\xff]{4}", data):
                for _ in self._decoded("utf-8", 0):
                    pass
        self.source.note(f"not UTF-8, so read as Windows-1252. If letters look wrong, set {setting(encoding='...')}.")

    def _decoded(self, codec: str, start: int) -> Iterator[bytes]:
        decoder = codecs.getincrementaldecoder(codec)()
        for index, raw in enumerate(chain(self._raw(), [b""])):
            data = raw if index else raw[start:]
            if codec == "utf-8" and data and data.isascii() and not decoder.getstate()[0]:
                yield data
                continue
            try:
                yield decoder.decode(data, final=not raw).encode()
            except UnicodeDecodeError as error:
                lines = sum(earlier.count(b"\n") for _, earlier in zip(range(index), self._raw(), strict=False))
                raise self.source.error(
                    f"the bytes {error.object[error.start : error.end + 3]!r} are not {codec}. Name the file's "
                    f"encoding, as in {setting(encoding='cp1251')}, or save all of it as UTF-8.",
                    lines + error.object.count(b"\n", 0, error.start) + 1,
                ) from None

    def pieces(self) -> Iterator[bytes]:
        """Pieces that end between characters, but maybe within a line."""
        returns = b""
        for piece in self._decoded(self._codec, self._start):
            if b"\0" in piece:
                raise self.source.error(
                    "it holds zero bytes, so it is damaged or not text. Pass format='bytes' for whole files, "
                    f"or name its encoding, as in {setting(encoding='utf-16')}."
                )
            data, returns = returns + piece, b""
            if b"\r" in data:
                body = data.rstrip(b"\r")
                returns = data[len(body) :]
                # CR CR LF is what Python's csv module writes on Windows to a file opened without newline="".
                data = body.replace(b"\r\r\n", b"\n").replace(b"\r\n", b"\n").replace(b"\r", b"\n")
            if data:
                yield data

    def blocks(self, skip_lines: int = 0) -> Iterator[bytes]:
        """Whole lines. The last may lack its line end."""
        footer = self.source.options.get("skip_footer")
        for block in _without_footer(self._whole_lines(), footer) if footer else self._whole_lines():
            rest = block
            if skip_lines:
                lines = block.split(b"\n", skip_lines)
                rest = lines[-1] if len(lines) > skip_lines else b""
                skip_lines -= len(lines) - 1
            if b"\xef" in rest:  # Files that were joined keep their byte order marks.
                rest = rest.removeprefix(codecs.BOM_UTF8).replace(b"\n" + codecs.BOM_UTF8, b"\n")
            if rest:
                yield rest

    def _whole_lines(self) -> Iterator[bytes]:
        pieces = self.pieces()
        data = next(pieces, b"")
        for following in pieces:
            if end := data.rfind(b"\n") + 1:
                yield data[:end]
            data = data[end:] + following
        yield data.removesuffix(b"\x1a")  # The end-of-file mark of DOS.
