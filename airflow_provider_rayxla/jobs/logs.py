"""Following a job's output.

Ray's API returns only the last N lines of a log and takes no offset. So each poll fetches a tail, and finds in it the
place where the previous poll stopped.
"""

import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Protocol

# The numbers of lines to fetch, tried in turn until the tail reaches back to the previous poll.
_WINDOWS = (200, 1_000, 5_000)
_MOST_BYTES = 4 << 20
_LONGEST_LINE = 4_000
_MARK_LINES = 16
# A cursor finds its place again by the lines just before it. That context reaches back until it includes this many
# lines that occur only once.
_UNIQUE_LINES = 64
_LONGEST_CONTEXT = 4_000
# This many bytes are kept from each end of a long line. Usually its start is shown, but for a progress bar its end is.
_LINE_END = 8 << 10
# A limit on the bytes downloaded, because Ray sends a huge line in full on every poll for as long as it is in the tail.
_MOST_FETCHED = 256 << 20

_ESCAPES = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(\x07|\x1b\\))")
# The end of a tqdm progress bar, as Lightning and Ray Data print them: a count, then times and a rate in brackets.
_BAR = re.compile(
    r"(\|\s*[\d.]+[a-zA-Z]?/([\d.]+[a-zA-Z]?|\?) \[[\d:]+<[\d:?]+|\d[a-zA-Z]? ?[a-zA-Z]+ \[[\d:]+),"
    r"\s*(\?|[\d.]+) ?[a-zA-Z ]*(/s|s/ ?[a-zA-Z]+)(, ([^\[\]]|\[[^\[\]]*\])*)?\]$"
)
_WORKER = re.compile(r"\([^\r]*?pid=\d+[^)\r]*\) ")
_NOT_LETTERS = re.compile(r"[\W\d_]+")

_LEFT_OUT = "[rayxla] The job prints faster than is copied here. Ray's dashboard has the lines left out."
_REPEATS = "[rayxla] The job repeats its lines, and some repeats may be left out here. Ray's dashboard has them all."

Tail = Callable[[int, int], bytes | None]


class Log(Protocol):
    def info(self, message: str, /, *args: Any) -> Any: ...

    def warning(self, message: str, /, *args: Any) -> Any: ...


@dataclass
class Cursor:
    """How far the log has been shown."""

    # The number of lines shown, or None once that is unknown because lines were skipped.
    count: int | None = 0
    # A checksum for each of the last few lines.
    mark: list[int] = field(default_factory=list)
    # `context` is one checksum over the last `span` lines. It finds the place even if the lines of `mark` occur
    # repeatedly.
    span: int = 0
    context: int = 0


def _states(line: bytes) -> list[str]:
    """Split a line at its carriage returns, into the texts that a terminal would show one after the other."""
    parts = line.split(b"\r")
    if len(line) >= 2 * _LINE_END and 0 < (joined := line[:_LINE_END].count(b"\r")) < len(parts) - 1:
        # The middle of this line was cut out. The part at the cut is made of two halves of different bars, so drop it.
        del parts[joined]
    return [_ESCAPES.sub("", part.decode(errors="replace")).replace("\0", "") for part in parts]


def clean(line: bytes) -> str | None:
    """Remove colors, unfinished progress bars and overwritten counters from a line. Returns None if nothing is left.

    A progress bar prints no newline, so whatever the user prints next is on the same line and must be kept.
    """
    states = _states(line)
    worker = match[0] if (match := _WORKER.match(states[0])) else ""
    states[0] = states[0].removeprefix(worker)
    texts = [state.rstrip() for state in states if state.strip()]
    kept = []
    for text, following in zip(texts, [*texts[1:], None], strict=False):
        if _BAR.search(text[-_LONGEST_LINE:]):
            is_shown = following is None and "100%|" in text
        else:
            is_shown = following is None or _NOT_LETTERS.sub("", text) != _NOT_LETTERS.sub("", following)
        if is_shown:
            kept.append(text)
    if not kept:
        return None
    shown = worker + " ".join(kept)
    if len(shown) <= _LONGEST_LINE:
        return shown
    # After many overwritten states, the last is the one that a terminal would show.
    last = worker + kept[-1]
    return f"{last[:_LONGEST_LINE]} [cut]"


def with_lines_cut(blocks: Iterable[bytes], most_bytes: int) -> bytes | None:
    """Join the blocks, cutting out the middle of each long line. Returns None if that still exceeds `most_bytes`."""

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


def _checksum(sums: list[int]) -> int:
    return zlib.crc32(repr(sums).encode())


def _marked(cursor: Cursor, sums: list[int]) -> list[int]:
    """The positions in a tail that come right after the lines of `cursor.mark`."""
    size = len(cursor.mark)
    if not size:
        return []
    ends = range(size, len(sums) + 1)
    return [end for end in ends if sums[end - 1] == cursor.mark[-1] and sums[end - size : end] == cursor.mark]


def _position(cursor: Cursor, sums: list[int], whole: bool) -> int | None:
    """Where the unseen lines start in a tail, if that is certain."""
    if whole and cursor.count is not None:
        return cursor.count
    if cursor.span:
        # The first match, since a later one is the same text printed again.
        for end in _marked(cursor, sums):
            if end >= cursor.span and _checksum(sums[end - cursor.span : end]) == cursor.context:
                return end
    return None


def _estimate(cursor: Cursor, sums: list[int], whole: bool) -> tuple[int | None, list[str]]:
    """Guess where the unseen lines start when that is not certain. Also returns a note if lines may be missing."""
    if places := _marked(cursor, sums):
        return places[-1], [_REPEATS] if len(places) > 1 and cursor.count is not None else []
    if whole:
        return 0, []
    return None, [_LEFT_OUT] if sums or cursor.count is not None else []


def _span(sums: list[int]) -> int:
    """How many of the last lines are needed to identify their place in the log, or 0 if none of them is unique."""
    counts = Counter(sums)
    unique = [back for back, line in enumerate(reversed(sums[-_LONGEST_CONTEXT:]), 1) if counts[line] == 1]
    return max(unique[:_UNIQUE_LINES][-1], min(_MARK_LINES, len(sums))) if unique else 0


def follow(tail: Tail, cursor: Cursor, *, final: bool = False) -> list[str]:
    """Return the lines after `cursor`, and advance it.

    A call fetches a limited amount, and notes any lines it skips.
    """
    lines: list[bytes] = []
    sums: list[int] = []
    start, whole = None, False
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
        # While the log is short, fetch all of it. Counting lines is exact even when the job repeats itself.
        if whole or (start is not None and (cursor.count is None or cursor.count >= _WINDOWS[1])):
            break
    notes: list[str] = []
    if start is None:
        start, notes = _estimate(cursor, sums, whole)
    if notes or start is None:
        cursor.count = None
    elif cursor.count is not None:
        cursor.count += len(lines[start:])
    if lines:
        cursor.mark, cursor.span = sums[-_MARK_LINES:], _span(sums)
        cursor.context = _checksum(sums[len(sums) - cursor.span :])
    return notes + [text for line in lines[start or 0 :] if (text := clean(line))]
