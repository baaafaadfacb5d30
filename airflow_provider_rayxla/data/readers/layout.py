"""Finding the table in a delimited file: its separator, its header, and any title lines above the header.

All of this is inferred from the first lines. Where the evidence is ambiguous, the file is refused, with the option that
would settle it. "Numeric" here means a cell that looks like a number, a date or a time.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from airflow_provider_rayxla.data.read_options import WHITESPACE
from airflow_provider_rayxla.data.readers.decoding import Text
from airflow_provider_rayxla.data.readers.records import Dialect, Record
from airflow_provider_rayxla.data.readers.source import Source
from airflow_provider_rayxla.data.refusals import Refusal, setting, shown
from airflow_provider_rayxla.data.schema.text_columns import null_words

_SEPARATORS = ",;\t|"
_RARE_SEPARATORS = ("::", " ", WHITESPACE, *":^~\x01\x1f")
_MISSING = {"?", "-", "--", ".", "*", "missing", "Missing", "unknown", "Unknown", *null_words({})}
_SAMPLE_RECORDS = 60
_SEP_LINE = re.compile(r'"?sep=([\t -/:-@^|~])"?[,;\t ]*(\n|$)', re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?")
_YEAR = re.compile(r"(19|20)\d\d")
_NUMERIC = re.compile(r"[-+]?[.,]?\d[\d.,/: TZ+-]*([eE][-+]?\d+)?")


@dataclass(frozen=True)
class Layout:
    dialect: Dialect
    names: list[str]
    """The column names. A column whose header cell is empty has an empty name."""
    header: list[str]
    """The header's cells, by which a repetition of the header further down is recognized."""
    width: int
    """The number of cells in a usual row. It exceeds the number of names if rows end in separators."""
    skip_lines: int
    shown_delimiter: str


def _is_numeric(cell: str) -> bool:
    return bool(_NUMERIC.fullmatch(cell.strip()))


def _extent(cells: Sequence[str]) -> int:
    """Count the cells up to and including the last one that is not empty."""
    return next((index for index in range(len(cells), 0, -1) if cells[index - 1].strip()), 0)


def _filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _most_common_width(widths: Iterable[int]) -> tuple[int, int]:
    """Return how often the most common width occurs, and that width."""
    return max(((count, width) for width, count in Counter(widths).items()), default=(0, 0))


def _sample(dialect: Dialect, head: str) -> list[Record]:
    records: list[Record] = []
    # A faulty quote ends the sample. If this dialect is chosen, the fault is reported when the rows are read.
    with suppress(Refusal):
        records.extend(islice(dialect.split(head, 0), _SAMPLE_RECORDS))
    return records


def _score(records: Sequence[Record]) -> int:
    """Rate a separator by how many lines it splits, and how evenly. It gets zero if it only occurs in some values."""
    splits = [len(record.cells) > 1 for record in records]
    if not splits or not (splits[0] or all(splits[-2:]) or sum(splits) * 2 > len(splits)):
        return 0
    return sum(splits) + _most_common_width(len(record.cells) for record in records if len(record.cells) > 1)[0]


def _dialect(source: Source, head: str, given: str | None, default: str) -> tuple[Dialect, list[Record]]:
    """Choose the separator, unless one is `given`. Return the dialect, and the first records as it splits them."""
    quote, escape = source.options.get("quote", '"'), source.options.get("escape", "")
    marks = [given] if given else [mark for mark in _SEPARATORS if mark == default or mark in head]
    samples = {mark: _sample(Dialect(mark, quote, escape), head) for mark in marks}
    scores = {mark: _score(sample) for mark, sample in samples.items()}
    top = max(scores.values())
    best = [mark for mark in marks if scores[mark] == top] if top else [given or default]
    if len(best) > 1 and "\t" not in best and len(samples[best[0]]) > 1:
        fits = " and ".join(map(repr, best))
        raise Refusal(f"{fits} fit equally well as the separator. Choose, as in {setting(delimiter=best[-1])}.")
    chosen = "\t" if "\t" in best else best[0]
    if not top and not given:
        _check_one_column(source, [record.cells[0].rstrip() for record in samples[chosen]])
    return Dialect(chosen, quote, escape), samples[chosen]


def _check_one_column(source: Source, lines: Sequence[str]) -> None:
    """Refuse a file that seems to have one column, if an unusual separator would split all its lines evenly."""
    for mark in _RARE_SEPARATORS:
        rows = [line.split(None if mark == WHITESPACE else mark) for line in lines]
        rows = [] if mark == " " and any("" in row for row in rows) else rows
        if len(rows) < 2 or len(rows[0]) < 2 or any(len(row) != len(rows[0]) for row in rows):
            continue
        # Spaces and colons are common within names and times. They count as separators only if the first row of data
        # has a numeric cell and no time of day.
        if mark not in (" ", WHITESPACE, ":") or (
            any(map(_is_numeric, rows[1])) and not re.search(r"\d:\d\d\b", lines[1])
        ):
            raise Refusal(
                f"it reads as the one column {shown(lines[0])}, but {mark!r} seems to separate several. "
                f"Set {setting(delimiter=mark)}, or {setting(delimiter=',')} if it is one."
            )


def _words_above_numbers(cells: Sequence[str], below: Sequence[Record]) -> set[str]:
    """Return the cells that are not numeric themselves, but stand above a column of mostly numeric values."""
    found = set()
    for index, cell in enumerate(map(str.strip, cells)):
        values = [row.cells[index] for row in below[:10] if index < len(row.cells) and row.cells[index].strip()]
        if cell and not _is_numeric(cell) and sum(map(_is_numeric, values)) * 2 > len(values):
            found.add(cell)
    return found


def _names_numeric_column(cells: Sequence[str], below: Sequence[Record]) -> bool:
    """Whether a word, other than a marker for a missing value, stands above a numeric column, as in a header."""
    return bool(_words_above_numbers(cells, below) - _MISSING)


def _is_header_of_years(cells: Sequence[str], below: Sequence[Record]) -> bool:
    """Whether the row's numeric cells are years above values that are not, as in the header of a pivot table."""
    places = [index for index, cell in enumerate(cells) if _is_numeric(cell)]
    values = [row.cells[index] for row in below[:10] for index in places if index < len(row.cells)]
    years = [_YEAR.fullmatch(cells[index].strip()) for index in places]
    return bool(years) and all(years) and not any(_YEAR.fullmatch(value.strip()) for value in values)


def _is_comment(cells: Sequence[str]) -> bool:
    """Whether the line is a comment. A leading `#` is not enough, since `#,name` and `#id,name` are headers."""
    return cells[0].startswith("#") and (len(cells) == 1 or bool(re.match(r"#+\s+\S|##", cells[0])))


def _count_titles(records: Sequence[Record]) -> int | None:
    """Count the title records above the header. Return None if they could also be a header with unnamed columns.

    This looks at the first row that fills all columns. If that row is the header, the lines above it are titles. If it
    is the first row of data, the file's first line is the header, and there are no titles.
    """
    width = _most_common_width(len(record.cells) for record in records if len(record.cells) > 1)[1]
    filled_columns = max((_filled(record.cells) for record in records if len(record.cells) == width), default=0)

    def is_full(cells: Sequence[str]) -> bool:
        unnamed_index = not cells[0].strip() and len(cells) > 1
        return _filled(cells) + unnamed_index >= filled_columns and not re.match(r"#\s.*\s", cells[0])

    index = next((index for index, record in enumerate(records) if is_full(record.cells)), 0)
    if not index:
        return 0
    above, full, below = records[:index], records[index], records[index + 1 :]
    has_numeric_cells = any(map(_is_numeric, full.cells))
    # Two things suggest that the full row is a header: it has names above numeric columns, or a blank line sets it
    # apart from the lines above.
    header_signs = (
        _is_header_of_years(full.cells, below)
        if has_numeric_cells
        else len(_words_above_numbers(full.cells, below) - _MISSING)
    )
    gap = full.line - above[-1].line
    set_apart = gap > 1 and (not below or below[0].line - full.line < gap)
    is_data = has_numeric_cells and not header_signs
    # A line without separators cannot be the header of several columns. If all lines above are like that, or are
    # comments, less evidence is needed to skip them as titles.
    possible_headers = [cells for _, cells in above if len(cells) > 1 and not _is_comment(cells)]
    if not possible_headers:
        titles_are_phrases = filled_columns > 2 and all(" " in cells[0] for _, cells in above)
        if is_data:
            return index if titles_are_phrases and not _is_numeric(full.cells[0]) else 0
        comments = all(_is_comment(cells) for _, cells in above)
        return index if titles_are_phrases or header_signs or set_apart or comments else 0
    # Some line above could be the header. It is skipped only on two signs, one of which may be that it has spaces, as a
    # title does.
    has_phrases = all(" " in "".join(cells).strip() for cells in possible_headers)
    names_several = any(len(cells) >= width and _filled(cells) > 1 for cells in possible_headers)
    if not is_data and header_signs + set_apart + has_phrases >= 2 and (set_apart or not names_several):
        return index
    first = above[0].cells
    if len(first) < filled_columns:
        # The first line has too few cells for the rows. Reading them fails with a message that suggests skip_rows.
        return 0
    if is_data:
        later_header = any(_names_numeric_column(cells, records[index:]) for _, cells in above[1:])
        return None if later_header or (_filled(first) == 1 and has_phrases) else 0
    return 0 if _filled(first) * 2 > filled_columns and not header_signs and not set_apart else None


def _looks_like_data(cells: Sequence[str], below: Sequence[Record]) -> bool:
    """Whether the supposed header is probably a row of data, which means that the file has no header."""
    numeric = [cell.strip() for cell in cells if _is_numeric(cell)]
    numbers = [cell for cell in numeric if _NUMBER.fullmatch(cell)]
    # Words above numeric columns suggest a header, and years or 0, 1, 2... are common column names. But if the row has
    # any other number, it is more likely data in which those words stand for missing values.
    years = all(_YEAR.fullmatch(number) for number in numbers)
    if _names_numeric_column(cells, below):
        counting = any(numbers == [str(first + n) for n in range(len(numbers))] for first in (0, 1))
        return not years and not (counting and len(numbers) > 1)
    if not numeric:
        return bool(_words_above_numbers(cells, below))
    pivot = years and numbers == numeric and len(numeric) > 1
    return not pivot and numeric != [str(number) for number in range(len(cells) - (not cells[0]))]


def _head(text: Text, skip_lines: int) -> str:
    """Return the start of the text after `skip_lines`: enough lines for a sample, or about a megabyte."""
    head = b""
    for block in text.blocks(skip_lines):
        end = block.find(b"\n", 1 << 20) + 1 or len(block)
        head += block[:end]
        if end < len(block) or len(head) > 1 << 20 or head.strip().count(b"\n") >= _SAMPLE_RECORDS:
            break
    return head.decode()


def find_layout(text: Text, default_delimiter: str) -> Layout | None:
    """Infer the file's layout. Return None if the file is empty."""
    source, options = text.source, text.source.options
    skip, delimiter = options.get("skip_rows", 0), text.delimiter
    head = _head(text, skip)
    if declared := _SEP_LINE.match(head):
        skip, delimiter, head = skip + 1, delimiter or declared[1], head[declared.end() :]
    dialect, records = _dialect(source, head, delimiter, default_delimiter)
    if not records:
        # If the sample is empty because of a faulty quote, this raises the error for it.
        next(dialect.split(head, skip + 1), None)
        return None
    has_header = options.get("header", "column_names" not in options)
    titles = _count_titles(records) if has_header and "skip_rows" not in options else 0
    if titles is None:
        raise Refusal(
            f"{shown(dialect.delimiter.join(records[0].cells))} may be a title, or a header with unnamed columns. "
            f"Set {setting(skip_rows=0)} if it is the header, or else skip_rows to the number of lines above that.",
            skip + records[0].line + 1,
        )
    if titles:
        lines = skip + records[titles].line
        source.note(
            f"skipped {lines} line(s) above the header, starting with {shown(''.join(records[0].cells))}. "
            f"If that is wrong, set {setting(skip_rows=0)} to the right number."
        )
        records = records[titles:]
    return _layout_from(source, dialect, records, skip, has_header)


def _layout_from(source: Source, dialect: Dialect, records: Sequence[Record], skip: int, has_header: bool) -> Layout:
    """Build the layout from `records`, which start at the header, or at the first row if there is no header."""
    first, rows = records[0], records[has_header:]
    cells = [cell.strip() for cell in first.cells]
    mark = source.options.get("delimiter", dialect.delimiter).replace(WHITESPACE, " ")
    if has_header and "header" not in source.options and _looks_like_data(cells, rows):
        raise Refusal(
            f"{shown(mark.join(cells))} looks like data, not like column names. "
            f"Set {setting(column_names=['...'])}, or {setting(header=True)} if these are the names.",
            skip + first.line + 1,
        )
    extent = _extent(cells)
    if "skip_rows" in source.options and "ragged_rows" not in source.options:
        # The user has said that this line is the header, so values under its last empty cells are unnamed columns.
        extent = max([extent, *(_extent(row.cells) for row in rows)])
    header = cells[:extent] if has_header else []
    names = source.options.get("column_names") or header or [f"column_{n + 1}" for n in range(len(cells))]
    width = max(len(names), _most_common_width(len(row.cells) for row in rows)[1])
    header_lines = 1 + sum(cell.count("\n") for cell in first.cells) if has_header else 0
    return Layout(dialect, names, header or names, width, skip + first.line + header_lines, mark)
