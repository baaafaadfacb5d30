"""Inferring the type of a column whose cells are text, as in a CSV file.

A "reading" is one way to interpret the cells: as numbers with a decimal point, as numbers with a decimal comma, as
booleans, or as dates in some order. A column starts with all readings, and each value rules out those that do not fit
it. The first reading that is left and loses no information gives the type. If none is left, the column is text.
"""

import re
from collections.abc import Callable, Sequence
from functools import cache, partial, reduce

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_rayxla.data.refusals import Refusal, setting, shown
from airflow_provider_rayxla.data.schema import conversions, value_shapes
from airflow_provider_rayxla.data.schema.value_shapes import ISO, NUMBERS, ORDERS, Form
from airflow_provider_rayxla.data.schema.widening import type_of_numbers, wider_type
from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.null_forms import EXACT_IN_FLOAT

Note = Callable[[str], None]
"""Tells the user of an assumption that was made about their file."""

_NULL_MARKS = ("", "N/A", "n/a", "#N/A", "#NA", "<NA>", "NULL", "null", "NaN", "\\N")
# These can be real text (NA is Namibia's code), so they count as missing only in columns of numbers, booleans and
# dates.
_NULL_WORDS = ("NA", "na", "nan", "None", "NaT")
_NULL = pa.scalar(None, pa.string())
_PROBE = 16
_MOST_DATES = 1000
_LIKE_A_DATE = re.compile(
    r"(\d\d?([/-])(\d\d?|[A-Za-z]{3})\2\d\d|\d\d\.\d\d\.(\d\d){1,2})( \d\d?(:\d\d){1,2}( [AP]M)?)?"
)
# A number with a currency or percent sign, in accounting style, or in full-width digits.
_DECORATED_NUMBER = re.compile(
    r"-?[$€£¥] ?-?\d[\d.,]*|-?\d[\d.,]*( ?[%$€£¥]|-)|\(\d[\d.,]*\)|[\uff10-\uff19][\d\uff0e]*"
)


class ValueRefusal(Refusal):
    """A refusal that is caused by one value. The CSV reader searches for the value to report its line."""

    def __init__(self, column: str, value: object, complaint: str) -> None:
        super().__init__(f"{shown(str(value))} in the column {column!r} {complaint}")
        self.column, self.value = column, str(value)


def null_words(options: Json) -> tuple[str, ...]:
    """Return the words that stand for a missing number, boolean or date."""
    return ("", *map(str.strip, options["null_values"])) if "null_values" in options else _NULL_MARKS + _NULL_WORDS


@cache
def _among(words: tuple[str, ...]) -> pc.SetLookupOptions:
    return pc.SetLookupOptions(pa.array(words, pa.string()))


def _joined(cells: pa.ChunkedArray) -> pa.Array:
    return cells.chunk(0) if cells.num_chunks == 1 else cells.combine_chunks()


def _nulled(values: pa.Array, words: tuple[str, ...]) -> pa.Array:
    missing = pc.is_in(values, options=_among(words))
    return pc.if_else(missing, _NULL, values) if missing.true_count else values


def _iso_type(form: Form, *, zoned: bool) -> pa.DataType:
    if not form.fraction:
        return pa.date32()
    return pa.timestamp("ns" if form.digits > 6 else "us", "UTC" if zoned else None)


class TextColumn:
    """The type inference for one column. Call `observe` on all its cells, then `settle`, and then `convert`."""

    def __init__(self, name: str, options: Json, note: Note, *, keep_text: bool = False) -> None:
        self.name, self.options, self.note, self.keep_text = name, options, note, keep_text
        self.declared: str | None = self.options.get("column_types", {}).get(name)
        self.format: str | None = self.options.get("date_formats", {}).get(name)
        self.thousands: str | None = self.options.get("thousands")
        self.readings: dict[str, set[Form]] = {reading: set() for reading in self._candidates()}
        self.mark_example: str | None = None
        """A value whose meaning depends on the decimal mark, for use in messages."""
        self._first = ""
        self._shapes: set[str] = set()
        self._largest: float = 0
        self._cleaned: tuple[pa.ChunkedArray, pa.Array] = (None, None)

    def _candidates(self) -> Sequence[str]:
        decimal = self.options.get("decimal") or {",": ".", ".": ","}.get(self.thousands or "")
        numbers = (decimal,) if decimal else NUMBERS
        if self.format or self.declared in ("string", "large_string"):
            return ()
        if self.declared is None:
            return () if self.keep_text else (*numbers, "bool", *ISO, *ORDERS)
        if self.declared in ("bool", "null"):
            return (self.declared,)
        return ISO + ORDERS if self.declared.startswith(("date", "timestamp")) else numbers

    @property
    def is_empty(self) -> bool:
        return bool(self.readings) and not self._first

    @property
    def _has_digits(self) -> bool:
        """Whether any value has a digit. A column that has nothing but `inf` and `nan` is taken for text."""
        return any("9" in shape or "0" in shape for shape in self._shapes)

    def _values(self, cells: pa.ChunkedArray) -> pa.Array:
        """Trim the cells and make nulls of the null words.

        The last result is cached, because a small file is converted right after it is observed.
        """
        if cells is not self._cleaned[0]:
            self._cleaned = cells, _nulled(pc.utf8_trim_whitespace(_joined(cells)), null_words(self.options))
        return self._cleaned[1]

    def observe(self, cells: pa.ChunkedArray) -> None:
        """Rule out the readings that do not fit these cells. Cells that Arrow parsed as `native_type` fit already."""
        if not self.readings or cells.type != pa.string():
            return
        values = self._values(cells)
        values = values.drop_null() if values.null_count else values
        probe = values[:_PROBE].to_pylist()
        # Look at a few values first. That is usually enough to recognize text, for which listing all shapes would be
        # slow, since nearly every row has its own.
        self._narrow(probe, values)
        if self.readings and len(values) > _PROBE:
            self._narrow(value_shapes.one_of_each(values), values)
        if probe:
            self._check(values)
            self._first = self._first or probe[0]

    def _narrow(self, examples: list[str], values: pa.Array) -> None:
        for value in examples:
            if (shape := value_shapes.shape_of(value)) in self._shapes:
                continue
            self._shapes.add(shape)
            forms = value_shapes.forms_of(shape, self.thousands, self.declared is not None)
            left = {name: seen | {forms[name]} for name, seen in self.readings.items() if name in forms}
            if not left:
                self._become_text(value, values)
                return
            differ = "." in self.readings and "," in self.readings and forms.get(".") != forms.get(",")
            if differ and ("." not in left or "," not in left or not self.mark_example):
                self.mark_example = value
            self.readings = left

    def _check(self, values: pa.Array) -> None:
        """Check what the shapes cannot tell: how large a number is, and whether a date exists."""
        for reading, forms in list(self.readings.items()):
            if reading in NUMBERS and max(form.digits for form in forms) > 15:
                self._largest = max(self._largest, conversions.largest_whole(self._plain(values, reading)))
            elif reading in ISO or (reading in ORDERS and "iso" not in self.readings):
                try:
                    self._read(values, reading)
                except ValueError:
                    if len(self.readings) == 1:
                        read = partial(self._read, reading=reading)
                        self._become_text(conversions.first_refused(values, read), values)
                    self.readings.pop(reading, None)

    def _become_text(self, value: str, values: pa.Array) -> None:
        """Make the column text because of `value`, and log why if that may surprise the user."""
        if self.declared:
            raise self._misfit(value)
        self.readings, probe = {}, values[:_PROBE].to_pylist()
        fitting = sum(
            bool(value_shapes.forms_of(value_shapes.shape_of(other), self.thousands, False)) for other in probe
        )
        if _LIKE_A_DATE.fullmatch(value):
            others = filter(_LIKE_A_DATE.fullmatch, values.unique()[:_MOST_DATES].to_pylist())
            formats = value_shapes.date_formats([value, *others])
            examples = " or ".join(setting(date_formats={self.name: format}) for format in formats)
            fix = f"If it is a date, it needs its format{f', as in {examples}' if examples else ''}."
        elif _DECORATED_NUMBER.fullmatch(value):
            fix = "A transform can convert it."
        elif not self._first and fitting * 2 <= len(probe):
            return  # It is plainly text.
        elif value.isdigit():
            fix = f"For one type in all files, set {setting(column_types={self.name: 'string'})}."
        else:
            fix = f"If that means a missing value, set {setting(null_values=[value[:60]])}."
        self.note(f"the column {self.name!r} is text because of {shown(value)}. {fix}")

    def _misfit(self, value: object) -> ValueRefusal:
        wanted = f"does not fit the format {self.format!r}" if self.format else f"is not {self.declared or 'in range'}"
        fixes = "date_formats" if self.format else "column_types, decimal, date_formats"
        return ValueRefusal(self.name, value, f"{wanted}. Check {fixes} and null_values in read_options.")

    @property
    def marks(self) -> list[str]:
        """The decimal marks that are still possible, if they make a difference."""
        return [mark for mark in NUMBERS if mark in self.readings] if self.mark_example else []

    @property
    def is_dotted(self) -> bool:
        """Whether the only evidence for decimal commas is points that could separate thousands.

        A value such as 10.100.200.250 may as well be an IP address or a version.
        """
        return self.marks == [","] and not self.declared and not any(form.fraction for form in self.readings[","])

    @property
    def native_type(self) -> pa.DataType | None:
        """The type as which Arrow may parse further blocks by itself, which is faster than going through text."""
        reading = next(iter(self.readings), "")
        if self.declared or not self._has_digits or reading not in NUMBERS or len(self.marks) > 1:
            return None
        forms = self.readings[reading]
        if not all(form.plain for form in forms) or self._largest >= EXACT_IN_FLOAT:
            return None
        if any(form.fraction for form in forms):
            return None if "," in self.readings else pa.float64()
        return pa.int64()

    def _choose_decimal_mark(self, decimal: str | None) -> None:
        if decimal is None:
            doubt = "may be a number or text" if self.is_dotted else "may have a decimal mark or a thousands mark"
            fix = f"{setting(decimal='.')} or {setting(decimal=',')}"
            raise ValueRefusal(self.name, self.mark_example, f"{doubt}. Set {fix}.")
        if decimal in self.readings:
            self.readings = {decimal: self.readings[decimal]}
        else:
            self.readings, fix = {}, f"If its points are thousands marks, set {setting(decimal=',')}."
            self.note(f"the column {self.name!r} is text because of {self.mark_example!r}. {fix}")

    def settle(self, decimal: str | None) -> None:
        """Leave one reading or none. `decimal` is the mark that the rest of the file has, if it shows one."""
        if self.is_empty:
            return
        if len(self.marks) > 1 or self.is_dotted:
            self._choose_decimal_mark(decimal)
        if "dmy" in self.readings and "mdy" in self.readings:
            formats = (min(form.format for form in self.readings[order]) for order in ("dmy", "mdy"))
            dates = ", ".join(setting(date_formats={self.name: format}) for format in formats)
            text = setting(column_types={self.name: "string"})
            raise ValueRefusal(self.name, self._first, f"may have the day or the month first. Set {dates} or {text}.")
        self.readings = dict(list(self.readings.items())[:1])
        if not self.declared and any(mark in self.readings for mark in NUMBERS):
            fraction = any(form.fraction for forms in self.readings.values() for form in forms)
            if not self._has_digits:
                self.readings = {}
            elif type_of_numbers(self._largest, with_fractions=fraction) == pa.string():
                self.note(f"the column {self.name!r} is text, as a number type would round its longest values.")
                self.readings = {}

    def convert(self, cells: pa.ChunkedArray) -> pa.Array:
        if cells.type != pa.string():
            return cells
        if self.is_empty:
            return pa.nulls(len(cells), conversions.arrow_type(self.declared or "null"))
        if not self.readings and not self.format:
            text = self._text(_joined(cells))
            return text.cast(self.declared) if self.declared else text
        values = self._values(cells)
        try:
            return self._typed(values)
        except (ValueError, pa.ArrowException):
            raise self._misfit(conversions.first_refused(values.drop_null(), self._typed)) from None

    def _text(self, cells: pa.Array) -> pa.Array:
        cells = pc.utf8_trim_whitespace(cells) if self.options.get("trim", True) else cells
        if "null_values" in self.options or self.declared:
            return _nulled(cells, null_words({"null_values": [], **self.options}))
        missing = pc.is_in(cells, options=_among(_NULL_MARKS + _NULL_WORDS))
        if not missing.true_count:
            return cells
        for word in sorted(set(cells.filter(missing).unique().to_pylist()).intersection(_NULL_WORDS)):
            self.note(
                f"kept {word!r} as a value in the text column {self.name!r}. "
                f"If it means a missing value, set {setting(null_values=[word])}."
            )
        return _nulled(cells, _NULL_MARKS)

    def _plain(self, values: pa.Array, mark: str) -> pa.Array:
        if all(form.plain for form in self.readings[mark]):
            return values
        return conversions.plain_numbers(values, mark, value_shapes.group_marks(mark, self.thousands))

    def _typed(self, values: pa.Array) -> pa.Array:
        typed = self._read(values, next(iter(self.readings), ""))
        return conversions.cast(typed, self.declared) if self.declared else typed

    def _read(self, values: pa.Array, reading: str) -> pa.Array:
        if reading == "bool":
            return conversions.to_bool(values)
        forms = (
            {Form(bool(re.search("%[HI]", self.format)), format=self.format)} if self.format else self.readings[reading]
        )
        fraction = any(form.fraction for form in forms)
        if reading in NUMBERS:
            numbers = self._plain(values, reading)
            if self.declared and "int" in self.declared:
                return (pc.replace_substring_regex(numbers, r"\.0*$", "") if fraction else numbers).cast(self.declared)
            return numbers.cast(pa.float64() if fraction or self.declared else pa.int64())
        if reading in ISO:
            return values.cast(reduce(wider_type, {_iso_type(form, zoned=reading == "zoned") for form in forms}))
        times = conversions.to_timestamps(values, sorted({form.format for form in forms}))
        return times if fraction else times.cast(pa.date32())


def settle(columns: Sequence[TextColumn], note: Note, delimiter: str) -> None:
    """Settle all columns of a file.

    A file has one decimal mark. So a column with ambiguous values such as 1.234 takes the mark of the columns that
    leave no doubt.
    """
    sure = {column.marks[0]: column for column in columns if len(column.marks) == 1 and not column.is_dotted}
    doubts = [column.mark_example or "" for column in columns if len(column.marks) > 1 or column.is_dotted]
    if len(sure) > 1:
        raise ValueRefusal(
            sure[","].name,
            sure[","].mark_example,
            f"suggests decimal commas, but {sure['.'].mark_example!r} in {sure['.'].name!r} decimal points. "
            f"Set {setting(decimal='.')} or {setting(decimal=',')}; the other column is then text.",
        )
    decimal = next(iter(sure), None)
    if decimal == "," and delimiter == ",":
        fix = setting(decimal=".")
        note(f"read {sure[','].mark_example!r} in {sure[','].name!r} as a number. To keep it as text, set {fix}.")
    # Spreadsheets that write decimal commas separate with semicolons. With another separator, 1,2 may be a list, so it
    # is no evidence for the other columns.
    if decimal == "," and delimiter != ";":
        decimal = None
    elif decimal == "," and doubts:
        fix = f"If they are not, set {setting(decimal='.')}."
        note(f"{sure[','].mark_example!r} has a decimal comma, so points as in {doubts[0]!r} mark thousands. {fix}")
    elif decimal is None and doubts and delimiter != ";" and not any("," in value for value in doubts):
        decimal = "."
        if delimiter != "," and not all(column.is_dotted for column in columns if column.marks):
            note(f"took the point in {doubts[0]!r} for a decimal mark. If it is not, set {setting(decimal=',')}.")
    for column in columns:
        column.settle(decimal)
