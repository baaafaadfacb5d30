"""Following a job's output through a route that has no offset, only a tail."""

import re
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Protocol

_WINDOWS = (200, 1_000, 5_000)
_MOST_BYTES = 4 << 20
_LONGEST_LINE = 4_000
_MARK_LINES = 16
# Of a long line, so much of each end is kept: its start is shown, unless it is a progress bar's, whose end is.
_LINE_END = 8 << 10
# Ray sends a line whole, at every poll for as long as it is among the last.
_MOST_FETCHED = 256 << 20

_ESCAPES = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(\x07|\x1b\\))")
_UNFINISHED_BAR = re.compile(r"(?<!\d)\d{1,2}%\s*\|.*\||\[\d+:\d+(<[^\]]*)?,\s*[\d.?]+\s*(\w+/s|s/\w+)")

Tail = Callable[[int, int], bytes | None]


class Log(Protocol):
    def info(self, message: str, /, *args: Any) -> Any: ...

    def warning(self, message: str, /, *args: Any) -> Any: ...


@dataclass
class Cursor:
    """How far the log was shown: the line count while that is known, and checksums of the last lines."""

    count: int | None = 0
    mark: list[int] = field(default_factory=list)


def clean(line: bytes) -> str | None:
    """A line as it would end up on a terminal, without colours. None for a blank one or a bar in mid-run."""
    last = line.rstrip(b"\r").rpartition(b"\r")[2]
    text = _ESCAPES.sub("", last[:_LONGEST_LINE].decode(errors="replace")).replace("\0", "").rstrip()
    if not text or (_UNFINISHED_BAR.search(text) and "100%" not in text):
        return None
    return f"{text} [cut]" if len(last) > _LONGEST_LINE else text


def with_lines_cut(blocks: Iterable[bytes], most_bytes: int) -> bytes | None:
    """None if even the cut lines are more than `most_bytes`."""

    def cut(line: bytes) -> bytes:
        return line if len(line) <= 2 * _LINE_END else line[:_LINE_END] + line[-_LINE_END:]

    data, unfinished, fetched = bytearray(), b"", 0
    for block in blocks:
        *lines, unfinished = map(cut, (unfinished + block).split(b"\n"))
        data += b"\n".join([*lines, b""])
        fetched += len(block)
        if len(data) > most_bytes or fetched > _MOST_FETCHED:
            return None
    return bytes(data + unfinished)


def _position(cursor: Cursor, sums: list[int], whole: bool) -> int | None:
    """Where the unseen lines start in a tail, if it reaches back that far."""
    if whole and cursor.count is not None:
        return cursor.count
    size = len(cursor.mark)
    for end in range(len(sums), size - 1, -1) if size else ():
        if sums[end - 1] == cursor.mark[-1] and sums[end - size : end] == cursor.mark:
            return end
    return 0 if whole else None


def follow(tail: Tail, cursor: Cursor, *, final: bool = False) -> list[str]:
    """The lines since `cursor`, which is moved on. What a call fetches is bounded; a gap is announced."""
    lines: list[bytes] = []
    sums: list[int] = []
    start = None
    for window in _WINDOWS:
        data = tail(window, _MOST_BYTES)
        if data is None:
            break
        *lines, unfinished = data.split(b"\n")
        whole = len(lines) + bool(unfinished) < window
        if final and unfinished:
            lines.append(unfinished)
        sums = [zlib.crc32(line) for line in lines]
        start = _position(cursor, sums, whole)
        # While a log is short, counting its lines also tells repeated ones apart.
        if start is not None and (whole or cursor.count is None or cursor.count >= _WINDOWS[1]):
            break
    notes = []
    if start is None:
        if lines or cursor.count is not None:
            notes = ["[rayxla] The job prints faster than is copied here. Ray's dashboard has the lines left out."]
        cursor.count = None
    elif cursor.count is not None:
        cursor.count += len(lines[start:])
    if lines:
        cursor.mark = sums[-_MARK_LINES:]
    return notes + [text for line in lines[start or 0 :] if (text := clean(line))]
