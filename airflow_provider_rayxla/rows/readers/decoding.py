"""A text file as UTF-8 with LF line ends, in pieces of bounded size, whatever it was saved as."""

import codecs
import math
import re
from collections.abc import Iterator
from itertools import chain, islice, pairwise

import charset_normalizer

from airflow_provider_rayxla.rows.readers.source import Refusal, Source, setting

# The first piece is small, so that a reader can look at it closely and then take the rest at speed.
_FIRST_BYTES = 16 << 10
_WIDE_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_WIDE = ["utf_16_le", "utf_16_be", "utf_16", "utf_32_le", "utf_32_be", "utf_32"]
# A few accented letters do not tell one code page from another, so only the commonest is a candidate.
_NARROW = ["utf_8", "cp1252"]
# Samples that end between characters: before half of a surrogate pair, and after all bytes of a UTF-8 sequence.
_WIDE_SAMPLE = re.compile(rb".{0,4095}\Z|(?:.{4})*[^\xd8-\xdb]{4}|.*", re.DOTALL)
_NARROW_SAMPLE = re.compile(rb"[\x80-\xff][^\r\n]{0,500}[\x80-\xbf]*")
_LINE_END = re.compile("[\r\n]")
_ASCII = re.compile("[\t-~]")
_NOT_TEXT = {
    b"PK\x03\x04": "a ZIP archive or an Excel workbook. Unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save it as CSV",
    b"PAR1\x15": "Parquet. Pass format='parquet'",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard. Use gzip",
    b"\xfd7zXZ": "compressed with xz. Use gzip",
    b"BZh91AY": "compressed with bzip2. Use gzip",
}
_ZERO_BYTES = (
    "it holds zero bytes, so it is damaged or not text. Pass format='bytes' for whole files, "
    f"or name its encoding, as in {setting(encoding='utf-16')}."
)


def _detect(sample: bytes, candidates: list[str]) -> str | None:
    """Tables score as noise in any encoding, so there is no threshold. The best match has lines, and most ASCII."""
    matches = charset_normalizer.from_bytes(
        sample, cp_isolation=candidates, threshold=math.inf, preemptive_behaviour=False
    )

    def rank(match: charset_normalizer.CharsetMatch) -> tuple[bool, bool, float]:
        text = str(match)
        return match.encoding != "cp1252", bool(_LINE_END.search(text)), len(_ASCII.findall(text)) / (len(text) or 1)

    best = max(matches, key=rank, default=None)
    return best.encoding if best else None


def _is_western(data: bytes) -> bool:
    """Western text has its accented letters one or two at a time, and they do not pair up as UTF-8."""
    return data.decode("utf-8", "ignore").isascii() and "\ufffd" * 4 not in data.decode("ascii", "replace")


class Text:
    """Can be read many times."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.delimiter: str | None = source.options.get("delimiter")
        with source.open() as file:
            head = file.read(4096)
        for magic, what in _NOT_TEXT.items():
            if head.startswith(magic):
                raise Refusal(f"this is not text, but {what}.")
        # A byte order mark wins over `encoding`, which serves many files.
        marked = head.startswith((codecs.BOM_UTF8, *_WIDE_MARKS))
        self._given: str | None = None if marked else source.options.get("encoding")
        self._codec = "utf-8-sig" if head.startswith(codecs.BOM_UTF8) else self._given
        """None while the file has been ASCII, which says nothing about the rest."""
        has_zeros = head.count(0) * 100 > len(head)
        if head.startswith(_WIDE_MARKS) or (has_zeros and self._given in (None, "utf-16", "utf-32")):
            self._codec = _detect(_WIDE_SAMPLE.findall(head)[0], _WIDE)
            # Almost any bytes decode as UTF-16, but damaged ones lose their line ends by it.
            sign = _LINE_END if b"\n" in head else _ASCII
            if not self._codec or not (marked or self._given or sign.search(head.decode(self._codec, "ignore"))):
                raise Refusal(_ZERO_BYTES)
        elif self._given in ("utf-16", "utf-32"):
            self._codec = f"{self._given}-le"

    def _raw(self) -> Iterator[bytes]:
        with self.source.open() as file:
            size = min(_FIRST_BYTES, self.source.block_bytes)
            # Ending on a line end saves copying a block to join it with the rest of its last line.
            while data := file.read(size) + file.readline(size):
                for _ in range(3):  # Else a sample could end within a UTF-8 sequence.
                    data += file.read(1) if b"\x80" <= file.peek(1)[:1] < b"\xc0" else b""
                yield data
                size = self.source.block_bytes

    def _decoded(self) -> Iterator[bytes]:
        decoder = None
        for index, data in enumerate(chain(self._raw(), [b""])):
            unsure = not self._given and self._codec in (None, "cp1252") and not data.isascii()
            if unsure and (sample := _NARROW_SAMPLE.search(data)):
                self._codec = self._codec or _detect(sample[0], _NARROW)
                if not self._codec or (self._codec == "cp1252" and not _is_western(data)):
                    raise self._undecodable(index, data, sample.start(), "UTF-8 or Western text")
                if self._codec == "cp1252":
                    fix = setting(encoding="...")
                    self.source.note(f"not UTF-8, so read as Windows-1252. If letters look wrong, set {fix}.")
            if not self._codec:
                yield data
                continue
            decoder = decoder or codecs.getincrementaldecoder(self._codec)()
            try:
                yield decoder.decode(data, final=not data).encode()
            except UnicodeDecodeError as error:
                raise self._undecodable(index, error.object, error.start, self._codec) from None

    def _undecodable(self, index: int, data: bytes, start: int, codec: str) -> Refusal:
        return Refusal(
            f"the bytes {data[start : start + 4]!r} are not {codec.replace('_', '-')}. Name the file's "
            f"encoding, as in {setting(encoding='cp1251')}, or save all of it as UTF-8.",
            1 + sum(earlier.count(b"\n") for earlier in chain(islice(self._raw(), index), [data[:start]])),
        )

    def pieces(self) -> Iterator[bytes]:
        """Pieces that end between characters, but maybe within a line."""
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
        """Whole lines, less those that `skip_footer` leaves out. The last may lack its line end."""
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
            if b"\xef" in block:  # Files that were joined keep their byte order marks.
                block = block.removeprefix(codecs.BOM_UTF8).replace(b"\n" + codecs.BOM_UTF8, b"\n")
            if block:
                yield block
