"""A text file as UTF-8 with LF line ends, in pieces of bounded size."""

import codecs
import json
from collections.abc import Iterator
from itertools import chain, islice, pairwise

from airflow_provider_rayxla.data.readers.source import Source
from airflow_provider_rayxla.data.refusals import Refusal, setting

# The first piece is small, because readers examine it slowly to learn the column types, and then parse the rest faster.
_FIRST_BYTES = 16 << 10
# The codecs that a byte order mark stands for. Nothing else in a file tells its encoding for certain.
_MARKED = ("utf-8-sig", "utf-16", "utf-32")
_NOT_TEXT = {
    b"PK\x03\x04": "a ZIP archive or an Excel workbook. Unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save it as CSV",
    b"PAR1\x15": "Parquet. Pass format='parquet'",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard. Use gzip",
    b"\xfd7zXZ": "compressed with xz. Use gzip",
    **{b"BZh%d1AY&SY" % level: "compressed with bzip2. Use gzip" for level in range(1, 10)},
}
_ZERO_BYTES = (
    "it holds zero bytes, so it is damaged or not text. Pass format='bytes' for whole files, "
    f"or name its encoding, as in {setting(encoding='utf-16-le')}."
)


class Text:
    """The decoded content of a source file. Each call of `pieces` or `blocks` reads it from the start."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.delimiter: str | None = source.options.get("delimiter")
        with source.open() as file:
            head = file.read(4096)
        for magic, what in _NOT_TEXT.items():
            if head.startswith(magic):
                raise Refusal(f"this is not text, but {what}.")
        # A byte order mark overrides the option `encoding`, which applies to all files of a source and may not suit
        # this one.
        marked = json.detect_encoding(head)
        self._codec: str = marked if marked in _MARKED else source.options.get("encoding", "utf-8")

    def _raw(self) -> Iterator[bytes]:
        with self.source.open() as file:
            size = min(_FIRST_BYTES, self.source.block_bytes)
            # Ending on a line end saves copying a block to join it with the rest of its last line.
            while data := file.read(size) + file.readline(size):
                yield data
                size = self.source.block_bytes

    def _decoded(self) -> Iterator[bytes]:
        pieces = 0
        try:
            for text in codecs.iterdecode(self._raw(), self._codec):
                pieces += 1
                yield text.encode()
        except UnicodeError as error:
            raise self._undecodable(error, pieces) from None

    def _undecodable(self, error: UnicodeError, good_pieces: int) -> Refusal:
        if not isinstance(error, UnicodeDecodeError):
            fixes = f"{setting(encoding=f'{self._codec}-le')} or {setting(encoding=f'{self._codec}-be')}"
            return Refusal(f"it is not {self._codec} with a byte order mark. Name its byte order, as in {fixes}.")
        earlier = islice(codecs.iterdecode(self._raw(), self._codec), good_pieces)
        line = 1 + sum(text.count("\n") for text in earlier) + error.object[: error.start].count(b"\n")
        return Refusal(
            f"the bytes {error.object[error.start : error.start + 4]!r} are not {self._codec.removesuffix('-sig')}. "
            f"Name the file's encoding, as in {setting(encoding='cp1252')} for Western European Windows "
            "(cp1250 is Central European, cp1251 Cyrillic and cp932 Japanese), or save all of it as UTF-8.",
            line,
        )

    def pieces(self) -> Iterator[bytes]:
        """Yield the text in pieces that never end within a character, but may end within a line."""
        returns = b""
        for piece in self._decoded():
            if b"\0" in piece:
                raise Refusal(_ZERO_BYTES)
            data, returns = returns + piece, b""
            if b"\r" in data:
                body = data.rstrip(b"\r")
                returns = data[len(body) :]
                # CR CR LF is what Python's csv module writes on Windows to a file opened without newline="".
                data = body.replace(b"\r\r\n", b"\n").replace(b"\r\n", b"\n").replace(b"\r", b"\n")
            if data:
                yield data

    def blocks(self, skip_lines: int = 0) -> Iterator[bytes]:
        """Yield blocks of whole lines, without those that `skip_footer` leaves out. The last may lack its line end."""
        rest = b""
        for piece, following in pairwise(chain(self.pieces(), [b""])):
            data = rest + piece
            data = data if following else data.removesuffix(b"\x1a")  # The end-of-file mark of DOS.
            end = data.rfind(b"\n") + 1 if following else len(data)
            for _ in range(self.source.options.get("skip_footer", 0)):
                end = data[:end].rstrip().rfind(b"\n") + 1
            block, rest = data[:end], data[end:]
            if skip_lines:
                *skipped, block = block.split(b"\n", skip_lines)
                block = block if len(skipped) == skip_lines else b""
                skip_lines -= len(skipped)
            # Concatenating files leaves their byte order marks at the starts of lines.
            if b"\xef" in block:
                block = block.removeprefix(codecs.BOM_UTF8).replace(b"\n" + codecs.BOM_UTF8, b"\n")
            if block:
                yield block
